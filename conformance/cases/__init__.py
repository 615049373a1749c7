"""The shared cases."""
