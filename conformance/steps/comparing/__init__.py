"""Compares two recordings of a user's own model, in the suite's stages.

compare ─┬─ pairing   layouts                                 which tensor is which
         ├─ setup     found_map                               the same start
         ├─ backward  evidence, views, bounds                 what they are judged by
         │            paired_step, faint                      loss, gradients and buffers
         │            patterns, layers                        and what is wrong with them
         ├─ update    plan, samples, replay, update_check     the optimizer, replayed
         │            update_causes                           and what is wrong with it
         ├─ later                                             the steps after the bits have parted
         └─ draft                                             what the stages write into
"""
