"""Readers of checkpoint files. None needs a framework, and none runs code from a file."""
