"""MegEngine, on its modules, GradManager and optimizers. The framework loads only in the worker."""

from pathlib import Path

from conformance.adapter import CHAINS, Adapter, Mode, Trainer
from conformance.spec import Case

from ..graphs import GRAPHS
from ..mode_samples import REPRESENTATIVE

# The last two stand in for representatives whose schedules MegEngine lacks.
_SAMPLE = (*REPRESENTATIVE, "model/mnistnet", "model/gpt", "schedule/step-adamw")
# Without it a graph's tensors have no known size, and the memory planners silently do nothing.
_STATIC_SHAPES = {"MEGENGINE_INPUT_NODE_USE_STATIC_SHAPE": "1"}


def _build(case: Case, mode: str, device: str) -> Trainer:
    from . import graphs, launcher, pipes, remedies, remote, trainer

    match mode:
        case "eager":
            return trainer.MegEngineTrainer(case)
        case "remedied":
            return remedies.RemediedTrainer(case)
        case "data":
            return trainer.MegEngineTrainer(case, pipes.Piped(pipes.pipes_of_this_rank()))
        case "launcher":
            return remote.RemoteTrainer(case, launcher.launched_ranks(device))
    return trainer.MegEngineTrainer(case, graphs.Traced(case, mode))


def _open_device(device: str) -> str:
    from .device import open_device

    return open_device(device)


ADAPTER = Adapter(
    name="megengine",
    build=_build,
    supports=(*CHAINS, *GRAPHS),
    open_device=_open_device,
    packages=("megengine>=1.13",),
    modes=(
        Mode("eager"),
        Mode("remedied", sample=("*channels-last*", "batchnorm/frozen", "residual/projected")),
        Mode("trace", sample=_SAMPLE),
        Mode("trace_symbolic", sample=_SAMPLE),
        Mode("sublinear", _STATIC_SHAPES, sample=_SAMPLE),
        Mode("dtr", _STATIC_SHAPES, sample=_SAMPLE),
        Mode("data", processes=2, sample=_SAMPLE),
        # Opt-in, since MegEngine's rendezvous server listens on every interface.
        Mode("launcher", devices=("cuda",), sample=()),
    ),
    declarations=Path(__file__).with_name("declarations.toml"),
)
