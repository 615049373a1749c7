"""Optimizers and the slots that they keep per parameter. Names follow PyTorch where it has them."""

from collections.abc import Iterator, Mapping
from typing import Annotated, ClassVar, Literal, NamedTuple

from msgspec import Meta

from conformance.spec.base import Decay, Fraction, NonNegative, Positive, Real, Shape, Size, Spec

__all__ = [
    "ASGD", "LAMB", "LBFGS", "SGD", "AdEMAMix", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax",
    "Lion", "Muon", "NAdam", "Optimizer", "RAdam", "RMSprop", "RowwiseAdagrad", "Rprop", "SparseAdam",
]  # fmt: skip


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

    # Whether an element's update is independent of the others, so that a sample of them can be replayed
    elementwise: ClassVar[bool] = True
    # The slots that a recorded Optax state calls otherwise, by its name. Adam's `mu` and `nu` need no entry
    slot_aliases: ClassVar[Mapping[str, str]] = {}

    def slots(self, shape: Shape) -> dict[str, Slot]:
        """What it keeps from step to step for a parameter of this shape."""
        raise NotImplementedError


class SGD(_Optimizer, frozen=True, kw_only=True):
    """Gradient descent. With momentum, `momentum_buffer` is the decaying sum of gradients, without `lr`."""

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


AdamLike = _Moments


class Adam(_Moments, frozen=True, kw_only=True):
    """Steps by the mean gradient over its root mean square, both bias-corrected. Decay joins the gradient.

    `step` counts updates, `exp_avg` is the running mean of gradients and `exp_avg_sq` is that of
    their squares, both uncorrected. With `amsgrad`, `max_exp_avg_sq` is the greatest `exp_avg_sq` so far.
    """

    weight_decay: NonNegative = 0.0
    amsgrad: bool = False

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return _MOMENTS | ({"max_exp_avg_sq": Slot("square")} if self.amsgrad else {})


class AdamW(Adam, frozen=True, kw_only=True):
    """Adam whose decay shrinks the weight directly, by `lr * weight_decay`.

    `step` counts updates, `exp_avg` is the running mean of gradients and `exp_avg_sq` is that of
    their squares, both uncorrected. With `amsgrad`, `max_exp_avg_sq` is the greatest `exp_avg_sq` so far.
    """

    weight_decay: NonNegative = 0.01


class Adamax(_Moments, frozen=True, kw_only=True):
    """Adam with a maximum in place of the root mean square.

    `step` counts updates, `exp_avg` is the running mean of gradients and `exp_inf` is the decaying maximum
    of `|gradient| + eps`.
    """

    weight_decay: NonNegative = 0.0
    slot_aliases: ClassVar = {"nu": "exp_inf"}

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {**_STEP, "exp_avg": Slot("gradient"), "exp_inf": Slot("magnitude")}


class NAdam(_Moments, frozen=True, kw_only=True):
    """Adam with Nesterov momentum, which rises from half of `beta1` at a pace set by `momentum_decay`.

    `step` counts updates, `exp_avg` is the running mean of gradients and `exp_avg_sq` is that of
    their squares. `mu_product` is the product of the momenta of all steps so far.
    """

    weight_decay: NonNegative = 0.0
    decoupled_weight_decay: bool = False
    momentum_decay: NonNegative = 4e-3

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {**_MOMENTS, "mu_product": Slot("fraction", fresh=1.0, shape=())}


class RAdam(_Moments, frozen=True, kw_only=True):
    """Adam that steps by momentum alone until the variance can be trusted (ρ > 5), and then rectifies it.

    `step` counts updates, `exp_avg` is the running mean of gradients and `exp_avg_sq` is that of
    their squares.
    """

    weight_decay: NonNegative = 0.0
    decoupled_weight_decay: bool = False


class SparseAdam(_Moments, frozen=True, kw_only=True):
    """Adam on only those rows that were looked up, with `eps` added before the bias correction.

    `step` counts updates, `exp_avg` is the running mean of gradients and `exp_avg_sq` is that of
    their squares. Both stand still in the other rows.
    """

    elementwise: ClassVar = False


class LAMB(_Moments, frozen=True, kw_only=True):
    """AdamW's step, rescaled so that its norm is `lr` times that of the weight.

    `step` counts updates, `exp_avg` is the running mean of gradients and `exp_avg_sq` is that of
    their squares.
    """

    eps: NonNegative = 1e-6
    weight_decay: NonNegative = 0.0
    elementwise: ClassVar = False


class AdEMAMix(_Moments, frozen=True, kw_only=True):
    """AdamW with `alpha` times a second, slow momentum added to the first. `alpha` and `beta3` are constant.

    `step` counts updates, `exp_avg` is the running mean of gradients and `exp_avg_sq` is that of
    their squares. `exp_avg_slow` is the running mean of gradients by `beta3`, which is never bias-corrected.
    """

    beta3: Decay = 0.9999
    alpha: NonNegative = 5.0
    weight_decay: NonNegative = 0.0
    slot_aliases: ClassVar = {"m1": "exp_avg", "m2": "exp_avg_slow"}

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {**_MOMENTS, "exp_avg_slow": Slot("gradient")}


class Adagrad(_Optimizer, frozen=True, kw_only=True):
    """Divides each gradient by the root of all its squares so far.

    `sum` holds those squares, on top of `initial_accumulator_value`. With `lr_decay`, `step` counts updates.
    """

    lr_decay: NonNegative = 0.0
    initial_accumulator_value: NonNegative = 0.0
    eps: NonNegative = 1e-10
    weight_decay: NonNegative = 0.0

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {"sum": Slot("square", self.initial_accumulator_value)} | (_STEP if self.lr_decay else {})


class RowwiseAdagrad(_Optimizer, frozen=True, kw_only=True):
    """Adagrad for embedding tables.

    `sum` holds, for each row and each of its `column_shards`, the mean squared gradients added up over steps.
    """

    eps: NonNegative = 1e-8
    column_shards: Size = 1
    elementwise: ClassVar = False

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {"sum": Slot("square", shape=(shape[0], self.column_shards))}


class Adadelta(_Optimizer, frozen=True, kw_only=True):
    """Scales each gradient by the size of recent steps over that of recent gradients.

    `square_avg` is the running mean of squared gradients. `acc_delta` is that of squared steps, without `lr`.
    """

    rho: Fraction = 0.9
    eps: NonNegative = 1e-6
    weight_decay: NonNegative = 0.0

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {"square_avg": Slot("square"), "acc_delta": Slot("square")}


class RMSprop(_Optimizer, frozen=True, kw_only=True):
    """Divides each gradient by its running root mean square plus `eps`.

    `square_avg` is the running mean of squared gradients. If `centered`, `grad_avg` is that of gradients.
    With momentum, `momentum_buffer` is the decaying sum of the divided gradients, without `lr`.
    """

    alpha: Fraction = 0.99
    eps: NonNegative = 1e-8
    momentum: NonNegative = 0.0
    centered: bool = False
    weight_decay: NonNegative = 0.0
    slot_aliases: ClassVar = {"nu": "square_avg", "mu": "grad_avg"}

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return (
            {"square_avg": Slot("square")}
            | ({"grad_avg": Slot("gradient")} if self.centered else {})
            | ({"momentum_buffer": Slot("gradient")} if self.momentum else {})
        )


class Rprop(_Optimizer, frozen=True, kw_only=True):
    """Steps by the gradient's sign, further while that stays the same and less far after it changes.

    `prev` is the last gradient, or 0 where its sign changed. `step_size` is each element's, at first `lr`.
    """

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
    """SGD at a falling rate, which also averages the weights after step `t0`.

    `step` counts updates and `ax` is the averaged weight. For the next step, `eta` is the rate and `mu` is
    the new weight's share of the average.
    """

    lambd: NonNegative = 1e-4
    alpha: NonNegative = 0.75
    t0: NonNegative = 1e6
    weight_decay: NonNegative = 0.0

    def slots(self, shape: Shape) -> dict[str, Slot]:
        scalars = {"eta": Slot("rate", self.lr, ()), "mu": Slot("fraction", 1.0, ())}
        return {**_STEP, **scalars, "ax": Slot("weight")}


class Adafactor(_Optimizer, frozen=True, kw_only=True):
    """Divides by a root mean square that is kept per row and column, and steps relative to the weight.

    `step` counts updates. `row_var` is the running mean of each row's squared gradients and `col_var` is
    that of each column's. For a vector, `variance` is that of each element's.
    """

    beta2_decay: Annotated[float, Meta(ge=-1e38, le=0)] = -0.8
    eps1: NonNegative = 1e-7  # the least root mean square of a gradient
    eps2: NonNegative = 1e-3  # the least root mean square of a parameter
    d: Annotated[float, Meta(ge=1, le=1e38)] = 1.0  # the greatest root mean square of an update
    weight_decay: NonNegative = 0.0
    elementwise: ClassVar = False

    def slots(self, shape: Shape) -> dict[str, Slot]:
        if len(shape) < 2:
            return {**_STEP, "variance": Slot("square")}
        rows, columns = (*shape[:-1], 1), (*shape[:-2], 1, shape[-1])
        return {**_STEP, "row_var": Slot("square", shape=rows), "col_var": Slot("square", shape=columns)}


class Muon(_Optimizer, frozen=True, kw_only=True):
    """Steps a matrix by its orthogonalised momentum. `momentum_buffer` is the running mean of gradients."""

    momentum: Decay = 0.95
    nesterov: bool = True
    weight_decay: NonNegative = 0.1
    ns_coefficients: tuple[Real, Real, Real] = (3.4445, -4.775, 2.0315)
    ns_steps: Size = 5
    eps: NonNegative = 1e-7
    match_rms_adamw: bool = False  # scales the rate by 0.2 √max(rows, columns)
    bf16_inside: bool = True  # the orthogonalisation may run in bf16, whatever the case's precision
    elementwise: ClassVar = False

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {"momentum_buffer": Slot("gradient")}


class Lion(_Optimizer, frozen=True, kw_only=True):
    """Steps by the sign of a blend of gradient and momentum. `exp_avg` is the running mean by `beta2`."""

    beta1: Decay = 0.9
    beta2: Decay = 0.99
    weight_decay: NonNegative = 0.0

    def slots(self, shape: Shape) -> dict[str, Slot]:
        return {"exp_avg": Slot("gradient")}


class LBFGS(_Optimizer, frozen=True, kw_only=True):
    """One iteration of L-BFGS in each step, with no line search, on all parameters as one vector.

    `step` counts updates, `prev_grad` is the last gradient and `prev_move` is what the last step was to add
    to the weight. `moves` holds earlier ones along its first axis, the newest last, and `grad_changes` holds
    what each did to the gradient. Rows that are not yet filled are zeros. The tolerances are PyTorch's.
    """

    history_size: Size = 100
    elementwise: ClassVar = False

    def slots(self, shape: Shape) -> dict[str, Slot]:
        last, history = Slot("gradient"), Slot("gradient", shape=(self.history_size, *shape))
        return {**_STEP, "prev_grad": last, "prev_move": last, "moves": history, "grad_changes": history}


Optimizer = (
    SGD | Adam | AdamW | Adamax | NAdam | RAdam | SparseAdam | LAMB | AdEMAMix
    | Adagrad | RowwiseAdagrad | Adadelta | RMSprop | Rprop | ASGD | Adafactor | Muon | Lion | LBFGS
)  # fmt: skip
"""Any optimizer. Its slots are the arrays that it keeps for each parameter from step to step."""
