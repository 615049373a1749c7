"""Checks of a user's own training step: record it, compare two, hold it to golden steps."""
