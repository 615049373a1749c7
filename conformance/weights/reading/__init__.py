"""Finds the weights, and what lies beside them, in a model, a checkpoint, a file or a folder."""
