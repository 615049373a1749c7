"""The emulations of `gpu_arithmetic` as single kernels, which lie below the modes that watch a step."""

from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from unittest.mock import patch

import pytest

torch = pytest.importorskip("torch")

import gpu_arithmetic  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

aten, nn = torch.ops.aten, torch.nn
_ARRIVALS = torch.Generator().manual_seed(0)


class Kernels(TorchDispatchMode):
    """Inside, each function takes the place of the operation of its name, and is given that first."""

    def __init__(self, **functions):
        super().__init__()
        self.functions, self.calls = functions, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        function = self.functions.get(op.overloadpacket.__name__)
        self.calls += bool(function)
        return function(op, *args, **kwargs or {}) if function else op(*args, **kwargs or {})


@contextmanager
def _as_outside():
    """Inside a kernel, autograd and lazy conjugates are off."""
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with exclude(keys.AutogradFunctionality, False), exclude(keys.Conjugate, False), torch.enable_grad():
        yield


def convolving(convolve):
    """By this algorithm, forward and backward, where a convolution of float32 images has no stride."""

    def forward(op, x, weight, bias, stride, padding, *rest):
        if x.dtype != torch.float32 or set(stride) != {1}:
            return op(x, weight, bias, stride, padding, *rest)
        with _as_outside():
            result = convolve(x.detach(), weight.detach(), padding).contiguous()
        return result if bias is None else result + bias[:, None, None]

    def backward(op, grad, x, weight, bias_sizes, stride, padding, *rest):
        plain = op(grad, x, weight, bias_sizes, stride, padding, *rest)
        if x.dtype != torch.float32 or set(stride) != {1}:
            return plain
        with _as_outside():
            leaves = [each.detach().requires_grad_() for each in (x, weight)]
            ours = torch.autograd.grad(convolve(*leaves, padding), leaves, grad)
        return *(x if x is None else y.contiguous() for x, y in zip(plain, ours, strict=False)), plain[2]

    return Kernels(convolution=forward, convolution_backward=backward)


def atomic():
    """Sums by index take their terms in another order on each call, and in the dtype of the result."""

    def arriving(index):
        return torch.randperm(index.numel(), generator=_ARRIVALS)

    def index_add(op, total, axis, index, terms, **options):
        order = arriving(index)
        return op(total, axis, index[order], terms.index_select(axis, order), **options)

    def embedding_backward(op, grad, ids, *rest):
        order = arriving(ids)
        return op(grad.reshape(ids.numel(), -1)[order], ids.flatten()[order], *rest)

    return Kernels(index_add=index_add, index_add_=index_add, embedding_dense_backward=embedding_backward)


@contextmanager
def allowing(name, *kinds, has_hardware=True):
    """Sets oneDNN's real flags, on a CPU that claims the instructions. No kernel changes by that."""
    flags = [getattr(torch.backends.mkldnn, kind, None) for kind in kinds]
    if None in flags:
        pytest.skip("PyTorch has these flags from 2.9 on")
    olds = [each.fp32_precision for each in flags]
    with patch("conformance.frameworks.torch.formats.has_hardware", return_value=has_hardware):
        try:
            for each in flags:
                each.fp32_precision = name
            yield
        finally:
            for each, old in zip(flags, olds, strict=True):
                each.fp32_precision = old


@contextmanager
def in_tf32(*, truncate=False):
    product = partial(gpu_arithmetic.tf32_product, truncate=truncate)
    with gpu_arithmetic.Products(product), gpu_arithmetic.TF32Convolutions(truncate):
        yield


def convnet(channels=4, kernel=3, depth=2, between=nn.Tanh):
    sizes = [3] + [channels] * depth
    layers = [
        each
        for pair in pairwise(sizes)
        for each in (nn.Conv2d(*pair, kernel, padding=kernel // 2), between())
    ]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * channels, 4))


def images(size=8, count=4, mean=0.0):
    return torch.randn(count, 3, size, size) + mean, torch.randint(4, (count,))


class Graph(nn.Module):
    """Tokens that pass messages. Its forward and its backward both add by index."""

    def __init__(self, after=torch.tanh):
        super().__init__()
        self.table, self.mix, self.head = nn.Embedding(5, 8), nn.Linear(8, 8), nn.Linear(8, 4)
        self.after = after

    def forward(self, ids):
        messages = self.mix(self.table(ids))
        nodes = messages.new_zeros(len(ids), 2, 8).index_add(1, torch.arange(ids.shape[1]) % 2, messages)
        return self.head(self.after(nodes / 8).mean(1))


def tokens(count=8, length=24):
    return torch.randint(5, (count, length)), torch.randint(4, (count,))
