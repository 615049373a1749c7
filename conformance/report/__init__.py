"""Reports, built from result files alone."""
