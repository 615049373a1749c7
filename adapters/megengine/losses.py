"""The case's loss, from megengine.functional."""

from functools import partial

import megengine.functional as F
from megengine import Tensor

from conformance import spec


def mean_loss(loss: spec.Loss, output: Tensor, target: Tensor) -> Tensor:
    if isinstance(loss, spec.CrossEntropy):
        last = output.ndim - 1
        cross_entropy = partial(F.nn.cross_entropy, output, axis=last, label_smooth=loss.label_smoothing)
        if loss.ignore_index is None:
            return cross_entropy(target)
        counts = (target != loss.ignore_index).astype("int32")  # there is no such argument, so users mask
        return (cross_entropy(target * counts, reduction="none") * counts).sum() / counts.sum()
    elementwise = {spec.MSE: F.nn.square_loss, spec.BCEWithLogits: F.nn.binary_cross_entropy}
    return elementwise[type(loss)](output, target)
