"""The built-in adapters, installed as `conformance.adapters`."""
