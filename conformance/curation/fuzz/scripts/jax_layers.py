"""The source for each layer, join and loss in JAX, Flax and Optax.

`$p` is the layer's parameters. In 16 bits `$d` gives a module its dtype, and `$cast` gives an array that.
`$parts` is a join's inputs, cast likewise, and `$tied` the kernel that a layer borrows.
"""

import zlib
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
    angles = jnp.outer(jnp.arange(length), base ** -(jnp.arange(half) / half))[:, None]
    turned = jax.lax.complex(*jnp.split(x.astype(float), 2, -1)) * jnp.exp(1j * angles)
    return jnp.concatenate([turned.real, turned.imag], -1).astype(x.dtype)
""",
    "capped_attention": """
def capped_attention(q, k, v, visible, cap):
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    return jnp.einsum("bhqk,bkhd->bqhd", nn.softmax(cap * nn.tanh(scores / cap), where=visible), v)
""",
    "by_head": """
def by_head(params, name, heads):
    split = {}
    for role in ("query", "key", "value", "out"):
        kernel, bias = params[f"{name}.{role}"]["kernel"], params[f"{name}.{role}"]["bias"]
        if role == "out":
            split[role] = {"kernel": kernel.reshape(heads, -1, len(bias)), "bias": bias}
        else:
            split[role] = {"kernel": kernel.reshape(len(bias), heads, -1), "bias": bias.reshape(heads, -1)}
    return split
""",
    "by_gate": """
def by_gate(params, gates, biased):
    cell = {side + gate: {} for side in "ih" for gate in gates}
    places = {"weight_ih": ("i", "kernel"), "weight_hh": ("h", "kernel"), "bias": (biased, "bias")}
    for name, (side, leaf) in places.items():
        for gate, part in zip(gates, jnp.split(params[name], len(gates), -1)):
            cell[side + gate][leaf] = part
    if "n" in gates:
        cell["hn"]["bias"] = jnp.zeros_like(cell["in"]["bias"])
    return {"cell": cell}
""",
    "experts": """
def experts(params, name, x, top_k, normalized):
    router, gate_up, down = (params[f"{name}.{role}"]["kernel"] for role in ("router", "gate_up", "down"))
    tokens, count = x.reshape(-1, x.shape[-1]), len(down)
    logits = nn.Dense(count, use_bias=False, dtype=x.dtype).apply({"params": {"kernel": router}}, tokens)
    p = nn.softmax(logits.astype(float))
    gates, chosen = jax.lax.top_k(p, top_k)
    if normalized:
        gates /= gates.sum(-1, keepdims=True)
    is_chosen = jax.nn.one_hot(chosen, count, dtype=jnp.int32).sum(1)
    order, sizes = jnp.argsort(chosen.ravel()), is_chosen.sum(0, dtype=jnp.int32)
    hidden = jax.lax.ragged_dot(tokens[order // top_k], gate_up.astype(x.dtype), sizes)
    gate, up = jnp.split(hidden, 2, -1)
    rows = jax.lax.ragged_dot(nn.silu(gate) * up, down.astype(x.dtype), sizes)
    weighted = rows[jnp.argsort(order)].reshape(*chosen.shape, -1) * gates[..., None]
    imbalance = count * (is_chosen.mean(0, float) * p.mean(0)).sum()
    return weighted.sum(1).astype(x.dtype).reshape(x.shape), imbalance
""",
    "grid_sample": """
def grid_sample(images, grids, mode, align_corners):
    def read(channel, coordinates):
        return jax.scipy.ndimage.map_coordinates(channel, coordinates, order=1, mode=mode)

    sizes = zip((1, 0), images.shape[2:])
    coordinates = [(grids[..., axis] * (n - align_corners) + (n - 1)) / 2 for axis, n in sizes]
    return jax.vmap(jax.vmap(read, (0, None)))(images, coordinates)
""",
}


def _lacking(what: str, part: Any, *flags: str) -> None:
    for flag in flags:
        if (value := getattr(part, flag)) is not None and value is not False:
            raise NoScript(f"{what} has no {flag}")


def _applied(module: str, params: str = "$p", x: str = "$x") -> str:
    return f'{module.removesuffix(")")}$d).apply({{"params": {params}}}, {x})'


def _linear(c: spec.Linear, _: Shape) -> str:
    tied = '{"kernel": $tied, **$p}' if c.bias else '{"kernel": $tied}'
    return _applied(call("nn.Dense", c.outputs, use_bias=unless(True, c.bias)), tied if c.tied_to else "$p")


def _fp8(c: spec.Fp8Linear, _: Shape) -> str:
    if not c.history:
        raise NoScript("Flax's fp8 has delayed scaling only")
    product = f'partial(nn.Fp8DotGeneral, {c.history}, name="product")'
    variables = f'{{"params": $p, "_overwrite_with_gradient": {{"product": stats["{c.name}"]}}}}'
    return f"nn.Dense({c.outputs}, {c.bias}, dot_general_cls={product}$d).apply({variables}, $x)"


def _conv(c: spec.Conv, _: Shape) -> str:
    module = call(
        "nn.Conv", c.outputs, c.kernel, strides=unless(1, c.stride), padding=quoted(c.padding).upper(),
        kernel_dilation=unless(1, c.dilation), feature_group_count=unless(1, c.groups),
        use_bias=unless(True, c.bias),
    )  # fmt: skip
    return _applied(module)


def _conv_transpose(c: spec.ConvTranspose, _: Shape) -> str:
    padding, axes = [(size - 1 - c.padding,) * 2 for size in c.kernel], tuple(range(len(c.kernel)))
    module = call("nn.ConvTranspose", c.outputs, c.kernel, (c.stride,) * len(axes), padding)
    kernel = f'kernel = jnp.flip($p["kernel"], {axes}).swapaxes(-1, -2)'
    return f"{kernel}\n$y = " + _applied(module, '$p | {"kernel": kernel}')


def _embedding(c: spec.Embedding, _: Shape) -> str:
    _lacking("flax.linen.Embed", c, "sparse", "padding_idx", "scale_grad_by_freq")
    return _applied(f"nn.Embed({c.rows}, {c.width})")


_POOLED = {
    "sum": "$total",
    "weighted": "$total",
    "mean": "$total / jnp.maximum(used.sum(1), 1)",
    "max": "jnp.where(used.any(1), jnp.where(used, rows, -jnp.inf).max(1), 0)",
}


def _bags(c: spec.EmbeddingBags, _: Shape) -> str:
    lines = ["features = [$x]"]
    for t in c.tables:
        _lacking("flax.linen.Embed", t, "sparse", "scale_grad_by_freq")
        ids, lengths, weights = (identifier(f"{t.name}.{x}") for x in ("ids", "lengths", "weights"))
        lines += [
            "rows = " + _applied(f"nn.Embed({t.rows}, {t.width})", f'params["{t.name}"]', ids),
            f"used = jnp.arange({t.longest})[:, None] < {lengths}[:, None, None]",
            *[f"used &= {ids}[..., None] != {t.padding_idx}"] * (t.padding_idx is not None),
            *[f"rows *= {weights}[..., None].astype(rows.dtype)"] * (t.pooling == "weighted"),
            f"features.append({_POOLED[t.pooling].replace('$total', 'rows.sum(1, where=used)')})",
        ]
    return "\n".join([*lines, "$y = jnp.concatenate(features, -1)"])


def _attention(c: spec.Attention, _: Shape) -> str:
    positions = "jnp.ones(query.shape[:2], bool)"
    masks = [f"nn.make_causal_mask({positions})"] * c.causal
    masks += [f"nn.make_attention_mask({positions}, mask, dtype=bool)"] * c.padded
    mask = call("nn.combine_masks", *masks) if len(masks) > 1 else next(iter(masks), None)
    lines = [
        "def kernel(query, key, value):",
        *[f"    query, key = (rotate(each, {c.rotary_base}) for each in (query, key))"] * bool(c.rotary_base),
        f"    return {call('nn.dot_product_attention', 'query, key, value', mask=mask)[:-1]}$d)",
    ]
    module = f"nn.MultiHeadDotProductAttention({c.heads}, attention_fn=kernel)"
    return "\n".join([*lines, "$y = " + _applied(module, f'by_head(params, "{c.name}", {c.heads})')])


def _attend(c: spec.Attend, shapes: Any) -> str:
    mask = "mask[:, None, None, :]" if c.padded else None
    mask = "nn.make_attention_mask(documents, documents, jnp.equal, dtype=bool)" if c.packed else mask
    window, length = c.window and c.window - 1, shapes[0][1]
    lines = ["q, k, v = $parts"]
    kernel = call(
        "jax.nn.dot_product_attention", "q, k, v", mask=mask, is_causal=c.causal or None,
        local_window_size=window,
    )  # fmt: skip
    if c.soft_cap:
        tests = [
            f"(abs(behind) < {c.window or length})",
            *["(behind >= 0)"] * c.causal,
            *filter(None, [mask]),
        ]
        lines += [f"behind = jnp.arange({length})[:, None] - jnp.arange({length})"]
        kernel = f"capped_attention(q, k, v, {' & '.join(tests)}, {c.soft_cap})"
    return "\n".join([*lines, f"$y = {kernel}.reshape(len(q), {length}, -1)"])


def _recurrent(c: spec.LSTM | spec.GRU, _: Shape) -> str:
    gates, carry = ('"ifgo", "h"', "(zeros, zeros)") if isinstance(c, spec.LSTM) else ('"rzn", "i"', "zeros")
    module = f"nn.RNN(nn.{type(c).__name__}Cell({c.hidden}$d))"
    return (
        f"zeros = jnp.zeros((len($x), {c.hidden})$d)\n"
        f'$y = {module}.apply({{"params": by_gate($p, {gates})}}, $x, initial_carry={carry})'
    )


def _experts(c: spec.Experts, _: Shape) -> str:
    line = f'$y, imbalance = experts(params, "{c.name}", $x$cast, top_k={c.top_k}, normalized={c.normalized})'
    return line + f"\npenalty += {c.balance} * imbalance" * bool(c.balance)


def _batch_norm(c: spec.BatchNorm, _: Shape) -> str:
    module = f"nn.BatchNorm(use_running_average={c.frozen}, momentum={1 - c.momentum}, epsilon={c.eps}$d)"
    return (
        f'variables = {{"params": $p, "batch_stats": stats["{c.name}"]}}\n'
        f'$y, changed = {module}.apply(variables, $x, mutable="batch_stats")\n'
        f'stats = stats | {{"{c.name}": changed["batch_stats"]}}'
    )


def _pool(c: spec.MaxPool | spec.AvgPool, shape: Shape) -> str:
    """Flax has no ceil mode, so that becomes padding at the far end."""
    sizes = zip(c.windows(shape[2:]).counts, c.kernel, shape[2:], strict=True)
    overhang = [max((n - 1) * c.stride + kernel - size - 2 * c.padding, 0) for n, kernel, size in sizes]
    x, margin, counted = "$x", c.padding, getattr(c, "count_padding", None)
    if counted and any(overhang):  # Flax counts all padding or none, so the part that counts joins the image
        padded = f"jnp.pad($x, {[(0, 0), *[(margin, margin)] * len(overhang), (0, 0)]})"
        x, margin, counted = padded if margin else x, 0, False
    return call(
        "nn.max_pool" if counted is None else "nn.avg_pool", x, c.kernel, (c.stride,) * len(c.kernel),
        padding=[(margin, margin + extra) for extra in overhang], count_include_pad=counted,
    )  # fmt: skip


def _adaptive(c: spec.AdaptiveAvgPool | spec.AdaptiveMaxPool, shape: Shape) -> str:
    window, rests = zip(*map(divmod, shape[2:], c.size), strict=True)
    if any(rests):
        raise NoScript("Flax has no adaptive pooling, and these windows do not tile the image")
    return call("nn.max_pool" if isinstance(c, spec.AdaptiveMaxPool) else "nn.avg_pool", "$x", window, window)


def _resize(c: spec.Resize, shape: Shape) -> str:
    _lacking("jax.image.resize", c, "align_corners")
    size = call("", "len($x)", *c.size, shape[1])
    return call("jax.image.resize", "$x", size, quoted(c.method), antialias=c.antialias)


def _scatter(c: spec.Scatter, _: Shape) -> str:
    reduce, counts = "max" if c.reduce == "max" else "sum", [c.indices.count(i) for i in range(c.size)]
    segments = (
        f"jax.ops.segment_{reduce}(jnp.moveaxis($x, {c.axis}, 0), np.array({list(c.indices)}), {c.size})"
    )
    lines = [f"counts = np.array({counts})", f"$y = jnp.moveaxis({segments}, 0, -1)"]
    lines += ["$y /= np.maximum(counts, 1).astype($y.dtype)"] * (c.reduce == "mean")
    return "\n".join([*lines, f"$y = jnp.moveaxis(jnp.where(counts > 0, $y, 0), -1, {c.axis})"])


def _dropout(c: spec.Dropout, shape: Shape) -> str:
    axes = tuple(range(1, len(shape))) if c.whole_examples else None
    key = f"jax.random.fold_in(rng, {zlib.crc32(c.name.encode())})"
    module = call("nn.Dropout", c.rate, broadcast_dims=axes, deterministic=False)
    return f'{module}.apply({{}}, $x, rngs={{"dropout": {key}}})'


def _grid_sample(c: spec.GridSample, _: Shape) -> str:
    reflection = "mirror" if c.align_corners else "reflect"
    mode = {"zeros": "constant", "border": "nearest", "reflection": reflection}[c.padding]
    return f'grid_sample($x, "{mode}", align_corners={c.align_corners})'


# They get their input with its channels last.
ON_IMAGES: Templates = {
    spec.Conv: _conv,
    spec.ConvTranspose: _conv_transpose,
    spec.BatchNorm: _batch_norm,
    spec.GroupNorm: lambda c, _: _applied(f"nn.GroupNorm({c.groups}, epsilon={c.eps})"),
    spec.MaxPool: _pool,
    spec.AvgPool: _pool,
    spec.AdaptiveAvgPool: _adaptive,
    spec.AdaptiveMaxPool: _adaptive,
    spec.Resize: _resize,
}
LAYERS: Templates = {
    **ON_IMAGES,
    spec.Linear: _linear,
    spec.Fp8Linear: _fp8,
    spec.Embedding: _embedding,
    spec.EmbeddingBags: _bags,
    spec.Positions: lambda c, _: (
        "$x + " + _applied(f"nn.Embed({c.length}, {c.width})", x=f"jnp.arange({c.length})")
    ),
    spec.Learned: 'jnp.broadcast_to($p["weight"], (len($x), *{c.shape}))$cast',
    spec.Attention: _attention,
    spec.Rotary: "rotate($x, {c.base})",
    spec.Experts: _experts,
    spec.LSTM: _recurrent,
    spec.GRU: _recurrent,
    spec.LayerNorm: lambda c, _: _applied(f"nn.LayerNorm(epsilon={c.eps})"),
    spec.RMSNorm: lambda c, _: _applied(f"nn.RMSNorm(epsilon={c.eps})"),
    spec.ReLU: "nn.relu($x)",
    spec.LeakyReLU: "nn.leaky_relu($x, {c.slope})",
    spec.GELU: "nn.gelu($x, approximate={c.tanh})",
    spec.SiLU: "nn.silu($x)",
    spec.Tanh: "nn.tanh($x)",
    spec.Sigmoid: "nn.sigmoid($x)",
    spec.Scale: "$x * {c.factor}",
    spec.SoftCap: "{c.cap} * nn.tanh($x / {c.cap})",
    spec.Dropout: _dropout,
    spec.Flatten: "$x.reshape(len($x), -1)",
    spec.Reshape: lambda c, shape: call("$x.reshape", "len($x)", *c.output_shape(shape)[1:]),
    spec.Transpose: "$x.swapaxes({c.first}, {c.second})",
    spec.Slice: "jax.lax.slice_in_dim($x, {c.start}, {c.stop}, axis={c.axis})",
    spec.Gather: lambda c, _: f"jnp.take($x, jnp.array({list(c.indices)}), {c.axis})",
    spec.Scatter: _scatter,
    spec.Mean: "$x.mean({c.axis})",
    spec.Sum: "$x.sum({c.axis})",
    spec.Concat: "jnp.concatenate([$x], {c.axis})",
    spec.Attend: _attend,
    spec.GridSample: _grid_sample,
}


def _cross_entropy(c: spec.CrossEntropy, shape: Shape) -> str:
    lines, where = [], None
    if c.ignore_index is not None:
        lines, where = [f"kept = target != {c.ignore_index}", "target = jnp.where(kept, target, 0)"], "kept"
    wanted = f"optax.smooth_labels(jax.nn.one_hot(target, {shape[-1]}), {c.label_smoothing})"
    if c.class_weights:
        lines += [f"weights = jnp.array({list(c.class_weights)})"]
        total = call(f"optax.softmax_cross_entropy($x, {wanted} * weights).sum", where=where)
        loss = f"{total} / {call('weights[target].sum', where=where)}"
    elif c.label_smoothing:
        loss = call(f"optax.softmax_cross_entropy($x, {wanted}).mean", where=where)
    else:
        loss = call("optax.softmax_cross_entropy_with_integer_labels($x, target).mean", where=where)
    z_loss = f"loss += {c.z_loss} * {call('jnp.mean', 'jax.nn.logsumexp($x, -1) ** 2', where=where)}"
    return "\n".join([*lines, f"loss = {loss}", *[z_loss] * bool(c.z_loss)])


def _ctc(c: spec.CTC, _: Shape) -> str:
    _lacking("optax.ctc_loss", c, "zero_infinity")
    return (
        "# A row of the target has its labels, then blanks up to its number of frames, then -1.\n"
        f"is_label = (target >= 0) & (target != {c.blank})\n"
        "no_frame, no_label = (target < 0).astype(float), (~is_label).astype(float)\n"
        f"losses = optax.ctc_loss($x, no_frame, target * is_label, no_label, blank_id={c.blank})\n"
        "loss = jnp.mean(losses / jnp.maximum(is_label.sum(1), 1))"
    )


def _multi_margin(c: spec.MultiMargin, _: Shape) -> str:
    if c != spec.MultiMargin():
        raise NoScript("optax.losses.multiclass_hinge_loss has no margin, square or class weights")
    return "loss = optax.losses.multiclass_hinge_loss($x, target).mean()"


LOSSES: Templates = {
    spec.CrossEntropy: _cross_entropy,
    spec.MSE: "loss = optax.squared_error($x, target).mean()",
    spec.BCEWithLogits: "loss = optax.sigmoid_binary_cross_entropy($x, target).mean()",
    spec.Huber: "loss = optax.huber_loss($x, target, delta={c.delta}).mean()",
    spec.CTC: _ctc,
    spec.MultiMargin: _multi_margin,
    spec.Triplet: "loss = optax.losses.triplet_margin_loss(*$x.swapaxes(0, 1), margin={c.margin}, "
    "eps={c.eps}).mean()",
}
