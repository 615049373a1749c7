"""Compares two recordings of a user's own model, in the suite's stages.

engine ─┬─ pairing   layouts                                        which tensor is which
        ├─ setup     found_map                                      the same start
        ├─ backward  views, passes, gaps, faint, patterns, layers   loss, gradients and buffers
        ├─ update    plan, samples, replay, trial, update_causes    the optimizer, replayed
        ├─ later                                                    the steps after the bits have parted
        └─ verdict
"""
