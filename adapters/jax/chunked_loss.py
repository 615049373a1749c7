"""The last layer and its loss, a chunk of tokens at a time, so that no pass holds all the logits."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array

from conformance import spec

from ..chunks import chunk_size


def chunked_loss(
    loss: spec.Loss, head: Callable[[Array], Array], hidden: Array, target: Array
) -> tuple[Array, Array]:
    """The logits, which are computed apart and have no gradient, and the mean loss."""
    assert isinstance(loss, spec.CrossEntropy)

    @jax.checkpoint
    def of_token(token: tuple[Array, Array]) -> tuple[Array, Array]:
        features, label = token
        return _term_and_weight(loss, head(features).astype(float), label)

    tokens = hidden.reshape(target.size, -1), target.ravel()
    terms, weights = jax.lax.map(of_token, tokens, batch_size=chunk_size(target.size))
    return jax.lax.stop_gradient(head(hidden)), terms.sum() / weights.sum()


def _term_and_weight(loss: spec.CrossEntropy, logits: Array, label: Array) -> tuple[Array, Array]:
    counts = loss.ignore_index is None or label != loss.ignore_index
    one_hot = jax.nn.one_hot(label, len(logits))
    weights = jnp.asarray(loss.class_weights or (1.0,) * len(logits))
    term = optax.softmax_cross_entropy(logits, optax.smooth_labels(one_hot, loss.label_smoothing) * weights)
    if loss.z_loss:
        term += loss.z_loss * jax.nn.logsumexp(logits) ** 2
    return term * counts, (one_hot * weights).sum() * counts
