"""Compiles all that lies between the pooled rows and the loss, as one Inductor graph.

The collections stay outside it: FBGEMM's CPU build has no fake kernels for its lookups, so no graph can
hold them. Their fused update then runs on gradients that come out of the compiled backward.
"""

import torch

from ..torch.evidence import Signs
from ..torch.inductor_cache import repair_cache
from .model import Recommender


def compile_model(model: Recommender) -> Signs:
    """Returns what a step has to show."""
    repair_cache()
    torch.compiler.reset()  # or earlier cases use up the limit on recompiling
    model.score = torch.compile(model.score, fullgraph=True)  # type: ignore[method-assign]
    graph = "## Call CompiledFxGraph *"
    return {"forward": (graph,), "backward": (graph,)}
