"""Named, known ways for a step to differ."""
