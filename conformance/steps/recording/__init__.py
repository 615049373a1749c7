"""Records a few steps of a user's own training loop.

module, optimizer ── a watcher in frameworks/ ──┐
                                                ├─▶ recorder ─▶ writer ─▶ stored: safetensors and JSON
pytrees, settings ──────────────────────────────┘
"""
