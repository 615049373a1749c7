"""Strategies that split layers over ranks, with torch's column and row styles."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.func import functional_call

from conformance import spec
from conformance.adapter import Unsupported
from conformance.spec import Case

from .attention import Attention
from .data_parallel import fully_sharded
from .evidence import Evidence, Signs, combined, sharded
from .execution import Execution
from .experts import Experts
from .group import mesh
from .model import Branches, Network, Tensors, called_layers, tie_weights
from .no_work import require_gradients

Layers = list[tuple[spec.Layer, nn.Module]]
Styles = dict[nn.Module, ParallelStyle]

_ELEMENTWISE = (spec.ReLU, spec.GELU, spec.SiLU, spec.Tanh, spec.Sigmoid, spec.Scale)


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
    evidence = combined([sharded(model, "tensor"), _by_rows(model)])
    return Execution(model, signs=signs, inspect=lambda _: evidence)


def data_tensor(network: Network, case: Case) -> Execution:
    require_gradients(case)
    ranks = mesh(network.device.type, "data", "tensor")
    model = _parallelized(network, ranks["tensor"])
    return replace(
        fully_sharded(model, ranks["data"]),
        inspect=lambda _: combined(sharded(model, axis) for axis in ("data", "tensor")),
    )


def _parallelized(network: Network, ranks: DeviceMesh) -> OnMesh:
    styles = _plan(network, ranks.size())
    if not any(module in styles for layer in called_layers(network) for module in layer.modules()):
        raise Unsupported("torch's tensor-parallel styles split only Linear and Embedding layers")
    for module, style in styles.items():
        parallelize_module(module, ranks, style)
    return OnMesh(network, styles, ranks)


def _by_rows(model: nn.Module) -> Evidence:
    """Each ends one of Megatron's pairs, and a model may have none."""
    weights = [module.weight for module in model.modules() if isinstance(module, nn.Linear)]
    count = sum(isinstance(x, DTensor) and x.placements[-1].is_shard(1) for x in weights)
    return Evidence(True, f"{count} of {len(weights)} linear layers are split by rows")


def _plan(network: Network, ranks: int) -> Styles:
    """Megatron's plan: a split by columns feeds a split by rows. A lone layer gathers its output."""
    chains = [_layers(module) for module in network.modules() if isinstance(module, Network)]
    uses = Counter(module for chain in chains for _, module in chain)
    styles: Styles = {}
    for chain in chains:
        for index, (_, module) in enumerate(chain):
            if isinstance(module, nn.Linear) and (feeding := _feeding(chain[:index], ranks)):
                pair = feeding | {module: RowwiseParallel()}
                # A shared layer has one style for all its uses, so it stays alone.
                if all(uses[each] == 1 and each not in styles for each in pair):
                    styles |= pair
    for module in uses:
        if module not in styles:
            styles |= _alone(module, ranks)
    return styles


def _feeding(layers: Layers, ranks: int) -> Styles:
    """The styles with which these layers leave each rank its own features, if there are any."""
    match layers:
        case [*_, (spec.Branches(join=spec.Attend()), Branches() as fork)]:
            return _of_all([_by_heads(_layers(branch), ranks) for branch in fork.branches])
    return _by_columns(layers, local=False)  # a DTensor remembers uneven shards


def _by_columns(layers: Layers, *, local: bool) -> Styles:
    match layers:
        case [*_, (_, nn.Linear() as linear)]:
            return {linear: ColwiseParallel(use_local_output=local)}
        case [*before, (layer, _)] if isinstance(layer, _ELEMENTWISE):
            return _by_columns(before, local=local)
        case [*_, (spec.Branches(join=spec.Add() | spec.Multiply()), Branches() as fork)]:
            styles = _of_all([_by_columns(_layers(branch), local=local) for branch in fork.branches])
            return styles if len(_widths(styles)) == 1 else {}
    return {}


def _by_heads(layers: Layers, ranks: int) -> Styles:
    match layers:
        case [*before, (spec.Reshape(shape=(-1, size), axis=2), _)]:
            styles = _by_columns(before, local=True)
            return {} if any(width % (size * ranks) for width in _widths(styles)) else styles
        case [*before, (spec.Rotary(), _)]:
            return _by_heads(before, ranks)
        case [*before, (spec.RMSNorm(), norm)]:  # each rank has a part of its gradient, from its own heads
            style = SequenceParallel(sequence_dim=2, use_local_output=True)
            return _of_all([_by_heads(before, ranks), {norm: style}])
    return {}


def _alone(module: nn.Module, ranks: int) -> Styles:
    match module:
        case nn.Linear() if module.out_features < ranks:  # such as a gate, which has one
            return {module: RowwiseParallel(input_layouts=Replicate())}
        case nn.Linear():
            return {module: ColwiseParallel(output_layouts=Replicate())}
        case Experts():
            return _alone(module.router, ranks)
        case Attention() if module.spec.heads % ranks == 0:
            columns: Styles = {each: ColwiseParallel() for each in (module.query, module.key, module.value)}
            return columns | {module.out: RowwiseParallel()}
        case Attention():
            return _of_all([_alone(each, ranks) for each in module.projections])
    return {module: RowwiseParallel(input_layouts=Replicate())} if type(module) is nn.Embedding else {}


def _layers(chain: nn.Module) -> Layers:
    assert isinstance(chain, Network)
    return list(zip(chain.specs, chain.layers, strict=True))


def _of_all(parts: list[Styles]) -> Styles:
    """Nothing, unless every part can be split."""
    return {module: style for part in parts for module, style in part.items()} if all(parts) else {}


def _widths(styles: Styles) -> set[int]:
    return {module.out_features for module in styles if isinstance(module, nn.Linear)}
