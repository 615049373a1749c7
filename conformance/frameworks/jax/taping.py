"""Runs a step once, primitive by primitive, and keeps the graph.

The step's own Python sees real arrays, so it may print them, branch on them and call `float`. Whatever it
jits arrives here as a jaxpr, and is interpreted.
"""

import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from operator import or_
from typing import Any, NamedTuple
from unittest.mock import patch

import jax
import numpy as np
from jax._src.core import Trace, eval_trace
from jax.extend import core, source_info_util
from jax.sharding import NamedSharding, PartitionSpec

from conformance.frameworks.jax.graph import Mesh, Node, Source, is_real
from conformance.frameworks.jax.marks import GRADIENT, marking
from conformance.frameworks.jax.operations import compute, local, on_one_device
from conformance.frameworks.trial import CannotRun

_SMALL = 1 << 10  # elements, of a value that its node keeps
_MOST_NODES = 500_000
_DRAWS = ("random_bits", "random_gamma", "rng_bit_generator")
_SKIPPED = ("debug_callback", "debug_print")
_SEVERAL_COPIES = ("device_put", "optimization_barrier")
# The parameter that holds the jaxpr which the primitive merely calls.
_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "checkpoint": "jaxpr"} | dict.fromkeys(
    ("call", "closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"
)


class Value(NamedTuple):
    node: Node
    array: Any


class _Scope(NamedTuple):
    mesh: Mesh = ()
    origin: tuple[Any, ...] = ()
    knows_uniform: bool = False  # JAX tracks which values vary over the mesh


class Tape(Trace):
    def __init__(self, *, still: bool = False) -> None:
        """With `still`, every draw gives one constant, at which dropout keeps everything."""
        super().__init__()
        self.nodes: list[Node] = []
        self.scalars: list[Node] = []  # that the step's Python has seen
        self._still = still
        self._known: dict[int, Node] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        with core.take_current_trace() as outer:
            self._weakref = outer._weakref  # NNX lets an object change only under the trace that made it
        with (
            marking(),
            patch.object(jax.set_mesh, "__init__", self._untraced(jax.set_mesh.__init__)),
            patch.object(jax.sharding, "get_mesh", self._untraced(jax.sharding.get_mesh)),
            core.set_current_trace(self),
        ):
            yield

    def _untraced(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For what refuses to run under any trace, as it would under jit."""

        def call(*args: Any, **kwargs: Any) -> Any:
            with (
                core.take_current_trace() as trace,
                core.set_current_trace(eval_trace if trace is self else trace),
            ):
                return function(*args, **kwargs)

        return call

    def add_state(self, array: jax.Array) -> Node:
        with on_one_device():
            node = self._input(local(array), Source.STATE if is_real(array.dtype) else Source(0)).node
        return self._know(array, node)

    def node_of(self, array: object) -> Node | None:
        return self._known.get(id(array))

    def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
        avals, _ = primitive.abstract_eval(*map(jax.typeof, args), **params)
        avals = avals if primitive.multiple_results else [avals]
        scope = _Scope(origin=(source_info_util.current().traceback,))
        results = self._outermost(args, avals, lambda xs: self._apply(primitive, params, xs, avals, scope))
        return results if primitive.multiple_results else results[0]

    def process_shard_map(self, primitive: Any, function: Any, args: Any, **params: Any) -> Any:
        trees = []

        def staged(*tracers: Any) -> list[Any]:
            trees.append(primitive.bind(*tracers, subfuns=(function,), **params))
            return list(trees[0])

        closed = jax.make_jaxpr(staged)(*args)
        results = self._outermost(args, closed.out_avals, lambda xs: self._call(closed, xs, _Scope()))
        return trees[0].update(results)

    def process_call(self, _: Any, function: Any, args: Any, __: Any, /) -> Any:
        with core.set_current_trace(self):
            return function.call_wrapped(*args)

    def process_custom_jvp_call(self, _: Any, function: Any, *rest: Any, **__: Any) -> Any:
        return self.process_call(None, function, rest[-1], None)

    process_custom_vjp_call = process_custom_jvp_call

    def stage_value(self, value: Any) -> Any:
        return value if isinstance(value, jax.Array) else jax.device_put(value)

    def _outermost(self, args: Any, avals: Any, run: Callable[[list[Value]], list[Value]]) -> list[Any]:
        with core.set_current_trace(eval_trace):
            with on_one_device():
                results = run([self._given(each, ()) for each in args])
                arrays = [_as_typed(each.array, aval) for each, aval in zip(results, avals, strict=True)]
            arrays = [_as_placed(each, aval) for each, aval in zip(arrays, avals, strict=True)]
        for array, (node, _) in zip(arrays, results, strict=True):
            self._know(array, node)
            self.scalars += [node] if node.is_real and node.size == 1 else []
        return arrays

    def _know(self, array: jax.Array, node: Node) -> Node:
        if id(array) not in self._known:
            weakref.finalize(array, self._known.pop, id(array), None).atexit = False
        self._known[id(array)] = node
        return node

    def _given(self, array: Any, mesh: Mesh) -> Value:
        """An argument, a constant or a literal."""
        if node := self.node_of(array):
            value = Value(node, local(array) if node.value is None else node.value)
        else:
            kept = local(array)
            kept = kept.copy() if isinstance(array, np.ndarray) else kept  # the step may yet write into it
            value = self._input(kept, Source.DATA if kept.size > 1 else Source(0))
        params = {"spec": PartitionSpec(), "outer": 0, "mesh": mesh}
        return self._add("enter", [value], params, _Scope(mesh)) if mesh else value

    def _input(self, array: Any, sources: Source) -> Value:
        return Value(Node("input", (), array.shape, array.dtype, sources, value=array), array)

    def _call(self, jaxpr: Any, args: Sequence[Value], scope: _Scope) -> list[Value]:
        consts = [self._given(each, scope.mesh) for each in getattr(jaxpr, "consts", ())]
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        env: dict[Any, Value] = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *args), strict=True))
        variables = ((x, eqn) for eqn in jaxpr.eqns for x in eqn.invars if not isinstance(x, core.Literal))
        last_uses = dict(variables) | {x: None for x in jaxpr.outvars if not isinstance(x, core.Literal)}

        def read(atom: Any) -> Value:
            if hasattr(atom, "val"):
                return self._given(np.asarray(atom.val, atom.aval.dtype), scope.mesh)
            return env[atom]

        for eqn in jaxpr.eqns:
            inner = scope._replace(origin=(eqn.source_info.traceback, *scope.origin))
            avals = [each.aval for each in eqn.outvars]
            results = self._apply(eqn.primitive, eqn.params, list(map(read, eqn.invars)), avals, inner)
            env.update(zip(eqn.outvars, results, strict=True))
            for each in eqn.invars:
                if not isinstance(each, core.Literal) and last_uses[each] is eqn:
                    env.pop(each, None)
        return list(map(read, jaxpr.outvars))

    def _apply(
        self, primitive: Any, params: Any, args: list[Value], avals: Any, scope: _Scope
    ) -> list[Value]:
        match name := primitive.name:
            case "scan":
                return self._scan(params, args, avals, scope)
            case "while":
                return self._while(params, args, scope)
            case "cond":
                return self._call(params["branches"][_decided(args[0])], args[1:], scope)
            case "shard_map":
                return self._shard_map(params, args, scope)
            case "custom_linear_solve":
                lengths = params["const_lengths"]
                consts = args[lengths.matvec + lengths.vecmat :][: lengths.solve]
                return self._call(params["jaxprs"].solve, consts + args[sum(lengths) :], scope)
        if name in _CALLS:
            return self._call(params[_CALLS[name]], args, scope)
        if name in _SKIPPED or name in _SEVERAL_COPIES:
            return args[: len(avals)]
        if not all(type(each) is jax.core.ShapedArray for each in avals):
            raise CannotRun(f"{name} makes something other than an array")
        result = self._add(name, args, params, scope, primitive)
        results = [result]
        if primitive.multiple_results:
            results = [self._add("item", [result], {"index": at}, scope) for at in range(len(avals))]
        for (node, _), aval in zip(results, avals if scope.knows_uniform else (), strict=False):
            node.uniform = frozenset(dict(scope.mesh)) - aval.manual_axis_type.varying
        return results

    def _add(
        self, op: str, args: Sequence[Value], params: Mapping[str, Any], scope: _Scope, primitive: Any = None
    ) -> Value:
        if len(self.nodes) > _MOST_NODES:
            raise CannotRun(f"it runs more than {_MOST_NODES:,} primitives; use fewer layers or positions")
        own = Source.RANDOM if op in _DRAWS else Source.GRADIENT if primitive is GRADIENT else Source(0)
        sources = reduce(or_, (each.node.sources for each in args), own)
        inputs = tuple(each.node for each in args)
        node = Node(op, inputs, (), None, sources, primitive, params, scope.mesh, origin=scope.origin)
        array = compute(node, [each.array for each in args])
        if self._still and op == "random_bits":
            array = np.full_like(array, 1 << (8 * array.dtype.itemsize - 3))  # a uniform draw of 1/8
        outputs = array if isinstance(array, list | tuple) else [array]
        first = next((each for each in outputs if is_real(each.dtype)), next(iter(outputs), np.False_))
        node.shape, node.dtype = first.shape, first.dtype
        node.value = array if math.prod(first.shape) <= _SMALL else None
        for each in () if node.is_fixed else args:
            each.node.value = each.array if each.node.is_fixed else each.node.value
        self.nodes.append(node)
        return Value(node, array)

    def _scan(self, params: Any, args: list[Value], avals: Any, scope: _Scope) -> list[Value]:
        body, axis = params["jaxpr"], len(scope.mesh)
        sliced = sum(x.array.ndim - axis > y.ndim for x, y in zip(args, body.in_avals, strict=True))
        carried = sum(x.ndim == y.ndim for x, y in zip(avals, body.out_avals, strict=True))
        consts, xs = args[: len(args) - sliced - carried], args[len(args) - sliced :]
        carry, rows = args[len(consts) : len(consts) + carried], {}
        for index in range(params["length"])[:: -1 if params["reverse"] else 1]:
            row = [self._add("take", [x], {"index": index, "axis": axis}, scope) for x in xs]
            results = self._call(body, consts + carry + row, scope)
            carry, rows[index] = results[:carried], results[carried:]
        columns = zip(*(rows[index] for index in sorted(rows)), strict=True)
        stacked = [self._add("stack", each, {"axis": axis}, scope) for each in columns]
        return carry + (
            stacked or [self._given(np.zeros(x.shape, x.dtype), scope.mesh) for x in avals[carried:]]
        )

    def _while(self, params: Any, args: list[Value], scope: _Scope) -> list[Value]:
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = args[second:]
        while _decided(*self._call(params["cond_jaxpr"], args[:first] + carry, scope)):
            carry = self._call(params["body_jaxpr"], args[first:second] + carry, scope)
        return carry

    def _shard_map(self, params: Any, args: list[Value], scope: _Scope) -> list[Value]:
        mesh = tuple(each for each in params["mesh"].shape.items() if each[0] in params["newly_manual_axes"])
        inner = _Scope(scope.mesh + mesh, scope.origin, params["check_vma"])
        shared = {"outer": len(scope.mesh), "mesh": mesh}
        dealt = []
        for arg, spec, atom in zip(args, params["in_specs"], params["jaxpr"].invars, strict=True):
            dealt.append(self._add("enter", [arg], shared | {"spec": spec}, inner))
            if inner.knows_uniform:
                dealt[-1].node.uniform = frozenset(dict(inner.mesh)) - atom.aval.manual_axis_type.varying
        results = zip(self._call(params["jaxpr"], dealt, inner), params["out_specs"], strict=True)
        return [self._add("exit", [each], shared | {"spec": spec}, scope) for each, spec in results]


def _decided(predicate: Value) -> int:
    first, *others = np.unique(np.asarray(predicate.array))
    if others:
        raise CannotRun("its devices, or the rows of a vmap, take different branches")
    return int(first)


def _as_typed(value: Any, aval: Any) -> Any:
    """A new array. Whether its type is weak decides later dtypes."""
    array = jax.device_put(value)
    if not aval.weak_type:
        return array
    return core.primitives.convert_element_type_p.bind(
        array, new_dtype=aval.dtype, weak_type=True, sharding=None
    )


def _as_placed(array: jax.Array, aval: Any) -> Any:
    """On a mesh with explicit axes, the sharding is a part of the type. Any devices will do."""
    if not (axes := aval.sharding.mesh).explicit_axes:
        return array
    devices = np.array(jax.devices()[: axes.size]).reshape(axes.axis_sizes)
    mesh = jax.sharding.Mesh(devices, axes.axis_names, axes.axis_types)
    return jax.device_put(array, NamedSharding(mesh, aval.sharding.spec))
