"""`conformance fuzz`: draws whole training steps, and shrinks those that a backend gets wrong."""
