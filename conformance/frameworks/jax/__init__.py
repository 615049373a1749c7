"""Reads, follows and replays a user's JAX code.

taping    runs a step once, and leaves its primitives as a graph    graph, marks, state
replay    computes the graph again: in float64, or with noise       operations, on_host, noise, kernels
formats   says which products are narrower than float32
taken     what the graph means: parameters, gradients and losses    gradients
runner    answers `verify_step`                                     tapes, slopes, survey, finite
          and shows it the real steps                               real_steps, updates, clips, carried
reruns    answers `run.float64`
"""

from typing import TYPE_CHECKING

from conformance.frameworks import on_demand

if TYPE_CHECKING:
    from conformance.frameworks.jax import arrays, reruns, runner, state

__all__ = ["arrays", "reruns", "runner", "state"]

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name
    __getattr__ = on_demand(__name__, __all__)
