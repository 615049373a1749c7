"""Shows that a mode was in effect, from the program that ran and the arrays that it was given."""

import re
from collections.abc import Callable
from typing import NamedTuple

from jax.stages import Lowered

from conformance import spec

from ..chunks import chunk_size
from .scope import Tensors
from .sharding import Plan, Split, shard_shape

_COLLECTIVE = re.compile(r" (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)[-a-z]*\(")
_LIBRARY_CALL = re.compile(r'(?:custom_call_target=|"kind":)"(__[^"]+)"')
_JITTED = ("jit", "remedied", "tf32", "ieee", "deterministic")


class Evidence(NamedTuple):
    engaged: bool
    text: str

    def __and__(self, other: "Evidence") -> "Evidence":
        """Where one of them does not hold, it alone speaks."""
        if self.engaged and other.engaged:
            return Evidence(True, f"{self.text}; {other.text}")
        return other if self.engaged else self


def examine(
    plan: Plan, traced: bool, lower: Callable[[], Lowered], params: Tensors, batch: Tensors
) -> Evidence:
    """`lower` gives the program of the backward pass that ran on these arrays."""
    if not traced:
        return Evidence(plan.mode == "eager", "the step ran op by op, with no tracing")
    if plan.roles:
        return _partitioning(plan, lower(), params, batch)
    if plan.mode == "remat":
        # Barriers are how jax.checkpoint keeps XLA from merging a recomputation with the forward pass.
        count = lower().as_text().count("optimization_barrier")
        return Evidence(count > 0, f"layers that the backward pass recomputes: {count}")
    if plan.mode == "chunked_loss":
        return _chunking(plan, lower().as_text(), batch)
    return Evidence(plan.mode in _JITTED, "the step was traced and compiled")


def kernels(program: Lowered, *, cudnn_attention: bool) -> Evidence:
    """XLA generates most kernels itself. Only cuDNN's attention is one that a user chooses."""
    calls = sorted(set(_LIBRARY_CALL.findall(program.compile().as_text() or "")))
    text = f"the compiled program calls {', '.join(calls) or 'no library by name'}"
    if cudnn_attention and not any("fmha" in name for name in calls):
        return Evidence(False, f"the case missed its kernel, cudnn-attention: {text}")
    return Evidence(True, text)


def _chunking(plan: Plan, program: str, batch: Tensors) -> Evidence:
    """Whether a barrier holds a chunk's features, and the program has logits of that many tokens."""
    tokens, head = batch["target"].size, plan.model[-1]
    assert isinstance(head, spec.Linear)
    size = chunk_size(tokens)
    is_recomputed = re.search(rf"optimization_barrier.*<{size}x{head.inputs}x", program)
    if not (is_recomputed and f"<{size}x{head.outputs}x" in program):
        return Evidence(False, f"the backward pass recomputes no logits in chunks of {size}")
    return Evidence(True, f"the backward pass recomputes the logits of {tokens} tokens in chunks of {size}")


def _partitioning(plan: Plan, program: Lowered, params: Tensors, batch: Tensors) -> Evidence:
    count = len(plan.devices)
    if any(len(x.devices()) < count for x in params.values()):
        return Evidence(False, f"the parameters are not on all {count} devices")
    if set(plan.roles.values()) == {"replicated"}:
        return Evidence(True, f"each of {count} devices holds every parameter")
    if plan.shards > 1 and "manual_computation" not in program.as_text():
        return Evidence(False, "the program has no per-device region")
    compiled = program.compile().as_text() or ""
    if not (collectives := sorted(set(_COLLECTIVE.findall(compiled)))):
        return Evidence(False, "the compiled program exchanges nothing between devices")
    facts = [f"{count} devices exchange by {', '.join(collectives)}"]
    for kind, arrays, split in (("inputs", batch, plan.batch_split), ("weights", params, plan.weight_split)):
        if found := _shards_found(compiled, arrays, split):
            if not any(found):
                return Evidence(False, f"the compiled program has no shard of the {kind}")
            stored = sum(not x.is_fully_replicated for x in arrays.values())
            facts.append(
                f"{sum(found)} of {len(arrays)} {kind} are split in the program, {stored} in storage"
            )
    return Evidence(True, "; ".join(facts))


def _shards_found(compiled: str, arrays: Tensors, split: Split) -> list[bool]:
    """For each array that should be split, whether one device's program has a value of its shard's shape."""
    shards = [(x.shape, shard_shape(split(name, x.shape), x.shape)) for name, x in arrays.items()]
    return [f"[{','.join(map(str, part))}]" in compiled for whole, part in shards if part != whole]
