"""Watches, runs and writes into a user's PyTorch objects."""
