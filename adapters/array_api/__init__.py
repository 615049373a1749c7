"""The array_api adapter."""
