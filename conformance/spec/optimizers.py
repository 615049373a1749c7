"""Optimizers and the slots that they keep per parameter. Names follow PyTorch where it has them."""

from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta

from conformance.spec.base import Decay, Fraction, NonNegative, Positive, Real, Shape, Size, Spec


class Slot(NamedTuple):
    """`holds` says what values make sense in the slot, so that a case can start mid-training."""

    holds: Literal["count", "gradient", "square", "magnitude", "weight", "rate", "fraction"]
    fresh: float = 0.0  # what an absent slot stands for
    shape: Shape | None = None  # None: the parameter's


_STEP = {"step": Slot("count", shape=())}
_MOMENTS = {**_STEP, "exp_avg": Slot("gradient"), "exp_avg_sq": Slot("square")}


class _Optimizer(Spec, frozen=True, kw_only=True):
    lr: NonNegative
    maximize: bool = False

    def slots(self, shape: Shape) -> dict[str, Slot]:
        raise NotImplementedError


class SGD(_Optimizer, frozen=True, kw_only=True):
    momentum: NonNegative = 0.0
    dampening: Fraction = 0.0
    nesterov: bool = False
    weight_decay: NonNegative = 0.0

    def _problems(self) -> Iterator[str]:
        if self.nesterov and (not self.momentum or self.dampening):
            yield "nesterov needs momentum and no dampening"

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {"momentum_buffer": Slot("gradient")} if self.momentum else {}


class _Moments(_Optimizer, frozen=True, kw_only=True):
    beta1: Decay = 0.9
    beta2: Decay = 0.999
    eps: NonNegative = 1e-8

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return _MOMENTS


class Adam(_Moments, frozen=True, kw_only=True):
    weight_decay: NonNegative = 0.0
    amsgrad: bool = False

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return _MOMENTS | ({"max_exp_avg_sq": Slot("square")} if self.amsgrad else {})


class AdamW(Adam, frozen=True, kw_only=True):
    weight_decay: NonNegative = 0.01


class Adamax(_Moments, frozen=True, kw_only=True):
    weight_decay: NonNegative = 0.0

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {**_STEP, "exp_avg": Slot("gradient"), "exp_inf": Slot("magnitude")}


class NAdam(_Moments, frozen=True, kw_only=True):
    weight_decay: NonNegative = 0.0
    decoupled_weight_decay: bool = False
    momentum_decay: NonNegative = 4e-3

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {**_MOMENTS, "mu_product": Slot("fraction", fresh=1.0, shape=())}


class RAdam(_Moments, frozen=True, kw_only=True):
    weight_decay: NonNegative = 0.0
    decoupled_weight_decay: bool = False


class SparseAdam(_Moments, frozen=True, kw_only=True):
    """Adam on only those rows that have a gradient."""


class LAMB(_Moments, frozen=True, kw_only=True):
    eps: NonNegative = 1e-6
    weight_decay: NonNegative = 0.0


class Adagrad(_Optimizer, frozen=True, kw_only=True):
    lr_decay: NonNegative = 0.0
    initial_accumulator_value: NonNegative = 0.0
    eps: NonNegative = 1e-10
    weight_decay: NonNegative = 0.0

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {"sum": Slot("square", self.initial_accumulator_value)} | (_STEP if self.lr_decay else {})


class RowwiseAdagrad(_Optimizer, frozen=True, kw_only=True):
    """Adagrad with one sum per row of a table, or per shard of a row. Its groups may be of other kinds."""

    eps: NonNegative = 1e-8
    column_shards: Size = 1

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {"sum": Slot("square", shape=(shape[0], self.column_shards))}


class Adadelta(_Optimizer, frozen=True, kw_only=True):
    rho: Fraction = 0.9
    eps: NonNegative = 1e-6
    weight_decay: NonNegative = 0.0

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {"square_avg": Slot("square"), "acc_delta": Slot("square")}


class RMSprop(_Optimizer, frozen=True, kw_only=True):
    alpha: Fraction = 0.99
    eps: NonNegative = 1e-8
    momentum: NonNegative = 0.0
    centered: bool = False
    weight_decay: NonNegative = 0.0

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return (
            {"square_avg": Slot("square")}
            | ({"grad_avg": Slot("gradient")} if self.centered else {})
            | ({"momentum_buffer": Slot("gradient")} if self.momentum else {})
        )


class Rprop(_Optimizer, frozen=True, kw_only=True):
    eta_minus: Annotated[float, Meta(gt=0, lt=1)] = 0.5
    eta_plus: Annotated[float, Meta(gt=1, le=1e38)] = 1.2
    min_step: NonNegative = 1e-6
    max_step: Positive = 50.0

    def _problems(self) -> Iterator[str]:
        if self.min_step > self.max_step:
            yield "min_step is above max_step"

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {"prev": Slot("gradient"), "step_size": Slot("rate", fresh=self.lr)}


class ASGD(_Optimizer, frozen=True, kw_only=True):
    lambd: NonNegative = 1e-4
    alpha: NonNegative = 0.75
    t0: NonNegative = 1e6
    weight_decay: NonNegative = 0.0

    def slots(self, shape: Shape) -> dict[str, Slot]:
        scalars = {"eta": Slot("rate", self.lr, ()), "mu": Slot("fraction", 1.0, ())}
        return {**_STEP, **scalars, "ax": Slot("weight")}


class Adafactor(_Optimizer, frozen=True, kw_only=True):
    beta2_decay: Annotated[float, Meta(ge=-1e38, le=0)] = -0.8
    eps1: NonNegative = 1e-7  # the least root mean square of a gradient
    eps2: NonNegative = 1e-3  # the least root mean square of a parameter
    d: Annotated[float, Meta(ge=1, le=1e38)] = 1.0  # the greatest root mean square of an update
    weight_decay: NonNegative = 0.0

    def slots(self, shape: Shape) -> dict[str, Slot]:
        if len(shape) < 2:
            return {**_STEP, "variance": Slot("square")}
        rows, columns = (*shape[:-1], 1), (*shape[:-2], 1, shape[-1])
        return {**_STEP, "row_var": Slot("square", shape=rows), "col_var": Slot("square", shape=columns)}


class Muon(_Optimizer, frozen=True, kw_only=True):
    momentum: Decay = 0.95
    nesterov: bool = True
    weight_decay: NonNegative = 0.1
    ns_coefficients: tuple[Real, Real, Real] = (3.4445, -4.775, 2.0315)
    ns_steps: Size = 5
    eps: NonNegative = 1e-7
    match_rms_adamw: bool = False  # scales the rate by 0.2 √max(rows, columns)
    bf16_inside: bool = True  # the orthogonalisation may run in bf16, whatever the case's precision

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {"momentum_buffer": Slot("gradient")}


class Lion(_Optimizer, frozen=True, kw_only=True):
    beta1: Decay = 0.9
    beta2: Decay = 0.99
    weight_decay: NonNegative = 0.0

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {"exp_avg": Slot("gradient")}


Optimizer = (
    SGD | Adam | AdamW | Adamax | NAdam | RAdam | SparseAdam | LAMB
    | Adagrad | RowwiseAdagrad | Adadelta | RMSprop | Rprop | ASGD | Adafactor | Muon | Lion
)  # fmt: skip
