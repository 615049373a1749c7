"""Compiles the model, or all that lies between the pooled rows and the loss, as one Inductor graph."""

import torch

from ..torch.evidence import Signs
from .model import Features, Recommender


def compile_model(model: Recommender, method: str) -> Signs:
    """`method` is forward, or score to leave the collections outside. Returns what a step has to show."""
    torch.compiler.reset()  # or earlier cases use up the limit on recompiling
    setattr(model, method, torch.compile(getattr(model, method), fullgraph=True))
    if method == "forward":
        model.register_forward_pre_hook(_warm_up)
    graph = "## Call CompiledFxGraph *"
    return {"forward": (graph,), "backward": (graph,)}


def _warm_up(model: Recommender, arguments: tuple[object, Features]) -> None:
    """A collection sets itself up in its first call, which cannot be traced."""
    with torch.no_grad():
        for kind, collection in model.sparse.items():
            collection(arguments[1][kind]).wait()
