"""The training step written out in formulas, on the array API standard."""
