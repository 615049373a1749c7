"""Command-line options for `pytest --pyargs conformance.suite`."""
