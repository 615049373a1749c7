"""Named tensors, read lazily: dtypes, views, name maps and one reader per file format."""
