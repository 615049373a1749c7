"""Errors with which torch says that it lacks something. Any other error is a failure."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from conformance.adapter import Unsupported

# Patterns of torch's own words. What one matches becomes the reason.
_REFUSALS = (
    r"FSDP does not support non-contiguous parameters yet",
    r"Could not run '\S+' with arguments from the 'Sparse\w+' backend",
    r"Cannot (un)?flatten (unevenly sharded tensor|tensor with _StridedShard placement)",
    r"Attempted to (flatten unevenly sharded|flatten multiple|split the sharded) dimensions?",  # in 2.10
    r"It requires that .* for tensor parallel convolution",
    r"aten\.\S+ in-place operations that require placement changes are not supported",
    r"Operator \S+ does not have a sharding strategy registered",
    r"DTensor operator implementation does not support things like hybrid sharding strategies yet",
)


@contextmanager
def as_unsupported() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if refusal := re.search("|".join(_REFUSALS), str(error)):
            raise Unsupported(f"torch refuses: {refusal[0]}") from error
        raise
