"""torch.optim.LBFGS, whose state is flat vectors over all parameters, filed under the first of them."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from conformance import spec
from conformance.adapter import Unsupported
from conformance.spec import Arrays

from .device import to_numpy, to_torch
from .execution import Execution


def build(case: spec.Case, params: list[nn.Parameter], execution: Execution) -> torch.optim.Optimizer:
    o = case.optimizer
    assert isinstance(o, spec.LBFGS)
    if o.maximize:
        raise Unsupported("torch.optim.LBFGS has no maximize")
    if case.scaler:
        raise Unsupported("torch.optim.LBFGS needs a closure, and GradScaler takes none")
    if execution.wrap_optimizer(torch.optim.LBFGS) is not torch.optim.LBFGS:
        raise Unsupported(
            "ZeRO gives each rank an optimizer of its own, and L-BFGS needs all parameters in one"
        )
    return torch.optim.LBFGS(params, o.lr, max_iter=1, history_size=o.history_size)


def load_history(
    optimizer: torch.optim.Optimizer, params: dict[str, nn.Parameter], slots: dict[str, Arrays]
) -> None:
    first, like = next(iter(params.items()))

    def flat(slot: str) -> Tensor:
        rows = [slots[name][slot].reshape(-1, param.numel()) for name, param in params.items()]
        whole = to_torch(np.concatenate(rows, axis=1), like.device)
        return DTensor.from_local(whole, like.device_mesh) if isinstance(like, DTensor) else whole

    pairs = [(s, y) for s, y in zip(flat("moves"), flat("grad_changes"), strict=True) if s.any()]
    state = {
        "n_iter": int(slots[first]["step"]),
        "prev_flat_grad": flat("prev_grad")[0],
        "d": flat("prev_move")[0],
        "t": 1.0,
        "old_stps": [s for s, _ in pairs],
        "old_dirs": [y for _, y in pairs],
        # torch keeps these products of the pairs beside them. They are judged by their effect on the step.
        "ro": [1 / y.dot(s) for s, y in pairs],
        "H_diag": next((y.dot(s) / y.dot(y) for s, y in reversed(pairs)), 1),
    }
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: state}})


def read_history(optimizer: torch.optim.Optimizer, params: dict[str, nn.Parameter]) -> dict[str, Arrays]:
    saved = optimizer.state_dict()
    state, (group,) = saved["state"].get(0, {}), saved["param_groups"]
    if not state.get("n_iter"):
        return {}
    empty = [torch.zeros_like(state["d"])] * (group["history_size"] - len(state["old_stps"]))
    flat = {
        "prev_grad": state["prev_flat_grad"],
        "prev_move": state["d"] * state["t"],
        "moves": torch.stack(empty + state["old_stps"]),
        "grad_changes": torch.stack(empty + state["old_dirs"]),
    }
    slots = {name: {"step": np.asarray(state["n_iter"])} for name in params}
    ends = np.cumsum([param.numel() for param in params.values()])
    for slot, whole in flat.items():
        for (name, param), x in zip(params.items(), np.split(to_numpy(whole), ends[:-1], -1), strict=True):
            slots[name][slot] = x.reshape(*x.shape[:-1], *param.shape)
    return slots
