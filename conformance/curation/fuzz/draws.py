"""Draws a whole case: its data, its loss and the loop around its model."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, get_args

from conformance import spec
from conformance.curation.fuzz.arguments import built, one_of
from conformance.curation.fuzz.choices import Choices, Picker, by_path, replaying
from conformance.curation.fuzz.models import model, used_params
from conformance.errors import InputError
from conformance.spec import Case, Model, Shape
from conformance.spec.layers import output_shape, param_shapes, sparse_params
from conformance.spec.limits import values_per_step
from conformance.spec.needs import unmet

_ROOMS = (*[64] * 24, *[512] * 24, *[4096] * 8, 70_000)  # elements of a tensor. Time grows with them
_MOST_VALUES = 400_000
_MOST_FRAMES = 33  # the oracle runs CTC frame by frame
_PRECISIONS = ("float32",) * 3 + ("float64", "bf16", "bf16-autocast", "fp16", "fp16-autocast")
_LAYOUTS: tuple[Any, ...] = ("contiguous",) * 3 + get_args(spec.Layout)
_COMMON = (spec.SGD,) * 5 + (spec.Adam, spec.AdamW)
_OF_TABLES = (spec.SparseAdam, spec.RowwiseAdagrad)
_SCHEDULES = (spec.Warmup, spec.StepDecay, spec.Cosine)


@dataclass(frozen=True)
class Draw:
    case: Case
    choices: Choices

    @classmethod
    def of(cls, pick: Picker, name: str) -> "Draw":
        return cls(draw(pick, name), pick.made)

    @property
    def sizes(self) -> dict[str, int]:
        """Those that are not the least, by their names, such as `outputs`."""
        return {
            q.path.rpartition("/")[2]: size
            for q, size in self.choices.items()
            if q.is_size and size != q.options[0]
        }

    def without(self, cause: "Draw") -> Iterator["Draw"]:
        """Itself without the settings that `cause` needs, and with no size as large as its largest."""
        settings = {(q.topic, x) for q, x in cause.choices.items() if x != q.options[0] and not q.is_size}
        most = max(cause.sizes.values(), default=1) - 1
        plainer = {q: x for q, x in self.choices.items() if (q.topic, x) not in settings}
        smaller = {q: min(x, most) if q.is_size and most else x for q, x in self.choices.items()}
        for choices in (plainer, smaller):
            with suppress(InputError):
                if (other := Draw.of(replaying(by_path(choices)), self.case.name)).case != self.case:
                    yield other

    @property
    def complexity(self) -> tuple[int, int, int]:
        """Every step of shrinking lowers it, so that shrinking ends."""
        sizes = (answer for question, answer in self.choices.items() if question.is_size)
        ranks = (q.options.index(answer) for q, answer in self.choices.items() if not q.is_size)
        return len(self.case.model), sum(ranks), sum(sizes)


def supported(drawn: Draw, supports: Sequence[str]) -> tuple[Draw, Choices]:
    """The draw without the choices that an adapter cannot translate, as far as they can go, and those."""
    culprits: Choices = {}
    for question, answer in reversed(drawn.choices.items()):  # or the axes would be blamed for a convolution
        if not (lacking := unmet(drawn.case, supports)):
            break
        answers = by_path(drawn.choices)
        if question.is_size or answers.pop(question.path, None) is None:
            continue
        with suppress(InputError):
            other = Draw.of(replaying(answers), drawn.case.name)
            if len(unmet(other.case, supports)) < len(lacking):
                drawn, culprits[question] = other, answer
    return drawn, culprits


def draw(pick: Picker, name: str) -> Case:
    """Raises `InputError` if the choices do not go together, or would take too long to judge."""
    loop, batch = pick.within("loop"), pick.within("data")
    precision: Any = loop("precision", *_PRECISIONS)
    room = pick.unrecorded("room", *_ROOMS)
    shape = _shape(batch, room)
    layers = model(pick, shape, room, with_product=precision.endswith("autocast"))  # or autocast has no work
    loss = _loss(loop, output_shape(layers, shape))
    if values_per_step(layers, shape, loss) > _MOST_VALUES:
        raise InputError("too large")
    steps, params = loop("steps", 1, 1, 2, 2, 3), used_params(layers)
    frozen = params[:1] if len(params) > 1 and loop.once_in(10, "frozen") else []
    data = _data(loop, shape)
    return Case(
        name=name,
        model=layers,
        data=data,
        loss=loss,
        frozen=tuple(frozen),
        precision=precision,
        layout=loop("layout", *_LAYOUTS),
        start=spec.Start(steps_done=loop("steps_done", 0, 0, 0, 1, 3, 3, 1000)),
        steps=steps,
        **_optimizers(loop, layers, precision),
        **_loop(loop, steps),
        **_overflow(loop, steps, data, params[-1]),
    )


def _shape(pick: Picker, room: int) -> Shape:
    axes = range(pick("axes", 2, 2, 3, 3, 3, 4, 4, 4, 5))
    longest = pick.unrecorded("longest", *reversed(axes))
    lengths: dict[int, int] = {}
    for axis in sorted(axes, key=lambda axis: axis != longest):
        left = room // math.prod(lengths.values())
        most = (
            left // 2 ** (len(axes) - 1)
            if axis == longest
            else round(left ** (1 / (len(axes) - len(lengths))))
        )
        lengths[axis] = pick.size(f"length{axis}", max(most, 4))
    return tuple(lengths[axis] for axis in axes)


def _data(pick: Picker, shape: Shape) -> spec.Data:
    examples, passes = shape[0], min(pick("micro_batches", 1, 1, 1, 1, 2, 3), shape[0])
    sizes = [examples // passes] * (passes - 1)
    return spec.Data(
        shape,
        mean=pick("mean", *[0.0] * 9, 3.0),
        scale=pick("scale", *[1.0] * 8, 3.0, 0.1),
        whole_numbers=pick.once_in(10, "whole_numbers"),
        micro_batches=(*sizes, examples - sum(sizes)) if sizes else (),
    )


def _loss(pick: Picker, output: Shape) -> spec.Loss:
    classes, is_sequence = output[-1], len(output) == 3
    kinds: list[Any] = [spec.MSE, spec.MSE, spec.Huber, spec.BCEWithLogits]
    kinds += [spec.CrossEntropy, spec.CrossEntropy, spec.CrossEntropy, spec.MultiMargin] * (classes > 1)
    kinds += [spec.CTC] * 2 * (is_sequence and classes > 1 and output[1] <= _MOST_FRAMES)
    kinds += [spec.Triplet] * 4 * (is_sequence and output[1] == 3)
    kind: Any = one_of(pick, "loss", *kinds)
    given: dict[str, Any] = {}
    if kind in (spec.CrossEntropy, spec.MultiMargin) and classes < 100 and pick.once_in(4, "class_weights"):
        given["class_weights"] = tuple(0.5 + label % 4 for label in range(classes))
    if kind is spec.CrossEntropy:
        given["ignore_index"] = pick("ignore_index", None, None, -100, 0)
    if kind is spec.CTC:
        given["blank"] = (classes - 1) * pick("blank_last", False, True)
    return built(pick, kind, **given)  # type: ignore[no-any-return]


def _optimizers(pick: Picker, layers: Model, precision: str) -> dict[str, Any]:
    def made(pick: Picker, *kinds: type[Any]) -> Any:
        kind: Any = one_of(pick, "optimizer", *kinds)
        # A smaller one is 0 in fp16, and then every framework divides by it.
        small = {"eps": 1e-3} if precision == "fp16" and "eps" in kind.__struct_fields__ else {}
        return built(pick, kind, **small)

    shapes = param_shapes(layers)
    general = [kind for kind in get_args(spec.Optimizer) if kind not in _OF_TABLES]
    main, groups = made(pick, *_COMMON, *general), []
    if "table.weight" in sparse_params(layers):
        groups.append(
            spec.Group("table.weight", made(pick.within("sparse"), spec.SGD, spec.Adagrad, *_OF_TABLES))
        )
    if isinstance(main, spec.Muon):
        others = (name for name, shape in shapes.items() if len(shape) != 2)
        groups += [spec.Group(name, spec.SGD(lr=main.lr)) for name in others]
    elif len(shapes) > 1 and pick.once_in(6, "group"):
        groups.append(spec.Group(next(iter(shapes)), made(pick.within("group"), *[type(main)] * 7, *_COMMON)))
    return {"optimizer": main, "groups": tuple(groups)}


def _loop(pick: Picker, steps: int) -> dict[str, Any]:
    def sometimes(pick: Picker, name: str, absent: int, *kinds: type[Any]) -> Any:
        kind = one_of(pick, name, *[None] * absent, *kinds)
        if kind is spec.Phases:
            phases: Any = tuple(
                sometimes(pick.within(f"phase{n}"), "schedule", 0, *_SCHEDULES) for n in range(2)
            )
            return spec.Phases(phases, (pick("milestone", 1, 2, 4),))
        return kind and built(pick, kind)

    resumes = steps > 1 and pick.once_in(3, "resume")
    return {
        "schedule": sometimes(pick, "schedule", 12, *_SCHEDULES, spec.Phases),
        "clip": sometimes(pick, "clip", 8, spec.ClipNorm, spec.ClipValue),
        "ema": sometimes(pick, "ema", 9, spec.EMA),
        "resume": built(pick, spec.Resume, after_step=pick("after_step", *range(1, steps)))
        if resumes
        else None,
    }


def _overflow(pick: Picker, steps: int, data: spec.Data, param: str) -> dict[str, Any]:
    """A guard against gradients that are not finite, and perhaps such a gradient."""
    guard = pick("guard", *[None] * 9, "scaler", "scaler", "scaler", "skip")
    injections: tuple[spec.Injection, ...] = ()
    if guard and pick("injection", False, True):
        step = pick("injection/step", *range(1, steps + 1))
        micro_batch = pick("injection/micro_batch", *range(len(data.micro_batches) or 1))
        injections = (spec.Injection(step, param, pick("injection/value", "inf", "nan"), micro_batch),)
    scaler = built(pick, spec.LossScaler) if guard == "scaler" else None
    return {"scaler": scaler, "skip_nonfinite": guard == "skip", "injections": injections}
