"""What the modes with a chunked loss agree on."""

import math

from conformance import spec
from conformance.adapter import Unsupported
from conformance.spec import Case


def chunk_size(tokens: int) -> int:
    """The least above a third that leaves a shorter last chunk. One or two tokens are not split."""
    return next((size for size in range(tokens // 3 + 1, tokens) if tokens % size), tokens)


def require_head(case: Case) -> None:
    if not (isinstance(case.model[-1], spec.Linear) and isinstance(case.loss, spec.CrossEntropy)):
        raise Unsupported("only a model that ends in a Linear, under cross-entropy, has a loss to chunk")
    examples = (case.data.micro_batches or case.data.shape)[0]
    *tokens, _ = spec.output_shape(case.model, (examples, *case.data.shape[1:]))
    if math.prod(tokens) < 3:
        raise Unsupported("the first micro-batch has too few tokens for chunks of two sizes")
