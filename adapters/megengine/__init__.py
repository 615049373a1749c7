"""The megengine adapter."""
