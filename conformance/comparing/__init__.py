"""Compares two recordings of a user's own model, in the suite's stages.

pairing, layouts ─▶ setup ─▶ passes (gaps, limits, patterns, layers) ─▶ update (plan, samples, replay) ─▶ verdict
"""
