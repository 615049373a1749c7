"""The average of the weights, from torch.optim.swa_utils."""

from dataclasses import replace

import torch
from torch.optim import swa_utils

from conformance.spec import Case, State, param_shapes

from .device import placed_like, to_arrays
from .execution import Strategy
from .model import Network


class Average:
    def __init__(self, network: Network, paths: dict[str, str], case: Case, strategy: Strategy) -> None:
        """Before the strategy has the network: FSDP refuses to be copied, so the copy is sharded alike."""
        assert case.ema
        blend = swa_utils.get_ema_multi_avg_fn(case.ema.decay)  # type: ignore[no-untyped-call]
        self.model = swa_utils.AveragedModel(network, multi_avg_fn=blend)
        assert isinstance(self.model.module, Network)
        strategy(self.model.module, case)
        tensors = self.model.module.state_dict(keep_vars=True)
        self.weights = {name: tensors[paths[name]] for name in param_shapes(case.model)}

    @torch.no_grad()
    def write(self, state: State) -> None:
        for name, tensor in self.weights.items():
            tensor.copy_(placed_like(tensor, state.averages[name]))
        self.model.n_averaged.fill_(state.counters["ema_updates"])

    def added_to(self, state: State) -> State:
        counters = state.counters | {"ema_updates": int(self.model.n_averaged)}
        return replace(state, counters=counters, averages=to_arrays(self.weights))
