"""`verify_step`: judges a user's own training step, with no second implementation."""
