"""The stored references, installed as `conformance.references`."""
