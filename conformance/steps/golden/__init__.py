"""Golden steps: recorded once, and compared on every run of a test."""
