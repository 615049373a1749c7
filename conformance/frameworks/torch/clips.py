"""Hears every call of PyTorch's clips, under whichever name a program has imported them."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from conformance.spec import ClipNorm, ClipValue

_ONLY_MEASURES = 1e6  # a clip with such a limit is called for the norm that it returns
_KINDS = {"clip_grad_norm_": ClipNorm, "clip_grad_value_": ClipValue, "clip_grads_with_norm_": None}


@contextmanager
def hearing(note: Callable[[list[torch.Tensor], ClipNorm | ClipValue | None], None]) -> Iterator[None]:
    """`note` gets the parameters that have a gradient, and the clip, unless it is by a norm of the user's."""
    running: list[object] = []

    def noting(clip: Callable[..., Any], kind: Any) -> Any:
        def noted(*args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(clip).bind(*args, **kwargs).arguments
            params = given["parameters"]
            params = given["parameters"] = [params] if torch.is_tensor(params) else list(params)
            limit = float(given.get("max_norm", given.get("clip_value", 0)))
            if 0 < limit < _ONLY_MEASURES and not running:
                is_known = kind and float(given.get("norm_type", 2)) == 2
                note([each for each in params if each.grad is not None], kind(limit) if is_known else None)
            running.append(clip)
            try:
                return clip(**given)
            finally:
                running.pop()

        return torch.compiler.disable(noted)

    with ExitStack() as stack:
        for name in filter(vars(nn.utils).__contains__, _KINDS):
            (cell,) = getattr(nn.utils, name).__closure__  # the function inside its no-grad wrapper
            stack.callback(setattr, cell, "cell_contents", cell.cell_contents)
            cell.cell_contents = noting(cell.cell_contents, _KINDS[name])
        yield
