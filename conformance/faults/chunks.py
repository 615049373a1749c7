"""Faults of a cross-entropy that is taken a chunk of tokens at a time. They assume three chunks."""

import numpy as np

from conformance import spec
from conformance.faults.fault import Fault
from conformance.oracle import losses
from conformance.oracle.losses import Terms
from conformance.oracle.tensor import Tensor
from conformance.spec import Array


def _chunks(labels: Array) -> Array:
    """The number of each token's chunk. The last is shorter, as in the modes that chunk."""
    return (np.arange(labels.size) // (labels.size // 3 + 1)).reshape(labels.shape)


def _mean_of_chunk_means(loss: spec.CrossEntropy, logits: Tensor, labels: Array) -> Terms:
    terms, weight = losses.cross_entropy.original(loss, logits, labels)
    class_weights = np.asarray(loss.class_weights or np.ones(logits.shape[-1]))
    counted, chunks = labels != loss.ignore_index, _chunks(labels)
    per_chunk = np.bincount(chunks.ravel(), (class_weights[labels * counted] * counted).ravel())
    factors = weight / len(per_chunk) / np.where(per_chunk > 0, per_chunk, 1)
    return terms * factors[chunks][..., None], weight


def _short_chunk_dropped(loss: spec.CrossEntropy, logits: Tensor, labels: Array) -> Terms:
    terms, weight = losses.cross_entropy.original(loss, logits, labels)
    chunks = _chunks(labels)
    sizes = np.bincount(chunks.ravel())
    return terms * (sizes == sizes[0])[chunks][..., None], weight


FAULTS = {
    "mean-of-chunk-means": Fault(
        "each chunk of a chunked loss counts the same, whatever its number of labels",
        {losses.cross_entropy: _mean_of_chunk_means},
    ),
    "short-chunk-dropped": Fault(
        "a chunked loss leaves out the tokens after its last whole chunk",
        {losses.cross_entropy: _short_chunk_dropped},
    ),
}
