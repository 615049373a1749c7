"""The fault, or the fitted value, that reproduces a failure."""
