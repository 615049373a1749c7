"""What the oracle expects of a record, and how far rounding may move that."""
