"""The strategy behind each mode. Those for one process are here."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.profiler import record_function
from torch.utils.checkpoint import checkpoint

from conformance.spec import Case

from ..samples import STRATEGIES
from .data_parallel import ddp, ddp_sync_bn, fsdp, zero
from .execution import Execution, Strategy
from .inductor_cache import repair_cache
from .model import Network
from .operators import shard_operators
from .tensor_parallel import data_tensor, tensor


def eager(network: Network, case: Case) -> Execution:
    return Execution(network)


def multi_tensor(kind: str, network: Network, case: Case) -> Execution:
    return Execution(network, implementation=kind, signs={"update": (f"aten::_{kind}_*",)})


def checkpointed(network: Network, case: Case) -> Execution:
    def as_segment(forward: Callable[..., Any]) -> Callable[..., Any]:
        labelled = record_function("checkpointed segment")(forward)
        return partial(checkpoint, labelled, use_reentrant=False)

    return Execution(network, wrap_forward=as_segment, signs={"backward": ("checkpointed segment",)})


def compiled(backend: str, network: Network, case: Case) -> Execution:
    repair_cache()
    torch.compiler.reset()  # or earlier cases use up the limit on recompiling, and this one runs eagerly
    torch._dynamo.config.allow_rnn = True
    graph = ("## Call CompiledFxGraph *",) if backend == "inductor" else ("Torch-Compiled Region*",)
    return Execution(
        network,
        wrap_forward=partial(torch.compile, backend=backend, fullgraph=True),  # no layer may fall back
        wrap_update=partial(torch.compile, backend=backend),  # torch.optim breaks its own graph
        signs={"forward": graph, "backward": ("CompiledFunctionBackward",), "update": graph},
    )


MODES: dict[str, Strategy] = {
    "eager": eager,
    "foreach": partial(multi_tensor, "foreach"),
    "fused": partial(multi_tensor, "fused"),
    "checkpointed": checkpointed,
    "aot_eager": partial(compiled, "aot_eager"),
    "compiled": partial(compiled, "inductor"),
    "ddp": ddp,
    "ddp_sync_bn": ddp_sync_bn,
    "zero": zero,
    "fsdp": fsdp,
    "tensor": tensor,
    "data_tensor": data_tensor,
    **{name: partial(shard_operators, roles) for name, roles in STRATEGIES.items()},
}
