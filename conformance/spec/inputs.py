"""A case's starting state and batches, as the same bits on every machine and NumPy version."""

import hashlib
import math
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from conformance.spec import layers
from conformance.spec.base import Shape, parts
from conformance.spec.batch import Batch, loss_weight, make_batch
from conformance.spec.case import Case
from conformance.spec.draws import Draws
from conformance.spec.losses import CTC, BCEWithLogits, CrossEntropy, MultiMargin, Triplet
from conformance.spec.optimizers import LBFGS, Slot
from conformance.spec.precision import PRECISIONS, numpy_dtype
from conformance.spec.record import Array, Arrays, State, flatten_slots
from conformance.spec.wiring import inside, masked_lengths, tables_of_input


@dataclass(frozen=True)
class Inputs:
    state: State
    batches: tuple[Batch, ...]


def generate(case: Case) -> Inputs:
    return Inputs(_state(case), tuple(_batch(case, step) for step in range(1, case.steps + 1)))


def digest(case: Case, inputs: Inputs) -> str:
    """Changes whenever the case, or a bit of its inputs, does."""
    state = inputs.state
    micro_batches = [micro.arrays for batch in inputs.batches for micro in batch.micro_batches]
    content = hashlib.sha256(msgspec.json.encode(case, order="sorted"))
    for arrays in (state.params, state.buffers, flatten_slots(state.slots), state.averages, *micro_batches):
        for name in sorted(arrays):
            content.update(arrays[name].tobytes())
    return content.hexdigest()[:16]


def _stored(case: Case, values: Array) -> Array:
    if values.dtype.kind != "f":
        return np.asarray(values)
    dtype = numpy_dtype(PRECISIONS[case.precision].weights)
    # By way of float32, since libraries disagree on how float64 rounds to 16 bits.
    return np.asarray(values, dtype if dtype == np.float64 else np.float32).astype(dtype)


def _state(case: Case) -> State:
    def draws(name: str) -> Draws:
        return Draws(f"{case.name}/{case.seed}/{name}")

    stacked = layers.param_shapes(tuple(inside(case.model, layers.Experts)))
    params = {
        name: _param(case, name, shape, draws(name), name in stacked)
        for name, shape in layers.param_shapes(case.model).items()
    }
    buffers = {
        name: _buffer(case, name, shape, draws(name))
        for name, shape in layers.buffer_shapes(case.model).items()
    }
    slots = {
        param: {
            name: _stored(case, _slot(case, slot, draws(f"{param}/{name}"))) for name, slot in held.items()
        }
        for param, held in case.slots().items()
        if held and case.start.steps_done
    }
    if isinstance(case.optimizer, LBFGS):
        slots = {
            name: _descended(case, params[name], held, draws(f"{name}/curvature"))
            for name, held in slots.items()
        }
    averages = {name: _average(case, x, draws(f"{name}/average")) for name, x in params.items() if case.ema}
    counters: dict[str, float] = {}
    if case.ema:
        counters["ema_updates"] = case.start.steps_done
    if case.schedule:
        counters["schedule_step"] = case.start.steps_done
    if case.scaler:
        counters["loss_scale"] = float(np.float32(case.scaler.scale))  # as frameworks hold it
        counters["growth_tracker"] = case.start.steps_done % case.scaler.growth_interval
    return State(params, buffers, slots, counters, averages=averages)


def _param(case: Case, name: str, shape: Shape, draws: Draws, is_stacked: bool) -> Array:
    if len(shape) > 1:
        values = draws.normal(shape) / math.sqrt(shape[-1] if is_stacked else math.prod(shape[1:]))
    elif name.endswith(".weight"):  # a normalisation's gain
        values = draws.uniform(shape, 0.5, 1.5)
    else:
        values = 0.2 * draws.normal(shape)
    return _stored(case, case.start.weight_scale * values)


def _buffer(case: Case, name: str, shape: Shape, draws: Draws) -> Array:
    if name.endswith(".num_batches_tracked"):
        return np.asarray(case.start.steps_done, np.int64)
    return _stored(
        case,
        draws.uniform(shape, 0.5, 1.5) if name.endswith(("_var", "_amax")) else 0.2 * draws.normal(shape),
    )


def _average(case: Case, weight: Array, draws: Draws) -> Array:
    """It lags behind the weight, and before the first step it is a copy."""
    lag = 0.05 * case.start.weight_scale if case.start.steps_done else 0.0
    return _stored(case, weight.astype(np.float64) + lag * draws.normal(weight.shape))


def _descended(case: Case, weight: Array, slots: Arrays, draws: Draws) -> Arrays:
    """L-BFGS's slots as a descent leaves them: a pair for each step but the last, of positive curvature."""
    moves, gradient = (slots[name].astype(np.float64) for name in ("moves", "prev_grad"))
    moves[: max(len(moves) - case.start.steps_done + 1, 0)] = 0
    move = _stored(case, -gradient * draws.uniform(weight.shape, 0.5, 1.5))
    return slots | {
        "moves": _stored(case, moves),
        "grad_changes": _stored(case, moves * draws.uniform(moves.shape, 0.5, 3)),
        "prev_move": weight - (weight - move),  # so that keeping the last weight in its place loses no bit
    }


def _slot(case: Case, slot: Slot, draws: Draws) -> Array:
    shape, scale = slot.shape or (), case.start.gradient_scale
    match slot.holds:
        case "count":
            return np.asarray(case.start.steps_done, np.int64)
        case "gradient":  # its square stays below any "square", as a true running mean's does
            return draws.uniform(shape, -0.6, 0.6) * scale
        case "square":
            return draws.uniform(shape, 0.5, 1.5) * scale * scale
        case "magnitude":
            return draws.uniform(shape, 0.5, 1.5) * scale
        case "weight":
            return 0.2 * draws.normal(shape)
        case "rate":
            return draws.uniform(shape, 0.5, 1.5) * slot.fresh
        case "fraction":
            return draws.uniform(shape, 0.1, 0.5)


def _batch(case: Case, step: int) -> Batch:
    label = f"{case.name}/{case.seed}/step {step}"
    draws, data = Draws(label), case.data
    arrays: Arrays = {"input": _input(case, draws), "target": _target(case, draws)}
    masked = masked_lengths(case.model, data.shape)
    for length in masked.get("padded", ()):
        arrays["mask"] = np.arange(length) <= draws.integers((data.shape[0], 1), length)
    for length in masked.get("packed", ()):
        arrays |= _packed(case, arrays["target"], length, draws)
    for table in (part for part in parts(case) if isinstance(part, layers.Table)):
        arrays |= _bags(table, data.shape[0], draws)
    ends = np.cumsum(data.micro_batches or data.shape[:1])
    micro_batches = [
        {name: _stored(case, x[start:end]) for name, x in arrays.items()}
        for start, end in zip([0, *ends[:-1]], ends, strict=True)
    ]
    for micro in micro_batches:
        if not loss_weight(case.loss, micro):  # every label is ignored, so there would be no mean
            micro["target"].flat[0] = micro["target"].flat[0] == 0
    batch = make_batch(case.loss, micro_batches, next((i for i in case.injections if i.step == step), None))
    return replace(batch, label=label)


def _input(case: Case, draws: Draws) -> Array:
    data = case.data
    if tables := tables_of_input(case.model):
        rows = min(table.rows for table in tables)
        ids = draws.integers(data.shape, rows)
        for table in tables:
            if table.padding_idx is not None and table.padding_idx < rows:
                ids = _with_padding(ids, table.padding_idx, draws)
        return ids
    values = data.mean + data.scale * draws.normal(data.shape)
    return np.rint(values) + 0.0 if data.whole_numbers else values  # adding 0 turns -0 into 0


def _with_padding(ids: Array, padding: int, draws: Draws) -> Array:
    return np.where(draws.integers(ids.shape, 4) == 0, padding, ids)


def _packed(case: Case, target: Array, length: int, draws: Draws) -> Arrays:
    """About three documents in a row. The last token of each has no next one, so its label is ignored."""
    starts = draws.integers((len(target), length), max(length // 2, 2)) == 0
    starts[:, :2] = False  # so the first label stays
    if (
        isinstance(case.loss, CrossEntropy)
        and case.loss.ignore_index is not None
        and target.shape == starts.shape
    ):
        target = np.where(np.roll(starts, -1, axis=1), case.loss.ignore_index, target)
    return {"documents": np.cumsum(starts, axis=1), "target": target}


def _bags(table: layers.Table, examples: int, draws: Draws) -> Arrays:
    ids, lengths = (
        draws.integers((examples, table.longest), table.rows),
        draws.integers((examples,), table.longest + 1),
    )
    lengths[::2] = np.maximum(lengths[::2], 1)  # so that no rank or micro-batch has only empty bags
    ids[::4, 1:] = ids[::4, :1]  # repeats within a bag, besides those between bags
    if table.padding_idx is not None:
        ids = _with_padding(ids, table.padding_idx, draws)
        ids[1::8], lengths[1::8] = table.padding_idx, table.longest  # bags of nothing else
    if table.distinct_bags:
        chosen = draws.integers((examples,), min(1 + int(draws.integers((), table.distinct_bags)), examples))
        ids, lengths = ids[chosen], np.maximum(lengths[chosen], 1)
    used = np.arange(table.longest) < lengths[:, None]
    arrays = {f"{table.name}.ids": ids * used, f"{table.name}.lengths": lengths}
    if table.pooling == "weighted":
        arrays[f"{table.name}.weights"] = draws.uniform(ids.shape, 0.25, 2) * used
    return arrays


def _target(case: Case, draws: Draws) -> Array:
    shape, loss = layers.output_shape(case.model, case.data.shape), case.loss
    if isinstance(loss, BCEWithLogits):
        return draws.uniform(shape, 0, 1)
    if isinstance(loss, CTC):
        return _transcripts(loss, shape, draws)
    if isinstance(loss, Triplet):
        return np.zeros(shape[0], np.int64)
    if not isinstance(loss, CrossEntropy | MultiMargin):
        return draws.normal(shape)
    labels = draws.integers(shape[:-1], shape[-1])
    if isinstance(loss, MultiMargin) or loss.ignore_index is None:
        return labels
    # Later examples lose more labels, so that micro-batches and ranks count unequally many.
    # The first label of every sequence stays, as does every other label of a flat batch.
    lateness = np.arange(1, shape[0] + 1).reshape(-1, *[1] * (labels.ndim - 1)) / shape[0]
    ignored = draws.uniform(labels.shape, 0, 1) < lateness
    ignored[np.s_[:, 0] if labels.ndim > 1 else np.s_[::2]] = False
    return np.where(ignored, loss.ignore_index, labels)


def _transcripts(loss: CTC, shape: Shape, draws: Draws) -> Array:
    """In turn: as many labels as fit, half as many, none, and with `zero_infinity` one for each frame."""
    examples, frames, classes = shape
    labels = draws.integers((examples, frames), classes - 1)
    labels += labels >= loss.blank
    labels[:, 1:2] = labels[:, :1]  # a repeat, which needs a blank in between
    lengths = frames - draws.integers((examples, 1), (frames + 1) // 2)
    lengths[0] = frames
    places, turn = np.arange(frames), np.arange(examples)[:, None] % 4
    needed = places + np.cumsum(np.diff(labels, prepend=-1) == 0, axis=1) + 1  # frames, up to each label
    most = (needed <= lengths).sum(1, keepdims=True)
    counts = np.choose(turn, [most, (most + 1) // 2, 0, lengths if loss.zero_infinity else 1])
    return np.where(places < counts, labels, np.where(places < lengths, loss.blank, -1))
