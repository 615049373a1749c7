"""PyTorch's source for each layer, join and loss."""

from typing import Any

from conformance import spec
from conformance.curation.fuzz.scripts.outline import Templates
from conformance.curation.fuzz.scripts.request import NoScript
from conformance.curation.fuzz.scripts.text import call, identifier, quoted, unless
from conformance.spec import Shape

HELPERS = {
    "rotate": """
def rotate(x, base):
    length, half = x.shape[1], x.shape[-1] // 2
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    positions, pairs = (torch.arange(n, device=x.device, dtype=wide.dtype) for n in (length, half))
    angles = torch.outer(positions, base ** -(pairs / half))[:, None]
    turned = torch.complex(*wide.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1).to(x.dtype)
""",
    "along": """
def along(x, dim, indices):
    index = torch.tensor(indices, device=x.device)
    return index.expand(*x.movedim(dim, -1).shape[:-1], -1).movedim(-1, dim)
""",
    "capped_attention": """
def capped_attention(q, k, v, visible, cap):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = cap * torch.tanh(q @ k.mT * q.shape[-1] ** -0.5 / cap)
    return scores.masked_fill(~visible, -torch.inf).softmax(-1).to(v.dtype) @ v
""",
    "grouped_linear": """
def grouped_linear(rows, weight, counts):
    if torch.is_autocast_enabled(rows.device.type):
        weight = weight.to(torch.get_autocast_dtype(rows.device.type))
    rows, dtype = rows.to(weight.dtype), weight.dtype
    if dtype == torch.float64 or any(size * dtype.itemsize % 16 for size in weight.shape[1:]):
        return torch.cat([*map(F.linear, torch.split(rows, counts.tolist()), weight)])
    return F.grouped_mm(rows, weight.mT, offs=counts.cumsum(0, dtype=torch.int32))
""",
    "Experts": """
class Experts(nn.Module):
    def __init__(self, width, hidden, experts, top_k, normalized, balance):
        super().__init__()
        self.experts, self.top_k, self.normalized, self.balance = experts, top_k, normalized, balance
        self.router = nn.Linear(width, experts, bias=False)
        self.gate_up = nn.Parameter(torch.zeros(experts, 2 * hidden, width))
        self.down = nn.Parameter(torch.zeros(experts, width, hidden))

    def forward(self, x):
        tokens = x.flatten(0, -2)
        p = self.router(tokens).softmax(-1, dtype=torch.promote_types(x.dtype, torch.float32))
        gates, chosen = p.topk(self.top_k)
        if self.normalized:
            gates = gates / gates.sum(-1, keepdim=True)
        counts = F.one_hot(chosen.flatten(), self.experts).sum(0)
        if self.balance:
            self.penalty = self.balance * self.experts * (counts * p.mean(0)).sum() / len(tokens)
        order = chosen.flatten().argsort(stable=True)
        gate, up = grouped_linear(tokens[order // self.top_k], self.gate_up, counts).chunk(2, -1)
        rows = grouped_linear(F.silu(gate) * up, self.down, counts)
        weighted = rows[order.argsort()].view(*chosen.shape, -1) * gates[..., None]
        return weighted.sum(1).to(rows.dtype).view_as(x)
""",
    "ctc_loss": """
def ctc_loss(logits, target, blank, zero_infinity):
    # A row of the target has its labels, then blanks up to its number of frames, then -1.
    is_label = (target >= 0) & (target != blank)
    lengths = (target >= 0).sum(1), is_label.sum(1)
    log_p = logits.log_softmax(-1).transpose(0, 1)
    return F.ctc_loss(log_p, target * is_label, *lengths, blank, zero_infinity=zero_infinity)
""",
    "z_loss": """
def z_loss(logits, counted):
    log_z = logits.to(torch.promote_types(logits.dtype, torch.float32)).logsumexp(-1)
    return (log_z.square() * counted).sum() / counted.sum()
""",
}


def _size(sizes: Shape) -> Any:
    return sizes[0] if len(set(sizes)) == 1 else sizes


def _pads_itself(c: spec.Conv) -> bool:
    """torch's own "same" needs stride 1."""
    return c.padding != "same" or c.stride == 1


def _conv(c: spec.Conv, _: Shape) -> str:
    return call(
        f"nn.Conv{len(c.kernel)}d", c.inputs, c.outputs, _size(c.kernel), stride=unless(1, c.stride),
        padding=unless(0, c.padding if _pads_itself(c) else 0), dilation=unless(1, c.dilation),
        groups=unless(1, c.groups), bias=unless(True, c.bias),
    )  # fmt: skip


def _pool(c: spec.MaxPool | spec.AvgPool, _: Shape) -> str:
    return call(
        f"nn.{type(c).__name__}{len(c.kernel)}d", _size(c.kernel), stride=c.stride,
        padding=unless(0, c.padding), ceil_mode=unless(False, c.ceil_mode),
        count_include_pad=unless(True, getattr(c, "count_padding", True)),
    )  # fmt: skip


def _lookup(c: spec.Embedding | spec.Table, _: Shape) -> str:
    options = {flag: unless(False, getattr(c, flag)) for flag in ("scale_grad_by_freq", "sparse")}
    if isinstance(c, spec.Embedding):
        return call("nn.Embedding", c.rows, c.width, padding_idx=c.padding_idx, **options)
    options["mode"] = quoted("sum" if c.pooling == "weighted" else c.pooling)
    options["include_last_offset"] = unless(False, c.include_last_offset)
    return call("nn.EmbeddingBag", c.rows, c.width, padding_idx=c.padding_idx, **options)


def _batch_norm(c: spec.BatchNorm, shape: Shape) -> str:
    kind = f"nn.BatchNorm{len(shape) - 2 if len(shape) in (4, 5) else 1}d"
    module = call(kind, c.features, eps=unless(1e-5, c.eps), momentum=unless(0.1, c.momentum))
    return module + ".eval()" * c.frozen


def _fp8(c: spec.Fp8Linear, _: Shape) -> str:
    raise NoScript("a float8 layer takes torchao, and a script may need only torch")


def _adaptive(c: spec.AdaptiveAvgPool | spec.AdaptiveMaxPool, _: Shape) -> str:
    return f"nn.{type(c).__name__}{len(c.size)}d({_size(c.size)})"


MODULES: Templates = {
    spec.Linear: lambda c, _: call("nn.Linear", c.inputs, c.outputs, bias=unless(True, c.bias)),
    spec.Fp8Linear: _fp8,
    spec.Conv: _conv,
    spec.ConvTranspose: lambda c, _: call(
        f"nn.ConvTranspose{len(c.kernel)}d", c.inputs, c.outputs, _size(c.kernel),
        stride=unless(1, c.stride), padding=unless(0, c.padding),
    ),
    spec.Embedding: _lookup,
    spec.Table: _lookup,
    spec.Positions: "nn.Embedding({c.length}, {c.width})",
    spec.Learned: "nn.Parameter(torch.zeros({c.shape}))",
    spec.Attention: 'nn.ModuleDict({{name: nn.Linear({c.width}, {c.width}) '
    'for name in ("query", "key", "value", "out")}})',
    spec.Experts: "Experts({c.width}, {c.hidden}, experts={c.experts}, top_k={c.top_k}, "
    "normalized={c.normalized}, balance={c.balance})",
    spec.LSTM: "nn.LSTM({c.inputs}, {c.hidden}, batch_first=True)",
    spec.GRU: "nn.GRU({c.inputs}, {c.hidden}, batch_first=True)",
    spec.BatchNorm: _batch_norm,
    spec.LayerNorm: lambda c, _: call("nn.LayerNorm", c.features, eps=unless(1e-5, c.eps)),
    spec.RMSNorm: "nn.RMSNorm({c.features}, eps={c.eps})",
    spec.GroupNorm: lambda c, _: call("nn.GroupNorm", c.groups, c.features, eps=unless(1e-5, c.eps)),
    spec.MaxPool: _pool,
    spec.AvgPool: _pool,
    spec.AdaptiveAvgPool: _adaptive,
    spec.AdaptiveMaxPool: _adaptive,
    spec.ReLU: "nn.ReLU()",
    spec.LeakyReLU: "nn.LeakyReLU({c.slope})",
    spec.GELU: lambda c, _: 'nn.GELU("tanh")' if c.tanh else "nn.GELU()",
    spec.SiLU: "nn.SiLU()",
    spec.Tanh: "nn.Tanh()",
    spec.Sigmoid: "nn.Sigmoid()",
    spec.Flatten: "nn.Flatten()",
}  # fmt: skip


def _padded_conv(c: spec.Conv, shape: Shape) -> str:
    cells = [cells for axis in reversed(c.windows(shape[2:]).padding) for cells in axis]
    return "$m($x)" if _pads_itself(c) else f"$m(F.pad($x, {cells}))"


def _resize(c: spec.Resize, _: Shape) -> str:
    mode = c.method if c.method == "nearest" else ("", "bi", "tri")[len(c.size) - 1] + c.method
    flags = {flag: unless(False, getattr(c, flag)) for flag in ("align_corners", "antialias")}
    return call("F.interpolate", "$x", c.size, mode=quoted(mode), **flags)


def _scatter(c: spec.Scatter, shape: Shape) -> str:
    zeros = call("$x.new_zeros", "len($x)", *c.output_shape(shape)[1:])
    index, reduce = f"along($x, {c.axis}, {list(c.indices)})", c.reduce.replace("max", "amax")
    return call(f"{zeros}.scatter_reduce", c.axis, index, "$x", quoted(reduce), include_self=False)


def _bags(c: spec.EmbeddingBags, _: Shape) -> str:
    lines = ["features = [$x]"]
    for table in c.tables:
        name = identifier(table.name)
        ids, lengths, weights = (identifier(f"{table.name}.{x}") for x in ("ids", "lengths", "weights"))
        weighting = [f"{weights}[used]"] * (table.pooling == "weighted")
        lines += [
            f"used = torch.arange({table.longest}, device=$x.device) < {lengths}[:, None]",
            f"offsets = F.pad({lengths}.cumsum(0), (1, 0))" + "[:-1]" * (not table.include_last_offset),
            f"features.append({call(f'self.{name}', f'{ids}[used]', 'offsets', *weighting)})",
        ]
    return "\n".join([*lines, "$y = torch.cat(features, 1)"])


def _attended(c: spec.Attend, parts: str, *, grouped: bool) -> list[str]:
    """The lines, of which the last is the result."""
    visible = "torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device)" + ".tril()" * c.causal
    visible += f".tril({c.window - 1}).triu({1 - c.window})" if c.window else ""
    visible += " & (documents[:, None, :, None] == documents[:, None, None, :])" * c.packed
    if c.padded:
        visible = f"{visible} & " * c.causal + "mask[:, None, None, :]"
    masked = bool(c.soft_cap or c.padded or c.packed or c.window)
    kernel = call(
        "F.scaled_dot_product_attention", "q, k, v", attn_mask="visible" if masked else None,
        is_causal=unless(False, c.causal and not masked), enable_gqa=unless(False, grouped),
    )  # fmt: skip
    kernel = f"capped_attention(q, k, v, visible, {c.soft_cap})" if c.soft_cap else kernel
    return [
        f"q, k, v = (each.transpose(1, 2) for each in ({parts}))",
        *[f"visible = {visible}"] * masked,
        f"{kernel}.transpose(1, 2).flatten(2)",
    ]


def _attend(c: spec.Attend, shapes: Any) -> str:
    *lines, result = _attended(c, "$x", grouped=shapes[1][2] < shapes[0][2])
    return "\n".join([*lines, f"$y = {result}"])


def _attention(c: spec.Attention, _: Shape) -> str:
    heads = f"$m[name]($x).unflatten(-1, ({c.heads}, -1))"
    parts = f"rotate(q, {c.rotary_base}), rotate(k, {c.rotary_base}), v" if c.rotary_base else "q, k, v"
    *lines, result = _attended(spec.Attend(c.causal, padded=c.padded), parts, grouped=False)
    projected = f'q, k, v = ({heads} for name in ("query", "key", "value"))'
    return "\n".join([projected, *lines, f"$y = $m.out({result})"])


def _dropout(c: spec.Dropout, _: Shape) -> str:
    if c.whole_examples:
        return f"F.dropout1d($x.reshape(len($x), -1), {c.rate}).view_as($x)"
    return f"F.dropout($x, {c.rate})"


# Where there is more to it than calling the layer's module, which is `$m`
CALLS: Templates = {
    spec.Conv: _padded_conv,
    spec.EmbeddingBags: _bags,
    spec.Positions: "$x + $m(torch.arange({c.length}, device=$x.device))",
    spec.Learned: "$m.expand(len($x), *$m.shape)",
    spec.Attention: _attention,
    spec.Rotary: "rotate($x, {c.base})",
    spec.LSTM: "$m($x)[0]",
    spec.GRU: "$m($x)[0]",
    spec.BatchNorm: lambda _, shape: "$m($x.flatten(2)).view_as($x)" if len(shape) > 5 else "$m($x)",
    spec.Resize: _resize,
    spec.Scale: "$x * {c.factor}",
    spec.SoftCap: "{c.cap} * torch.tanh($x / {c.cap})",
    spec.Dropout: _dropout,
    spec.Reshape: lambda c, shape: call("$x.reshape", "len($x)", *c.output_shape(shape)[1:]),
    spec.Transpose: "$x.transpose({c.first}, {c.second})",
    spec.Slice: lambda c, _: call("$x.narrow", c.axis, c.start, c.stop - c.start),
    spec.Gather: lambda c, _: f"$x.gather({c.axis}, along($x, {c.axis}, {list(c.indices)}))",
    spec.Scatter: _scatter,
    spec.Mean: "$x.mean({c.axis})",
    spec.Sum: "$x.sum({c.axis})",
    spec.Concat: "torch.cat([$x], {c.axis})",
    spec.Attend: _attend,
    spec.GridSample: 'F.grid_sample($x, padding_mode="{c.padding}", align_corners={c.align_corners})',
}


def _classified(c: spec.CrossEntropy | spec.MultiMargin, shape: Shape, function: str, **options: Any) -> str:
    flat = "output.flatten(0, -2), target.flatten()" if len(shape) > 2 else "output, target"
    return call(function, flat, weight="class_weights" if c.class_weights else None, **options)


def _cross_entropy(c: spec.CrossEntropy, shape: Shape) -> str:
    ignored = -100 if c.ignore_index is None else c.ignore_index
    options = {"ignore_index": unless(-100, ignored), "label_smoothing": unless(0, c.label_smoothing)}
    plain = _classified(c, shape, "F.cross_entropy", **options)
    return f"{plain} + {c.z_loss} * z_loss(output, target != {ignored})" if c.z_loss else plain


LOSSES: Templates = {
    spec.CrossEntropy: _cross_entropy,
    spec.MSE: "F.mse_loss(output, target)",
    spec.BCEWithLogits: "F.binary_cross_entropy_with_logits(output, target)",
    spec.Huber: "F.huber_loss(output, target, delta={c.delta})",
    spec.CTC: "ctc_loss(output, target, blank={c.blank}, zero_infinity={c.zero_infinity})",
    spec.MultiMargin: lambda c, shape: _classified(
        c, shape, "F.multi_margin_loss", p=unless(1, 1 + c.squared), margin=unless(1, c.margin)
    ),
    spec.Triplet: "F.triplet_margin_loss(output[:, 0], output[:, 1], output[:, 2], {c.margin}, eps={c.eps})",
}
