"""Is this training step right?"""

# The pytest plugin imports this package in every project that installs it, so exports load on first use.
import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from conformance.steps.comparing.compare import compare
    from conformance.steps.recording.recorder import record
    from conformance.steps.verifying.verify import verify_step
    from conformance.weights.changed import verify_changed
    from conformance.weights.convert import convert_weights
    from conformance.weights.history import SyncHistory
    from conformance.weights.replicas import verify_replicas
    from conformance.weights.resume.verify import verify_resume
    from conformance.weights.sources import snapshot
    from conformance.weights.synced import verify_synced

__all__ = [
    "SyncHistory",
    "compare",
    "convert_weights",
    "record",
    "snapshot",
    "verify_changed",
    "verify_replicas",
    "verify_resume",
    "verify_step",
    "verify_synced",
]

_HOMES = {
    "SyncHistory": "conformance.weights.history",
    "compare": "conformance.steps.comparing.compare",
    "convert_weights": "conformance.weights.convert",
    "record": "conformance.steps.recording.recorder",
    "snapshot": "conformance.weights.sources",
    "verify_changed": "conformance.weights.changed",
    "verify_replicas": "conformance.weights.replicas",
    "verify_resume": "conformance.weights.resume.verify",
    "verify_step": "conformance.steps.verifying.verify",
    "verify_synced": "conformance.weights.synced",
}

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)

    def __dir__():
        return sorted({*globals(), *__all__})
