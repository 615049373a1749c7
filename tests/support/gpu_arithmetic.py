"""Correct arithmetic as GPUs do it, emulated on the CPU. Nothing here knows of the package under test."""

import math

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


def tf32(x, truncate=False):
    """Ten bits of mantissa. Libraries round to them; a tensor core that is given more cuts them off."""
    if x.dtype != torch.float32:
        return x
    bits = x.contiguous().view(torch.int32) + (0 if truncate else 1 << 12)
    return (bits & -(1 << 13)).view(torch.float32)


def tf32_product(a, b, truncate=False):
    return tf32(a, truncate) @ tf32(b, truncate)


def three_tf32(a, b):
    """A float32 product from three in TF32, as in memory-efficient attention."""
    big_a, big_b = tf32(a, truncate=True), tf32(b, truncate=True)
    return tf32(a - big_a) @ big_b + big_a @ tf32(b - big_b) + big_a @ big_b


def split_k(a, b, length=64, most=32):
    """Each part of the sum is rounded to the inputs' dtype, and added to the others in it, one by one."""
    parts = max(min(a.shape[-1] // length, most), 1)
    pairs = zip(a.tensor_split(parts, -1), b.tensor_split(parts, -2), strict=True)
    return sum((x.float() @ y.float()).to(a.dtype) for x, y in pairs)


def tensor_cores(a, b):
    """Sixteen exact products at a time go into a float32 accumulator that rounds towards zero."""
    total = 0
    for x, y in zip(a.double().split(16, -1), b.double().split(16, -2), strict=True):
        total = ((total + x @ y).view(torch.int64) & -(1 << 29)).view(torch.float64)
    return total.to(a.dtype)


def shuffled(a, b):
    """Atomic additions: the terms arrive in another order each time."""
    order = torch.randperm(a.shape[-1], generator=_ARRIVALS)
    return sum(a[..., part] @ b[..., part, :] for part in order.tensor_split(min(len(order), 64)))


_ARRIVALS = torch.Generator().manual_seed(0)


def winograd(x, weight, padding, tile=4):
    """F(tile × tile, r × r) on the points 0, ±1, ±2, ±1/2 and infinity. Autograd transposes it."""
    (rows, columns), width = weight.shape[2:], weight.shape[-1]
    assert rows == columns
    span = tile + width - 1
    outputs, filters, inputs = (m.to(x.dtype) for m in _transforms(tile, width))
    size = [n + 2 * pad - width + 1 for n, pad in zip(x.shape[2:], padding, strict=True)]
    x = functional.pad(x, [cells for i in (1, 0) for cells in (padding[i], padding[i] + -size[i] % tile)])
    patches = inputs @ x.unfold(2, span, tile).unfold(3, span, tile) @ inputs.T
    products = torch.einsum("nchwij,kcij->nkhwij", patches, filters @ weight @ filters.T)
    tiles = (outputs @ products @ outputs.T).transpose(3, 4)
    return tiles.flatten(4).flatten(2, 3)[..., : size[0], : size[1]]


def _transforms(tile, width):
    """Toom-Cook: evaluate at the points, multiply, interpolate. The fractions go to the filter's side."""
    span = tile + width - 1
    points = torch.tensor([0, 1, -1, 2, -2, 0.5, -0.5][: span - 1], dtype=torch.float64)

    def evaluation(count):
        return torch.cat([points[:, None] ** torch.arange(count), torch.eye(count)[-1:]])

    gaps = (points[:, None] - points + torch.eye(span - 1)).prod(1)
    scale = torch.cat([gaps, torch.ones(1)])[:, None]
    interpolation = (evaluation(span).inverse().T * scale * 64).round() / 64
    return evaluation(tile).T, evaluation(width) / scale, interpolation


def fft_conv(x, weight, padding):
    x = functional.pad(x, [padding[1], padding[1], padding[0], padding[0]])
    size = [2 ** math.ceil(math.log2(n)) for n in x.shape[2:]]
    spectra = torch.einsum("nchw,kchw->nkhw", torch.fft.rfft2(x, size), torch.fft.rfft2(weight, size).conj())
    rows, columns = (n - k + 1 for n, k in zip(x.shape[2:], weight.shape[2:], strict=True))
    return torch.fft.irfft2(spectra, size)[..., :rows, :columns]


class FlashAttention(torch.autograd.Function):
    """Softmax a tile at a time, in base 2. The backward pass works from the rounded output."""

    @staticmethod
    def forward(ctx, q, k, v, visible, product):
        scale, dtype = q.shape[-1] ** -0.5, q.dtype
        peak, total, output = torch.full((*q.shape[:-1], 1), -1e30), 0, 0
        for tile in torch.arange(k.shape[-2]).split(64):
            scores = product(q, k[..., tile, :].mT).where(visible[..., tile], -math.inf) * (
                scale / math.log(2)
            )
            peak, before = torch.maximum(peak, scores.amax(-1, keepdim=True)), peak
            weights, shrink = torch.exp2(scores - peak), torch.exp2(before - peak)
            total = total * shrink + weights.sum(-1, keepdim=True)
            output = output * shrink + product(weights.to(dtype), v[..., tile, :])
        output = (output / total).to(dtype)
        ctx.save_for_backward(q, k, v, visible, output, peak * math.log(2) + total.log())
        ctx.product = product
        return output

    @staticmethod
    def backward(ctx, grad):
        q, k, v, visible, output, log_total = ctx.saved_tensors
        scale, dtype, product = q.shape[-1] ** -0.5, q.dtype, ctx.product
        weights = torch.exp(product(q, k.mT).where(visible, -math.inf) * scale - log_total)
        centre = (grad.float() * output.float()).sum(-1, keepdim=True)
        of_scores = (weights * (product(grad, v.mT) - centre)).to(dtype)
        grads = (
            product(of_scores, k) * scale,
            product(of_scores.mT, q) * scale,
            product(weights.to(dtype).mT, grad),
        )
        return *(each.to(dtype) for each in grads), None, None


def flash_attention(q, k, v, attn_mask=None, is_causal=False):
    visible = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool) if attn_mask is None else attn_mask
    product = three_tf32 if q.dtype == torch.float32 else lambda a, b: a.float() @ b.float()
    with torch.autocast("cpu", enabled=False):
        return FlashAttention.apply(q, k, v, visible.tril() if is_causal else visible, product)


class Products(TorchDispatchMode):
    """Inside, `product` multiplies all matrices of these dtypes, forward and backward."""

    def __init__(self, product, dtypes=(torch.float32,)):
        super().__init__()
        self.product, self.dtypes, self.calls = product, dtypes, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if (
            op not in (aten.mm.default, aten.bmm.default, aten.addmm.default)
            or args[0].dtype not in self.dtypes
        ):
            return op(*args, **kwargs or {})
        self.calls += 1
        return self.product(*args[-2:]) + (args[0] if len(args) == 3 else 0)


class TF32Convolutions(TorchDispatchMode):
    def __init__(self, truncate=False):
        super().__init__()
        self.truncate, self.calls = truncate, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        count = {aten.convolution.default: 2, aten.convolution_backward.default: 3}.get(op, 0)
        self.calls += bool(count)
        return op(*(tf32(x, self.truncate) for x in args[:count]), *args[count:], **kwargs or {})


class Convolutions(TorchFunctionMode):
    """Inside, `convolve` takes the float32 convolutions of images that have these kernels and no stride."""

    def __init__(self, convolve, kernels=None):
        super().__init__()
        self.convolve, self.kernels, self.calls = convolve, kernels, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if (
            function is torch.conv2d
            and args[0].dtype == torch.float32
            and not torch.is_autocast_enabled("cpu")
        ):
            x, weight, bias, stride, padding, dilation, groups = args
            plain = {*stride, *dilation, groups} == {1} and not isinstance(padding, str)
            if plain and (self.kernels is None or weight.shape[2:] in self.kernels):
                self.calls += 1
                return self.convolve(x, weight, padding) + (0 if bias is None else bias[:, None, None])
        return function(*args, **kwargs or {})


class Attention(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not functional.scaled_dot_product_attention or args[0].dtype == torch.float64:
            return function(*args, **kwargs or {})
        self.calls += 1
        return flash_attention(*args, **kwargs or {})
