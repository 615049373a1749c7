"""What scripts share whatever their framework: the way through a model, the loops, and the verdict."""

import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from itertools import count
from typing import Any

import numpy as np

from conformance import spec
from conformance.curation.fuzz.scripts.request import NoScript, Request
from conformance.curation.fuzz.scripts.text import block, identifier, listed
from conformance.spec import Array, Case, Injection, MicroBatch, Shape

Templates = Mapping[type, str | Callable[[Any, Shape], str]]
"""A format string in which `c` is the spec's part, or a function of that and of its input's shape.

In what they give, `$x` is the input. A join gets that and the shape of each branch: `$x` has commas.
"""

_OPERATORS: dict[type, str] = {spec.Add: " + ", spec.Multiply: " * "}
_MOST_PRINTED = 12


def filled(templates: Templates, part: Any, shape: Shape = ()) -> str:
    if type(part) not in templates:
        raise NoScript(f"there is no template for {type(part).__name__}")
    template = templates[type(part)]
    return template.format(c=part) if isinstance(template, str) else template(part, shape)


def forward_lines(model: spec.Model, shape: Shape, expression: Callable[[Any, Any], str]) -> list[str]:
    """They turn `x` into the model's output. An expression may have a `$y` of its own to assign to."""
    lines: list[str] = []
    fresh = (f"y{number}" for number in count(1))

    def chain(model: spec.Model, shape: Shape, x: str, y: str) -> str:
        for layer in model:
            if isinstance(layer, spec.Shared):
                x = chain(layer.body, shape, x, y)
            elif not isinstance(layer, spec.Unused):
                branches = spec.branches_of(layer)
                parts = [chain(branch, shape, x, next(fresh)) for branch in branches]
                shapes = [spec.output_shape(branch, shape) for branch in branches]
                part = getattr(layer, "join", spec.Add()) if parts else layer
                operator = _OPERATORS.get(type(part))
                source = operator.join(parts) if operator else expression(part, shapes or shape)
                source = source if "$y" in source else f"$y = {source}"
                lines.extend(source.replace("$x", ", ".join(parts) or x).replace("$y", y).splitlines())
                x = y
            shape = layer.output_shape(shape)
        return x

    chain(model, shape, "x", "x")
    return lines


def returning(lines: list[str]) -> list[str]:
    """The lines of `forward_lines`, as the body of a function."""
    if lines and lines[-1].startswith("x = "):
        return [*lines[:-1], f"return {lines[-1].removeprefix('x = ')}"]
    return [*lines, "return x"]


def variable(array: str) -> str:
    """For an array of a batch."""
    return "x" if array == "input" else identifier(array)


def variables(request: Request) -> list[str]:
    """The input, the target and what else a batch holds."""
    return list(map(variable, request.job.inputs.batches[0].micro_batches[0].arrays))


def model_arguments(request: Request) -> str:
    return ", ".join(name for name in variables(request) if name != "target")


def dropout_seed(case: Case) -> int:
    """The adapters', so that the script draws the masks that the expectation is for."""
    return zlib.crc32(f"{case.name}/{case.seed}/0".encode())


def injections(request: Request, *, late: bool, by_pass: bool = True) -> Iterator[tuple[Injection, str]]:
    """Those that are made after unscaling, or the others, each with the condition for it, if any."""
    for batch in request.batches:
        if (due := batch.injection) and due.after_unscaling == late:
            tests = [f"step == {due.step}"] * (len(request.batches) > 1)
            tests += [f"index == {due.micro_batch}"] * (request.micro_batched and by_pass and not late)
            yield due, " and ".join(tests)


def when(condition: str, lines: list[str]) -> list[str]:
    return block(f"if {condition}", lines) if condition and lines else lines


def loops(
    request: Request,
    tensor: Callable[[str, Array, bool], str],
    before: list[str],
    each_pass: list[str],
    after: list[str],
) -> list[list[str]]:
    """The data and the steps, with a loop only over what there are several of.

    `tensor` is given an array's name, the array, and whether its gradient is due. The lines may use the
    arrays' variables, and where there are several, `step`, `index` and `share`.
    """
    batches, names = request.batches, variables(request)
    if not batches:
        return []

    def values(micro: MicroBatch, label: str) -> list[str]:
        arrays = [tensor(label + name, x, name in micro.differentiable()) for name, x in micro.arrays.items()]
        return arrays + [repr(micro.share)] * request.micro_batched

    def row(micro: MicroBatch, label: str) -> str:
        return f"({', '.join(values(micro, label))})"

    def whole(step: int) -> str:
        parts = batches[step - 1].micro_batches
        if not request.micro_batched:
            return row(parts[0], f"step{step}/")
        return listed(row(micro, f"step{step}/{index}/") for index, micro in enumerate(parts))

    def loop(counter: str, first: str, items: str, source: str, body: list[str]) -> list[str]:
        if not re.search(rf"\b{counter} [<=>]=? |\[{counter}]", "\n".join(body)):
            return block(f"for {items} in {source}", body)
        items = f"({items})" if "," in items else items
        return block(f"for {counter}, {items} in enumerate({source}{first})", body)

    items = ", ".join(names)
    if request.micro_batched:
        each_pass = each_pass and loop("index", "", f"{items}, share", "micro_batches", each_pass)
        items = "micro_batches"
    body = before + each_pass + after
    if len(batches) > 1:
        data = [f"batches = {listed(map(whole, range(1, len(batches) + 1)))}"]
        return [data, loop("step", ", 1", items, "batches", body)]
    if request.micro_batched:
        return [[f"micro_batches = {whole(1)}"], body]
    return [[f"{a} = {b}" for a, b in zip(names, values(batches[0].micro_batches[0], ""), strict=True)], body]


def verdict(request: Request, got: str, arranged: Callable[[Array], Array] = np.asarray) -> list[str]:
    """`got` is the source of a NumPy array, whose layout `arranged` gives to one of the spec's."""
    if not (wrong := request.wrong):
        return []
    expected = arranged(np.asarray(wrong.expected, np.float64))
    allowed = arranged(np.broadcast_to(np.asarray(wrong.allowed, np.float64), np.shape(wrong.expected)))
    allowed = np.where(np.isfinite(expected), np.nan_to_num(allowed), 0)

    def array(name: str, x: Array, within: Array) -> str:
        source = request.numbers.source(name, x, within)
        return f"np.array({source})" if source.startswith("[") else source

    bound = np.asarray(allowed.max()) if allowed.min() == allowed.max() else allowed
    close = "np.isclose(got, expected, rtol=0, atol=allowed)"
    if not np.isfinite(expected).all():  # whether an overflow ends as inf or as NaN is not specified
        close = f"np.where(np.isfinite(expected), {close}, ~np.isfinite(got))"
    shown = [
        'print("got     ", got.tolist())',
        f'print("expected", expected{".tolist()" * bool(expected.ndim)})',
    ]
    if expected.size > _MOST_PRINTED:
        shown = [
            "error = np.nan_to_num(abs(got - expected), nan=np.inf)",
            "worst = np.lexsort((-error.ravel(), right.ravel()))[:5]",
            'print(f"{np.sum(~right)} of {right.size} elements are wrong; the worst are {worst}")',
            'print("got     ", got.flat[worst].tolist())',
            'print("expected", expected.flat[worst].tolist())',
        ]
    return [
        f"got = {got}",
        "# The value in float64, and how far rounding can move it",
        f"expected = {array('expected', expected, allowed / 1000)}",
        f"allowed = {array('allowed', bound, bound / 200)}",
        f"right = {close}",
        *shown,
        "sys.exit(0 if right.all() else 1)",
    ]
