"""The case's loss, from optax.losses, which leaves the mean to its caller."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from msgspec.structs import replace

from conformance import spec
from conformance.adapter import BadComponent, Unsupported

from ..components import Component
from .scope import MARK


def mean_loss(loss: spec.Loss, output: Array, target: Array, real: Array | None) -> Array:
    """`real` marks the examples that count, if the batch is padded."""
    output = output.astype(float)  # 16-bit logits are widened first, as in Flax's examples
    where = None if real is None else jnp.expand_dims(real, range(1, target.ndim))
    match loss:
        case spec.CrossEntropy():
            return _cross_entropy(loss, output, target, where)
        case spec.MSE():
            terms = optax.squared_error(output, target)
        case spec.BCEWithLogits():
            terms = optax.sigmoid_binary_cross_entropy(output, target)
        case spec.Huber():
            terms = optax.huber_loss(output, target, delta=loss.delta)
        case spec.CTC():
            terms, where = _ctc(loss, output, target), real
        case spec.MultiMargin():
            if loss != spec.MultiMargin():
                raise Unsupported("optax.losses.multiclass_hinge_loss has no margin, square or class weights")
            terms = optax.losses.multiclass_hinge_loss(output, target)
        case spec.Triplet():
            terms = optax.losses.triplet_margin_loss(*output.swapaxes(0, 1), margin=loss.margin, eps=loss.eps)
    return jnp.mean(terms, where=where)


def _ctc(loss: spec.CTC, logits: Array, target: Array) -> Array:
    if loss.zero_infinity:
        raise Unsupported("optax.ctc_loss has no zero_infinity")
    is_label = (target >= 0) & (target != loss.blank)
    frame_padding, label_padding = ((~real).astype(logits.dtype) for real in (target >= 0, is_label))
    losses = optax.ctc_loss(logits, frame_padding, target * is_label, label_padding, blank_id=loss.blank)
    return jnp.asarray(losses / jnp.maximum(is_label.sum(1), 1))


def own_loss(component: Component, loss: spec.Loss, output: Array, target: Array) -> Array:
    offers: dict[str, Any] = {}
    if isinstance(loss, spec.CrossEntropy):
        output, target = output.reshape(-1, output.shape[-1]), target.ravel()
        offers["class_weights"] = jnp.asarray(loss.class_weights) if loss.class_weights else None
        offers["ignore_index"] = -100 if loss.ignore_index is None else loss.ignore_index
    with jax.named_scope(MARK):
        mean = component.bound(loss, 2, **offers)(output.astype(float), target)
    if getattr(mean, "shape", None) != ():
        raise BadComponent(f"{component.name} has to return the mean loss, as one number")
    return jnp.asarray(mean)


def _cross_entropy(loss: spec.CrossEntropy, logits: Array, labels: Array, where: Array | None) -> Array:
    if loss.ignore_index is not None:  # Optax would read it as an index
        kept = labels != loss.ignore_index
        labels, where = jnp.where(kept, labels, 0), kept if where is None else kept & where
    if loss.z_loss:  # Optax has none
        plain = _cross_entropy(replace(loss, z_loss=0.0, ignore_index=None), logits, labels, where)
        return plain + loss.z_loss * jnp.mean(jax.nn.logsumexp(logits, -1) ** 2, where=where)
    if not (loss.label_smoothing or loss.class_weights):
        return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, labels), where=where)
    classes = logits.shape[-1]
    weights = jnp.asarray(loss.class_weights or (1.0,) * classes)
    wanted = optax.smooth_labels(jax.nn.one_hot(labels, classes), loss.label_smoothing)
    terms = optax.softmax_cross_entropy(logits, wanted * weights)
    return jnp.sum(terms, where=where) / jnp.sum(weights[labels], where=where)
