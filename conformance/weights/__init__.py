"""Did the weights change, did they sync, did they resume?

module, pytree ── trees, arrays ──┐
file, folder ──── files/ ─────────┼─▶ Weights ─▶ changed, synced, resume ─▶ Verification
snapshot ──────── snapshots ──────┘
"""
