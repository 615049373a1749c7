"""Did the weights change, did they sync, do the replicas agree, did they resume?

module, pytree, file, folder ── reading/ ──┬─▶ Weights ─▶ sources ─▶ changed, synced, replicas
snapshot ────────────────────── snapshots ─┘
a whole run ─────────────────── resume/
"""
