"""Decides, stage by stage, whether a record is right."""
