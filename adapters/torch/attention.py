"""Attention, on `scaled_dot_product_attention`."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from conformance import spec

Tensors = dict[str, Tensor]


class Attend(nn.Module):
    def __init__(self, join: spec.Attend) -> None:
        super().__init__()
        self.spec = join
        self.kernel: Callable[..., Tensor] = functional.scaled_dot_product_attention

    def forward(self, parts: list[Tensor], batch: Tensors) -> Tensor:
        join, (q, k, v) = self.spec, (x.transpose(1, 2) for x in parts)
        if join.soft_cap:
            y = _capped(q, k, v, _visible(join, q, batch), join.soft_cap)
        else:  # the kernel takes a mask or the flag, not both
            mask = _visible(join, q, batch) if join.padded or join.packed or join.window else None
            grouped = {"enable_gqa": True} if k.shape[1] < q.shape[1] else {}
            y = self.kernel(q, k, v, attn_mask=mask, is_causal=join.causal and mask is None, **grouped)
        return y.transpose(1, 2).flatten(2)


def _visible(join: spec.Attend, q: Tensor, batch: Tensors) -> Tensor:
    length = q.shape[2]
    if join.padded and not join.causal:
        return batch["mask"][:, None, None, :]
    visible = torch.ones(length, length, dtype=torch.bool, device=q.device)
    if join.causal:
        visible = visible.tril()
    if join.window:
        visible = visible.tril(join.window - 1).triu(1 - join.window)
    if join.padded:
        visible = visible & batch["mask"][:, None, None, :]
    if join.packed:
        visible = visible & (batch["documents"][:, None, :, None] == batch["documents"][:, None, None, :])
    return visible


def _capped(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, cap: float) -> Tensor:
    """No kernel with a backward pass on every device takes a cap, so Gemma's users write this out."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = cap * torch.tanh(q @ k.mT * q.shape[-1] ** -0.5 / cap)
    return scores.masked_fill(~visible, -torch.inf).softmax(-1).to(v.dtype) @ v


class Attention(nn.Module):
    def __init__(self, layer: spec.Attention) -> None:
        super().__init__()
        self.spec = layer
        self.query, self.key, self.value, self.out = (nn.Linear(layer.width, layer.width) for _ in range(4))
        self.attend = Attend(spec.Attend(layer.causal, padded=layer.padded))

    @property
    def projections(self) -> tuple[nn.Linear, ...]:
        return self.query, self.key, self.value, self.out

    def forward(self, x: Tensor, batch: Tensors) -> Tensor:
        layer = self.spec
        heads = (-1, layer.width // layer.heads)
        q, k, v = (project(x).unflatten(-1, heads) for project in self.projections[:3])
        if layer.rotary_base:
            q, k = rotate(q, layer.rotary_base), rotate(k, layer.rotary_base)
        output: Tensor = self.out(self.attend([q, k, v], batch))
        return output


def rotate(x: Tensor, base: float) -> Tensor:
    """torch.nn has no rotary layer; its users multiply by complex numbers of length one."""
    length, half = x.shape[1], x.shape[-1] // 2
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    positions, pairs = (torch.arange(n, device=x.device, dtype=wide.dtype) for n in (length, half))
    angles = torch.outer(positions, base ** -(pairs / half))[:, None]
    turned = torch.complex(*wide.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1).to(x.dtype)
