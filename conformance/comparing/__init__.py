"""Compares two recordings of a user's own model, in the suite's stages.

engine ─┬─ pairing   layouts                                        which tensor is which
        ├─ setup                                                    the same start
        ├─ backward  views, passes, gaps, patterns, layers          loss, gradients and buffers
        ├─ update    plan, samples, replay, trial, update_causes    the optimizer, replayed
        └─ verdict
"""
