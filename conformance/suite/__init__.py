"""The shared cases as pytest tests."""
