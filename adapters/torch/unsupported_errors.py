"""Errors with which torch says that it lacks something. Any other error is a failure."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from conformance.adapter import Unsupported

# Patterns of torch's own words. What one matches becomes the reason.
_REFUSALS = (
    r"\S+( with [^,]*?)? does not have a deterministic implementation",
    r"FSDP does not support non-contiguous parameters yet",
    r"Could not run '\S+' with arguments from the '(?!CPU')\w+' backend",
    r"The operator '\S+' is not currently implemented for the \w+ device",
    r"\S+ not implemented for '(BFloat16|Half)'",
    r"Attempting to unscale FP16 gradients",
    r"Expected more than 1 value per channel when training, got input size \[[\d, ]+\]",  # GroupNorm's
    # A GPU's fused optimizers want dense parameters, and gradients and slots with the same strides.
    r"params, grads, [\w, ]+ must have same dtype, device, and layout",
    r"Expected \S*check_fast_path_restrictions\(.*\) to be true",  # SGD's, which has no words of its own
    r"`fused=True` requires all the params to be floating point Tensors of supported devices: .*",
    r"Tensors must be (contiguous|non-overlapping and dense)",  # NCCL's, as is the next
    r"NCCL does not support all_reduce with sparse tensors",
    r"Cannot (un)?flatten (unevenly sharded tensor|tensor with _StridedShard placement)",
    r"Attempted to (flatten unevenly sharded|flatten multiple|split the sharded) dimensions?",  # in 2.10
    r"It requires that .* for tensor parallel convolution",
    r"aten\.\S+ in-place operations that require placement changes are not supported",
    # In one graph no size may depend on data, as those of CTC and of a bag's sparse gradient do.
    r"Operator `aten\._ctc_loss\.Tensor`'s output shape depends on input Tensor data",
    r"Backend compiler `\w+` failed with aten\._embedding_bag_backward",
    r"Could not guard on data-dependent expression",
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
