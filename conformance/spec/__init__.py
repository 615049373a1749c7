"""Cases and records as plain data, with no framework in them."""
