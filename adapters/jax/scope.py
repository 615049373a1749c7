"""What a layer can see besides its input, and what it leaves besides its output."""

from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from conformance import spec

from ..components import Component

Tensors = dict[str, Array]

MARK = "swapped_in"  # the scope of a component's operations in a program


@dataclass(frozen=True)
class Scope:
    model: spec.Model
    dtype: str  # what layers compute in
    params: Tensors
    buffers: Tensors  # BatchNorm writes to it
    batch: Tensors
    remedied: bool
    on_cudnn: bool = False  # the attention
    component: Component | None = None
    key: Array | None = None  # of this pass, for dropout
    masks: Tensors = field(default_factory=dict)  # Dropout writes to it
    penalties: Tensors = field(default_factory=dict)  # as does a layer that adds to the loss

    def own(self, part: object) -> Component | None:
        """The component, if it is for this layer or loss."""
        return self.component if self.component and self.component.kind is type(part) else None

    @property
    def norm_options(self) -> dict[str, Any]:
        return {"use_fast_variance": False} if self.remedied else {}

    def variables(self, layer: str, weight_name: str) -> dict[str, Any]:
        names = {weight_name: f"{layer}.weight", "bias": f"{layer}.bias"}
        return {"params": {role: self.params[name] for role, name in names.items() if name in self.params}}

    def apply(self, module: nn.Module, variables: dict[str, Any], *args: Any, **options: Any) -> Array:
        output: Any = module.clone(dtype=self.dtype).apply(variables, *args, **options)
        return jnp.asarray(output)
