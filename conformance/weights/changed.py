"""Did a step change the weights?"""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import partial

import numpy as np
from msgspec.structs import replace

from conformance.errors import InputError, unknown
from conformance.frameworks.gathering import gathering
from conformance.frameworks.trees import Role
from conformance.results.check import CheckResult
from conformance.results.finding import Finding, TensorState, status_of
from conformance.results.text import non_finite, some
from conformance.tensors.casts import cast, cast_as_in
from conformance.tensors.digests import Entries, Entry, digest, identical
from conformance.tensors.dtypes import is_integer, precision
from conformance.tensors.names import fill_ties, require_common, share_memory, unwrapped, with_tied
from conformance.tensors.tensor import LazyTensor
from conformance.weights.decay import only_decayed
from conformance.weights.early_snapshots import NOT_RECORDED, unrecorded
from conformance.weights.experts import experts_of, hidden_experts, is_expert
from conformance.weights.low_rank import zero_partners
from conformance.weights.movement import Movement, measure, measure_digests, together
from conformance.weights.reading.weights import Weights
from conformance.weights.selection import ACROSS_KEYS, Select, globs_of, ways_out
from conformance.weights.sources import open_pair
from conformance.weights.threads import in_threads, is_worth_a_thread

# A file does not say which tensors are buffers, but these names always are. PEFT saves its frozen ones too.
_USUAL_BUFFERS = re.compile(
    r"(^|[./])((running|moving)_(mean|var|variance)|num_batches_tracked|inv_freq|base_layer\.weight|vera_[AB]"
    r"|e_score_correction_bias|expert_bias"
    r"|(batch_stats|activation_post_process(_\d+)?|weight_fake_quant)\..+)$"
)
_ONLY_DECAY = (
    "no evidence: each tensor that moved is the old one times a constant, as weight decay alone leaves it; "
    "were the gradients zero?"
)


def verify_changed(
    before: object, after: object, *, frozen: Select = (), buffers: Select = (), select: Select = ()
) -> CheckResult:
    """Holds when every tensor that should train moved, no frozen one did, and all are finite.

    Args:
        before: The weights before the step: a snapshot, or any other source that `snapshot` takes.
        after: The weights after it, such as the model itself.
        frozen: Globs over the names of tensors that must not move, where the sources do not say so.
        buffers: Globs over the names of tensors that may move or not. They outrank `frozen`.
        select: Keys of a checkpoint, or globs over names, to check only a part.
    """
    stated: dict[Role, tuple[str, ...]] = {
        "frozen": globs_of("frozen", frozen),
        "buffer": globs_of("buffers", buffers),
    }
    with gathering(), np.errstate(all="ignore"):
        first, second = open_pair(select, before=before, after=after)
        require_common([ACROSS_KEYS] if select else [], before=first.tensors, after=second.tensors)
        return _judged(first, second, stated)


def _judged(first: Weights, second: Weights, stated: dict[Role, tuple[str, ...]]) -> CheckResult:
    old, new = fill_ties(first.tensors, second.tensors), fill_ties(second.tensors, first.tensors)
    roles = _roles(first, second, stated)
    gaps = unrecorded(first, new) | unrecorded(second, old)
    fused = {name: each for name in roles if (each := experts_of(name, old.get(name), new.get(name)))}

    def rows_of(name: str) -> list[Finding]:
        if name not in fused:
            return [_row(name, roles[name], old.get(name), new.get(name))]
        return _rows_of_experts(name, roles[name], fused[name])

    found = in_threads(rows_of, list(roles), lambda name: is_worth_a_thread(old.get(name), new.get(name)))
    rows = [_unrecorded(x) if x.tensor in gaps and x.state == "unchanged" else x for xs in found for x in xs]
    for experts in fused.values():
        old.update({name: pair[0] for name, pair in experts.items()})
        new.update({name: pair[1] for name, pair in experts.items()})
    moved = _trainable(rows, "changed")
    decayed = only_decayed(_float_pairs(moved, old, new))
    idle = [] if decayed else [x for x in moved if is_expert(x) and only_decayed(_float_pairs([x], old, new))]
    rows = _without_evidence(rows, dict.fromkeys(idle, "only weight decay moved it"))
    still = _trainable(rows, "unchanged")
    frozen_since = [name for name in still if second.roles.get(name) == "frozen"]
    waiting = zero_partners([name for name in still if second.roles.get(name) != "frozen"], moved, old)
    rows = _without_evidence(rows, {name: f"no gradient while {x} is zero" for name, x in waiting.items()})
    diagnosis = list(_diagnose(rows))
    if frozen_since:
        diagnosis.append(f"trainable before, but frozen after: {some(frozen_since)}")
    if waiting:
        diagnosis.append(
            f"no evidence: {some(waiting)} did not move, but {some(waiting.values())} began at zero. "
            "In LoRA's first step A cannot move while B is zero; take the snapshot after that step"
        )
    if decayed:
        diagnosis.append(_ONLY_DECAY)
    if idle:
        diagnosis.append(
            f"no evidence: only weight decay moved {some(idle)}; does any token reach that expert?"
        )
    failed = (row.tensor for row in rows if not row.ok)
    remedy = "choose the model with select=, or let it stay still with buffers="
    notes = (*first.notes, *second.notes, *ways_out(failed, remedy, first, second))
    if share_memory(old, new):
        notes += ("before and after are the same memory; take conformance.snapshot(model) before the step",)
    return CheckResult(
        check="changed",
        status=status_of(rows, evidence=bool(moved) and not (decayed or waiting or idle)),
        diagnosis=tuple(diagnosis),
        untested=tuple(hidden_experts({name: new[name] for name in moved if name not in fused})),
        notes=notes,
        rows=tuple(rows),
    )


def _roles(first: Weights, second: Weights, stated: dict[Role, tuple[str, ...]]) -> dict[str, Role]:
    """A glob outranks what a source says, which outranks a guess from the name and dtype."""
    tensors = first.tensors | second.tensors
    roles: dict[str, Role] = {
        name: "buffer" if is_integer(tensor.dtype) or _USUAL_BUFFERS.search(name) else "trainable"
        for name, tensor in tensors.items()
    }
    roles |= first.roles | second.roles
    roles |= {name: role for name, role in first.roles.items() if role == "trainable"}  # even if frozen since
    for role, globs in stated.items():
        names = {name for glob in globs for name in _named_by(glob, role, tensors)}
        roles |= dict.fromkeys(with_tied(names, first.tensors) | with_tied(names, second.tensors), role)
    return roles


def _named_by(glob: str, role: Role, tensors: Entries) -> list[str]:
    if glob in tensors:  # a list of every frozen name is as long as the model
        return [glob]
    if names := [name for name in tensors if fnmatchcase(name, unwrapped(glob))]:
        return names
    raise unknown(f"{role} tensor", glob, tensors)


def _row(name: str, role: Role, old: Entry | None, new: Entry | None) -> Finding:
    row = partial(Finding, stage="changed", tensor=name, group=role)
    if new is None:
        return row(state="missing", ok=False, message="only in before")
    if old is None or old.shape != new.shape:
        # Caches and observers take their shape from the first batch.
        if role == "buffer" and (broken := _newly_non_finite(old, new)):
            return row(state="non-finite", ok=False, message=broken)
        how = "only in after" if old is None else f"{list(old.shape)} became {list(new.shape)}"
        return row(state="new" if old is None else "reshaped", ok=role == "buffer", message=how)
    if not new.size:
        return row(state="unchanged", ok=True, message="no elements")
    return _row_of(name, role, old, new, _measure(name, old, new))


def _rows_of_experts(name: str, role: Role, experts: dict[str, tuple[Entry, Entry]]) -> list[Finding]:
    """The whole tensor's, then one for each expert."""
    found = {label: _measure(label, *pair) for label, pair in experts.items()}
    whole = _row_of(name, role, *next(iter(experts.values())), together(list(found.values())))
    if whole.state != "changed" or role != "trainable":  # they would add nothing
        return [whole]
    return [whole, *(_row_of(label, role, *experts[label], found[label]) for label in experts)]


def _row_of(name: str, role: Role, old: Entry, new: Entry, found: Movement) -> Finding:
    row = partial(Finding, stage="changed", tensor=name, group=role)
    state, ok, message = _state_of(found, role)
    if old.dtype != new.dtype:
        message += f"; {old.dtype} became {new.dtype}, so compared in the narrower"
    share, mean = found.moved / found.count, None if found.total is None else found.total / found.count
    return row(state=state, ok=ok, message=message, share=share, largest=found.largest, mean=mean)


def _newly_non_finite(old: Entry | None, new: Entry) -> str:
    found = digest(new)
    is_mask = not found.nans and old is not None and found.infinities and digest(old).infinities
    return (
        non_finite(found.nans, found.infinities) if (found.nans or found.infinities) and not is_mask else ""
    )


def _in_narrower(old: Entry, new: Entry) -> tuple[Entry, Entry]:
    """A cast is not training, so what only the wider dtype can hold does not count."""
    if old.dtype != new.dtype and isinstance(old, LazyTensor) and identical(cast_as_in(old, new), new):
        old = new  # also where neither is the wider: fp16 has more digits than bf16, but less range
    narrower = min(new.dtype, old.dtype, key=lambda dtype: (is_integer(dtype), precision(dtype)))
    old, new = (cast(each, narrower) if isinstance(each, LazyTensor) else each for each in (old, new))
    return old, new


def _measure(name: str, old: Entry, new: Entry) -> Movement:
    old, new = _in_narrower(old, new)
    if isinstance(old, LazyTensor) and isinstance(new, LazyTensor):
        return measure(old, new)
    if old.dtype != new.dtype:
        raise InputError(f"{name!r} went from {old.dtype} to {new.dtype}, and a digest cannot be cast")
    return measure_digests(digest(old), digest(new))


def _state_of(found: Movement, role: Role) -> tuple[TensorState, bool, str]:
    is_mask = role == "buffer" and not found.moved and not found.nans  # attention masks hold -inf
    if (found.nans or found.infinities) and not is_mask:
        return "non-finite", False, non_finite(found.nans, found.infinities)
    if found.had_nans or (found.had_infinities and role != "buffer"):  # a running minimum starts infinite
        return "non-finite", False, "NaN or infinite before, finite after"
    if not found.moved:
        how = "still all zero" if found.all_zero else "identical"
        return "unchanged", role != "trainable", f"{role}, {how}"
    if found.all_zero:
        return "all zero", role == "buffer", f"{role}, and was not zero before"
    extent = "blocks" if found.largest is None else f"elements, by up to {found.largest:.3g}"
    return "changed", role != "frozen", f"{role}, {found.moved:,} of {found.count:,} {extent}"


def _trainable(rows: list[Finding], state: TensorState) -> list[str]:
    return [
        row.tensor for row in rows if (row.group, row.state) == ("trainable", state) and row.share is not None
    ]


def _float_pairs(
    names: list[str], before: Entries, after: Entries
) -> Iterator[tuple[LazyTensor, LazyTensor]]:
    for name in names:
        old, new = _in_narrower(before[name], after[name])
        if isinstance(old, LazyTensor) and isinstance(new, LazyTensor) and not is_integer(new.dtype):
            yield old, new


def _unrecorded(row: Finding) -> Finding:
    return replace(
        row, state="no evidence", ok=True, message=NOT_RECORDED, share=None, largest=None, mean=None
    )


def _without_evidence(rows: list[Finding], reasons: dict[str, str]) -> list[Finding]:
    return [
        replace(row, state="no evidence", ok=True, message=reasons[row.tensor])
        if row.tensor in reasons
        else row
        for row in rows
    ]


def _diagnose(rows: list[Finding]) -> Iterator[str]:
    trainable = [row for row in rows if row.group == "trainable" and row.share is not None]
    if not trainable:
        if all(row.ok for row in rows if row.group == "trainable"):
            yield "nothing here should train: every tensor in common is frozen, a buffer or empty"
    elif all(row.state == "unchanged" for row in trainable):
        only_buffers = any(row.group == "buffer" and row.state == "changed" for row in rows)
        yield "no training: " + ("only buffers changed" if only_buffers else "no trainable tensor moved")
    elif still := [row.tensor for row in trainable if row.state == "unchanged"]:
        yield f"did not train: {some(still)}"
    if thawed := [row.tensor for row in rows if row.group == "frozen" and row.state == "changed"]:
        yield f"frozen, but moved: {some(thawed)}"
    for state in ("non-finite", "all zero", "missing", "new", "reshaped"):
        if names := [row.tensor for row in rows if row.state == state and not row.ok]:
            yield f"{state}: {some(names)}"
