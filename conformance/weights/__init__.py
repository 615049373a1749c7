"""Did the weights change, did they sync, did they resume?

module, pytree, file, folder ── reading/ ──┬─▶ Weights ─▶ sources ─▶ changed, synced
snapshot ────────────────────── snapshots ─┘
a whole run ─────────────────── resume/
"""
