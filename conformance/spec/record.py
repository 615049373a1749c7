"""What some steps did: the state before them, and per step its result and the state after it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from numpy.typing import NDArray

from conformance.spec.storage import Storage

Array = NDArray[Any]
"""A NumPy array of any dtype, bfloat16 included."""
Arrays = dict[str, Array]
"""Arrays by name."""


@dataclass(frozen=True)
class State:
    """Copies, under the canonical names and layouts.

    Slots go by parameter and then by name, and one that is absent has its fresh value. The counters are
    `schedule_step` where the case has a schedule, and `loss_scale` and `growth_tracker` with a scaler.
    `storage` names, in the same way, the slots that lose something when they are stored.
    With an `EMA`, `averages` has that of each parameter, and the counter `ema_updates` counts its updates.
    """

    params: Arrays
    buffers: Arrays = field(default_factory=dict)
    slots: dict[str, Arrays] = field(default_factory=dict)
    counters: dict[str, float] = field(default_factory=dict)
    storage: dict[str, dict[str, Storage]] = field(default_factory=dict)
    averages: Arrays = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class StepResult:
    """What `train_step` saw. A parameter that got no gradient is left out, or given zeros.

    Attributes:
        output: That of all micro-batches, joined along the first axis, as are `input_grads`.
        grads: After backward: unscaled, and not yet clipped.
        handed_grads: As the optimizer got them.
        left_grads: As the optimizer left them.
        masks: For each `Dropout`, by its name: true where it kept an element. Joined as `output` is.
        hidden_grads: The parameters whose update is fused into backward.
        device: Where the tensors really were: "cpu", "cuda:0".
        products: The format that the device's settings let float32 products use, if that is a narrower one.
        engaged: Whether the mode really was in effect. `evidence` says how the adapter knows, or why not.
        shard: The loss, output and input gradients are those of `batch.shard(loss, *shard)`.
    """

    loss: float
    output: Array
    input_grads: Arrays
    grads: Arrays
    handed_grads: Arrays | None = None
    left_grads: Arrays | None = None
    masks: Arrays = field(default_factory=dict)
    hidden_grads: tuple[str, ...] = ()
    device: str
    products: Literal["tf32", "bfloat16"] | None = None
    engaged: bool = True
    evidence: str = ""
    shard: tuple[int, int] = (0, 1)


@dataclass(frozen=True)
class Step:
    result: StepResult
    state: State
    resumed: State | None = None  # what a new trainer held after loading a checkpoint of `state`


@dataclass(frozen=True)
class Trace:
    """One rank's part of a record."""

    initial: State
    steps: tuple[Step, ...]


Record = tuple[Trace, ...]


def in_sequence(records: Sequence[Record]) -> Record:
    """One record from those of consecutive steps."""
    return tuple(
        Trace(traces[0].initial, tuple(step for trace in traces for step in trace.steps))
        for traces in zip(*records, strict=True)
    )


def prefixed(prefix: str, arrays: dict[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{name}": value for name, value in arrays.items()}


def flatten_slots(slots: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return {f"slot/{param}/{name}": value for param, held in slots.items() for name, value in held.items()}


def owner_of(tensor: str) -> str:
    """The parameter in a name such as `grad/NAME` or `slot/NAME/SLOT`."""
    kind, _, rest = tensor.partition("/")
    return rest.rpartition("/")[0] if kind == "slot" else rest
