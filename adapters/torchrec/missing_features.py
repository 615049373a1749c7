"""Cases that this backend refuses, and why."""

from conformance.adapter import Unsupported
from conformance.spec import Case, Table, features
from conformance.spec.base import parts

from ..unsupported import refuse_features

RANKS = 2

_TOO_LATE = "the tables are updated during backward, which leaves no chance to"

# By feature of the case
_MISSING = {
    "case.clip": f"{_TOO_LATE} clip with the other gradients",
    "case.scaler": f"{_TOO_LATE} unscale their gradients",
    "case.skip_nonfinite": f"{_TOO_LATE} skip the step",
    "case.injections": f"{_TOO_LATE} change their gradients",
    "data.micro_batches": f"{_TOO_LATE} accumulate",
    "case.layout": "FBGEMM decides how tables lie in memory",
    "case.precision": "this adapter runs float32 only",
    "case.schedule": "this adapter has no schedules",
    "case.frozen": "this adapter trains every parameter",
}


def require_support(case: Case, sharding: str) -> None:
    if "embeddingbags" not in features(case):
        raise Unsupported("the case has no embedding bags, so TorchRec has no part in it")
    refuse_features(_MISSING, case)
    multiple = 4 * RANKS if sharding == "column_wise" else 4
    for table in (part for part in parts(case) if isinstance(part, Table)):
        if table.width % multiple:
            raise Unsupported(
                f"FBGEMM wants each shard 4 × n wide, so this mode needs tables {multiple} × n wide"
            )
        if sharding == "row_wise" and table.rows < RANKS:
            raise Unsupported("a table of one row cannot be split by rows")
