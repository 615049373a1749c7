"""The strategy behind each mode. Those for one process are here."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.profiler import record_function
from torch.utils.checkpoint import checkpoint

from conformance.adapter import Unsupported
from conformance.spec import LBFGS, Adafactor, Case

from ..mode_samples import STRATEGIES
from ..products import require_float32_products
from .arithmetic import require_tf32
from .chunked_loss import chunked_loss
from .data_parallel import ddp, ddp_own_buffers, ddp_sync_bn, fsdp, zero
from .evidence import Evidence
from .execution import Execution, Strategy
from .expert_parallel import expert
from .model import Network
from .no_work import falls_back_to_loop, require_gradients, require_update, updates, with_sparse_gradients
from .operators import shard_operators
from .optimizers import has_switch
from .tensor_parallel import data_tensor, tensor


def remedied(network: Network, case: Case) -> Execution:
    """With what declarations.toml names as remedies."""
    if case.precision == "float64":
        torch.set_default_dtype(torch.float64)
    return Execution(network, switches={"foreach": False} if has_switch(case, "foreach") else {})


def with_tf32(allowed: bool, network: Network, case: Case) -> Execution:
    require_tf32(network.device)
    require_float32_products(case)
    return Execution(network, tf32=allowed)


def deterministic(network: Network, case: Case) -> Execution:
    def is_on(_: object) -> Evidence:
        on = torch.are_deterministic_algorithms_enabled()
        return Evidence(on, f"deterministic algorithms were {'enforced' if on else 'turned off'}")

    return Execution(network, deterministic=True, inspect=is_on)


def for_loop(network: Network, case: Case) -> Execution:
    if not has_switch(case, "foreach"):
        raise Unsupported(f"torch.optim.{type(case.optimizer).__name__} has one implementation only")
    require_update(case)
    return Execution(network, switches={"foreach": False}, signs={"update": ("!aten::_foreach_*",)})


def multi_tensor(kind: str, network: Network, case: Case) -> Execution:
    if not has_switch(case, kind):
        raise Unsupported(f"torch.optim.{type(case.optimizer).__name__} has no {kind} implementation")
    if kind == "fused" and with_sparse_gradients(case):
        raise Unsupported("torch's fused optimizers refuse sparse gradients")
    # A fused kernel is run even on a step that the scaler skips, and has to do the skipping.
    (require_gradients if kind == "fused" and case.scaler else require_update)(case)
    if falls_back_to_loop(case, has_slots=bool(case.start.steps_done) or updates(case) > 1):
        raise Unsupported("torch's foreach optimizers leave sparse gradients to the for-loop")
    return Execution(
        network,
        switches={kind: True},
        signs={"update": (f"aten::_{kind}_*",)},
        shows_no_sign=lambda optimizer: falls_back_to_loop(case, has_slots=bool(optimizer.state)),
    )


def checkpointed(network: Network, case: Case) -> Execution:
    def as_segment(forward: Callable[..., Any]) -> Callable[..., Any]:
        labelled = record_function("checkpointed segment")(forward)
        return partial(checkpoint, labelled, use_reentrant=False)

    return Execution(network, wrap_forward=as_segment, signs={"backward": ("checkpointed segment",)})


def compiled(backend: str | Callable[..., Any], network: Network, case: Case) -> Execution:
    torch.compiler.reset()  # or earlier cases use up the limit on recompiling, and this one runs eagerly
    torch._dynamo.config.allow_rnn = True  # or Dynamo leaves LSTM and GRU to eager
    graph = ("## Call CompiledFxGraph *",) if backend == "inductor" else ("Torch-Compiled Region*",)
    # These branch on their tensors' values, so Dynamo leaves their arithmetic to eager.
    is_traced = not isinstance(case.optimizer, Adafactor | LBFGS)
    return Execution(
        network,
        wrap_forward=partial(torch.compile, backend=backend, fullgraph=True),  # no layer may fall back
        wrap_update=partial(torch.compile, backend=backend),  # torch.optim breaks its own graph
        signs={"forward": graph, "backward": ("CompiledFunctionBackward",), "update": graph * is_traced},
    )


MODES: dict[str, Strategy] = {
    "eager": lambda network, _: Execution(network, owes_kernel=True),
    "tf32": partial(with_tf32, True),
    "ieee": partial(with_tf32, False),
    "deterministic": deterministic,
    "remedied": remedied,
    "for_loop": for_loop,
    "foreach": partial(multi_tensor, "foreach"),
    "fused": partial(multi_tensor, "fused"),
    "checkpointed": checkpointed,
    "chunked_loss": chunked_loss,
    "aot_eager": partial(compiled, "aot_eager"),
    "compiled": partial(compiled, "inductor"),
    "ddp": ddp,
    "ddp_own_buffers": ddp_own_buffers,
    "ddp_sync_bn": ddp_sync_bn,
    "zero": zero,
    "fsdp": fsdp,
    "tensor": tensor,
    "expert": expert,
    "data_tensor": data_tensor,
    **{name: partial(shard_operators, roles) for name, roles in STRATEGIES.items()},
}
