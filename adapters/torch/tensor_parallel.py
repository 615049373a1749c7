"""Strategies that split layers over ranks, with torch's column and row styles."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)
from torch.func import functional_call

from conformance.adapter import Unsupported
from conformance.spec import Case

from .attention import Attention
from .data_parallel import fully_sharded
from .evidence import Signs, combined, sharded
from .execution import Execution
from .group import mesh
from .model import Network, Tensors, called_layers, tie_weights
from .no_work import require_gradients

_ELEMENTWISE = (nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid)


class OnMesh(nn.Module):
    """A network of which some layers are split. The others run on each rank's replica of their weights.

    Those become DTensors too, since clipping cannot mix DTensors with plain ones.
    """

    def __init__(self, network: Network, split: Collection[nn.Module], ranks: DeviceMesh) -> None:
        super().__init__()
        self.network = network
        self.replicated = []
        for path, module in network.named_modules():
            for name, param in list(module.named_parameters(recurse=False)):
                if module not in split:
                    replica = distribute_tensor(param.detach(), ranks, src_data_rank=None)
                    setattr(module, name, nn.Parameter(replica, param.requires_grad))
                    self.replicated.append(f"{path}.{name}")
        tie_weights(network)  # splitting gave each layer a weight of its own

    def forward(self, x: Tensor, batch: Tensors) -> Tensor:
        params = {path: self.network.get_parameter(path) for path in self.replicated}
        local = {path: param.to_local() for path, param in params.items() if isinstance(param, DTensor)}
        output: Tensor = functional_call(self.network, local, (x, batch), tie_weights=False)
        return output


def tensor(network: Network, case: Case) -> Execution:
    ranks = mesh(network.device.type, "tensor")
    model = _parallelized(network, ranks)
    signs: Signs = {"forward": ("_c10d_functional::all_*",)} if ranks.size() > 1 else {}  # or it skips them
    return Execution(model, signs=signs, inspect=lambda _: sharded(model, "tensor"))


def data_tensor(network: Network, case: Case) -> Execution:
    require_gradients(case)
    ranks = mesh(network.device.type, "data", "tensor")
    model = _parallelized(network, ranks["tensor"])
    return replace(
        fully_sharded(model, ranks["data"]),
        inspect=lambda _: combined(sharded(model, axis) for axis in ("data", "tensor")),
    )


def _parallelized(network: Network, ranks: DeviceMesh) -> OnMesh:
    chains = [module for module in network.modules() if isinstance(module, Network)]
    styles = {module: style for chain in chains for module, style in _styles(chain, ranks.size())}
    if not any(module in styles for layer in called_layers(network) for module in layer.modules()):
        raise Unsupported("torch's tensor-parallel styles split only Linear and Embedding layers")
    for module, style in styles.items():
        parallelize_module(module, ranks, style)
    return OnMesh(network, styles, ranks)


def _styles(chain: Network, ranks: int) -> Iterator[tuple[nn.Module, ParallelStyle]]:
    """Megatron's plan: a split by columns feeds a split by rows. A lone layer gathers its output."""
    layers = [layer for layer in chain.layers if not isinstance(layer, _ELEMENTWISE)]
    while layers:
        match layers.pop(0):
            case nn.Linear() as first if layers and isinstance(layers[0], nn.Linear):
                yield first, ColwiseParallel(use_local_output=False)  # a DTensor remembers uneven shards
                yield layers.pop(0), RowwiseParallel()
            case nn.Linear() as lone:
                yield lone, ColwiseParallel(output_layouts=Replicate())
            case Attention() as block if block.spec.heads % ranks == 0:
                yield from ((each, ColwiseParallel()) for each in (block.query, block.key, block.value))
                yield block.out, RowwiseParallel()
            case Attention() as block:
                yield from ((each, ColwiseParallel(output_layouts=Replicate())) for each in block.projections)
            case table if type(table) is nn.Embedding:
                yield table, RowwiseParallel(input_layouts=Replicate())
