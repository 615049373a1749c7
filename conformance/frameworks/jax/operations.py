"""Computes one node on one device, in its own dtypes or in float64."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal, primitives

from conformance.frameworks.jax.graph import Mesh, Node, is_real
from conformance.frameworks.jax.marks import MARKS, is_marking
from conformance.frameworks.jax.on_host import host_kernel

# These only say where a value lies, or what JAX should make of it.
COPIES = frozenset(
    (
        *MARKS,
        *("copy", "device_put", "layout_constraint", "mesh_cast", "name", "pbroadcast", "pvary", "reshard"),
        *("sharding_constraint", "stage", "stop_gradient"),
    )
)
# These rearrange one operand.
MOVES = COPIES | {"broadcast_in_dim", "enter", "exit", "reshape", "squeeze", "transpose"}
CASTS = frozenset(("convert_element_type", "reduce_precision"))
_READ_BITS = ("bitcast_convert_type", "nextafter")
_PLACING = ("sharding", "out_sharding")


@contextmanager
def on_one_device(*, wide: bool = False) -> Iterator[None]:
    with (
        is_marking(False),
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
        jax.enable_x64(wide or jax.enable_x64.value),
        jax.debug_nans(False),
        np.errstate(all="ignore"),
    ):
        yield


def local(value: Any) -> Any:
    """On the host. An array of keys, which NumPy cannot hold, is only taken out of its mesh."""
    if type(value) is np.ndarray or isinstance(value, jax.core.Tracer):
        return value
    if jnp.issubdtype(dtype := jax.typeof(value).dtype, jax.dtypes.prng_key):
        data: Any = np.asarray(jax.random.key_data(value))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(value))
    return np.asarray(value, dtype)


def widened(value: Any) -> Any:
    return (
        value.astype(_wide(value.dtype))
        if is_real(value.dtype) and value.dtype != _wide(value.dtype)
        else value
    )


def length(values: Any) -> float:
    return float(np.linalg.norm(widened(np.asarray(values)).ravel()))


def compute(node: Node, inputs: Sequence[Any], *, wide: bool = False) -> Any:
    if node.op in COPIES or (wide and node.op == "reduce_precision"):
        return inputs[0]
    if node.primitive is None:
        return jax.tree.map(local, _OWN[node.op](*inputs, **node.params))
    if wide and node.op in _READ_BITS:
        narrow = [x.astype(each.dtype) for x, each in zip(inputs, node.inputs, strict=True)]
        return widened(compute(node, narrow))
    if kernel := host_kernel(node, inputs, wide=wide):
        return np.asarray(
            kernel(len(node.mesh), *inputs, **(_wide_params(node.params) if wide else node.params))
        )
    return jax.tree.map(local, _kernel(node.primitive, tuple(node.params.items()), node.mesh, wide)(*inputs))


@lru_cache(maxsize=1 << 12)
def _kernel(primitive: Any, items: tuple[tuple[str, Any], ...], mesh: Mesh, wide: bool) -> Callable[..., Any]:
    params = {key: None if key in _PLACING else value for key, value in items}
    if primitive.name == "psum_invariant":
        primitive, params = primitives.psum_p, params | {"axis_index_groups": None}
    kernel: Callable[..., Any] = partial(primitive.bind, **(_wide_params(params) if wide else params))
    for name, size in reversed(mesh):
        kernel = jax.vmap(kernel, axis_name=name, axis_size=size)
    return jax.jit(kernel) if mesh else kernel


def _wide(dtype: Any) -> Any:
    return np.dtype(np.complex128 if jnp.issubdtype(dtype, jnp.complexfloating) else np.float64)


def _wide_params(params: Mapping[str, Any]) -> dict[str, Any]:
    def wide(key: str, value: Any) -> Any:
        if isinstance(value, np.dtype) and is_real(value):
            return _wide(value)
        return _wide_combiner(value) if isinstance(value, Jaxpr) else None if key == "precision" else value

    return {key: wide(key, value) for key, value in params.items()}


def _wide_combiner(jaxpr: Any) -> Any:
    """The few scalar operations by which a scatter or a reduction joins two elements."""

    def combine(*args: Any) -> list[Any]:
        env = dict(zip(jaxpr.invars, args, strict=True))
        for each in jaxpr.eqns:
            operands = (x.val if isinstance(x, Literal) else env[x] for x in each.invars)
            env[each.outvars[0]] = each.primitive.bind(*operands, **_wide_params(each.params))
        return [env[each] for each in jaxpr.outvars]

    scalars = (widened(np.zeros((), each.aval.dtype)) for each in jaxpr.invars)
    return jax.make_jaxpr(combine)(*scalars).jaxpr


def _axes(spec: Any, ndim: int) -> list[tuple[Any, ...]]:
    """The mesh axes that each of an array's axes is split over."""
    entries = [*spec, *[None] * (ndim - len(spec))]
    return [each if isinstance(each, tuple) else () if each is None else (each,) for each in entries]


def _enter(value: Any, *, spec: Any, outer: int, mesh: Mesh) -> Any:
    """Deals an array out to the devices of `mesh`, whose axes come after the `outer` ones."""
    sizes, shape, places = dict(mesh), list(value.shape[:outer]), {}
    for length, names in zip(value.shape[outer:], _axes(spec, value.ndim - outer), strict=True):
        for name in filter(sizes.__contains__, names):
            places[name] = len(shape)
            shape.append(sizes[name])
        shape.append(length // math.prod(sizes.get(name, 1) for name in names))
    for name in sizes.keys() - places.keys():
        places[name] = len(shape)
        shape.append(1)
    xp = _library(value)
    dealt = xp.moveaxis(value.reshape(shape), [places[x] for x in sizes], range(outer, outer + len(mesh)))
    return xp.broadcast_to(dealt, (*shape[:outer], *sizes.values(), *dealt.shape[outer + len(mesh) :]))


def _exit(value: Any, *, spec: Any, outer: int, mesh: Mesh) -> Any:
    """Joins the devices' pieces. Of an axis that the spec does not name, JAX takes the first device's."""
    places = {name: outer + at for at, (name, _) in enumerate(mesh)}
    order, shape = list(range(outer)), list(value.shape[:outer])
    for axis, names in enumerate(_axes(spec, value.ndim - outer - len(mesh)), start=outer + len(mesh)):
        own = [*(places[name] for name in names if name in places), axis]
        order += own
        shape.append(math.prod(value.shape[each] for each in own))
    unnamed = [axis for axis in places.values() if axis not in order]
    return value.transpose((*unnamed, *order))[(0,) * len(unnamed)].reshape(shape)


def _library(*values: Any) -> Any:
    return np if all(isinstance(each, np.ndarray) for each in values) else jnp


_OWN: dict[str, Callable[..., Any]] = {
    "enter": _enter,
    "exit": _exit,
    "take": lambda value, *, index, axis: value[(slice(None),) * axis + (index,)],
    "stack": lambda *values, axis: _library(*values).stack(values, axis),
    "item": lambda values, *, index: values[index],
}
