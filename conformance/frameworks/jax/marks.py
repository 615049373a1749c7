"""Leaves in a step's jaxpr what differentiation would erase: its gradients, cuts and custom rules.

A mark is a primitive that returns its first operand.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any
from unittest.mock import patch

import jax
from jax._src import api
from jax._src.lax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from conformance.frameworks.jax.graph import is_real, package_of
from conformance.frameworks.trial import Call

GRADIENT = Primitive("gradient")  # with its parameter, its loss, and the cotangent of that loss
SURROGATE = Primitive("surrogate")  # what enters or leaves a call whose gradient need not be its derivative
COTANGENT = Primitive("cotangent")  # of such a value, with the value
MARKS = (GRADIENT.name, SURROGATE.name, COTANGENT.name)

# JAX keys its caches by this, so no jaxpr with marks is ever compiled, and none without them is followed.
is_marking = jax.make_user_context(default_value=False)


@contextmanager
def marking() -> Iterator[None]:
    with ExitStack() as stack:
        vjp = partial(_vjp, api.vjp)
        for module in (api, jax):
            stack.enter_context(patch.object(module, "vjp", vjp))
        stack.enter_context(patch.object(lax, "_stop_gradient", partial(_cut, lax._stop_gradient)))
        for kind in (jax.custom_vjp, jax.custom_jvp):
            stack.enter_context(patch.object(kind, "__call__", _around(kind.__call__)))
        stack.enter_context(is_marking(True))
        yield


def _vjp(real: Callable[..., Any], function: Callable[..., Any], *primals: Any, **options: Any) -> Any:
    loss, pull_back, *aux = real(function, *primals, **options)
    if is_marking.value and isinstance(loss, jax.Array) and loss.size == 1:
        pull_back = jax.tree_util.Partial(_pulled_back, pull_back, primals, loss)
    return loss, pull_back, *aux


def _pulled_back(pull_back: Callable[..., Any], primals: Any, loss: Any, seed: Any) -> Any:
    def marked(grad: Any, param: Any) -> Any:
        return GRADIENT.bind(grad, param, loss, seed) if _is_real_array(grad) else grad

    return jax.tree.map(marked, pull_back(seed), primals)


def _cut(real: Callable[[Any], Any], value: Any) -> Any:
    """Those that JAX makes itself, as in softmax, change no derivative."""
    plumbing = ("lax.py", "tree.py", "tree_util.py", "marks.py")
    callers = (code for code, _ in _callers() if Path(code.co_filename).name not in plumbing)
    if not is_marking.value or package_of(next(callers)) == "jax":
        return real(value)
    return _marked(real(value), _call("stop_gradient", "cut"), is_output=True)


def _around(real: Callable[..., Any]) -> Callable[..., Any]:
    def call(custom: Any, *args: Any, **kwargs: Any) -> Any:
        code = getattr(getattr(custom.fun, "func", custom.fun), "__code__", None)
        if not (is_marking.value and code) or package_of(code) == "jax":
            return real(custom, *args, **kwargs)
        site = _call(code.co_name, "custom")
        given = (x if at in custom.nondiff_argnums else _marked(x, site) for at, x in enumerate(args))
        return _marked(real(custom, *given, **_marked(kwargs, site)), site, is_output=True)

    return call


def _marked(tree: Any, call: Call, *, is_output: bool = False) -> Any:
    mark = partial(SURROGATE.bind, call=call, is_output=is_output)
    return jax.tree.map(lambda leaf: mark(leaf) if _is_real_array(leaf) else leaf, tree)


def _is_real_array(value: object) -> bool:
    return isinstance(value, jax.Array) and is_real(value.dtype)


def _call(op: str, kind: str) -> Call:
    """Its module is the user's class or function that makes it."""
    code, line = next(each for each in _callers() if not package_of(each[0]))
    name = getattr(code, "co_qualname", code.co_name)
    holder = [part for part in name.split(".") if part[0] != "<" and part != "__call__"]
    return Call(op, "".join(holder[-1:]), f"{Path(code.co_filename).name}:{line}", (), kind)


def _callers() -> Iterator[tuple[CodeType, int]]:
    frame: Any = sys._getframe(1)
    while frame:
        yield frame.f_code, frame.f_lineno
        frame = frame.f_back


def _batched(mark: Primitive, args: Any, axes: Any, **params: Any) -> tuple[Any, int]:
    size = next(arg.shape[axis] for arg, axis in zip(args, axes, strict=True) if axis is not None)
    fronted = (
        jax.lax.broadcast(arg, (size,)) if axis is None else jax.numpy.moveaxis(arg, axis, 0)
        for arg, axis in zip(args, axes, strict=True)
    )
    return mark.bind(*fronted, **params), 0


def _surrogate_jvp(primals: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
    return SURROGATE.bind(*primals, **params), COTANGENT.bind(*tangents, *primals, **params)


def _cotangent_transpose(cotangent: Any, _: object, value: Any, **params: Any) -> list[Any]:
    return [cotangent if isinstance(cotangent, ad.Zero) else COTANGENT.bind(cotangent, value, **params), None]


for _mark in (GRADIENT, SURROGATE, COTANGENT):
    _mark.def_impl(lambda first, *_, **__: first)
    _mark.def_abstract_eval(lambda first, *_, **__: first)
    batching.primitive_batchers[_mark] = partial(_batched, _mark)
    # A gradient that is differentiated again is a part of another loss, and loses its mark.
    ad.primitive_jvps[_mark] = lambda primals, tangents, **_: (primals[0], tangents[0])
ad.primitive_jvps[SURROGATE] = _surrogate_jvp
ad.primitive_transposes[COTANGENT] = _cotangent_transpose
