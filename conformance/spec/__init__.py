"""Cases and records as plain data, with no framework in them."""

from conformance.spec import layers, loop, optimizers
from conformance.spec.base import Shape, features
from conformance.spec.batch import Batch, MicroBatch, injected
from conformance.spec.case import Case, Data, Kernel, Start
from conformance.spec.layers import *  # noqa: F403
from conformance.spec.loop import *  # noqa: F403
from conformance.spec.losses import CTC, MSE, BCEWithLogits, CrossEntropy, Huber, Loss, MultiMargin, Triplet
from conformance.spec.optimizers import *  # noqa: F403
from conformance.spec.precision import PRECISIONS, numpy_dtype
from conformance.spec.record import Array, Arrays, State, StepResult
from conformance.spec.storage import Storage
from conformance.spec.windows import same_padding
from conformance.spec.wiring import tables_of_input

__all__ = [
    "CTC", "MSE", "PRECISIONS", "Array", "Arrays", "BCEWithLogits", "Batch", "Case", "CrossEntropy", "Data",
    "Huber", "Kernel", "Loss", "MicroBatch", "MultiMargin", "Shape", "Start", "State", "StepResult",
    "Storage", "Triplet", "features", "injected", "numpy_dtype", "same_padding", "tables_of_input",
]  # fmt: skip
__all__ += layers.__all__
__all__ += loop.__all__
__all__ += optimizers.__all__
