"""Lists all that programs may rely on. `python tests/support/surface.py` pins it in surface.txt."""

import inspect
from pathlib import Path
from types import SimpleNamespace

import click

import conformance
from conformance import adapter, pytest_plugin, spec
from conformance.adapters import helpers, jax, torch
from conformance.cli import main, subcommand

PINNED = Path(__file__).parents[1] / "public" / "surface.txt"


def call(name, thing):
    """With parameters and defaults, but without annotations, which vary with the Python version."""
    is_class = inspect.isclass(thing) and thing.__module__.startswith("conformance.")
    built_by_users = is_class and not (issubclass(thing, Exception) or getattr(thing, "_is_protocol", False))
    if not (built_by_users or inspect.isfunction(thing)):
        return name
    parameters = [
        p.replace(annotation=p.empty, default=... if inspect.isfunction(p.default) else p.default)
        for p in inspect.signature(thing).parameters.values()
    ]
    return f"{name}{inspect.Signature(parameters)}"


def names():
    for module in (conformance, adapter, helpers, jax, spec, torch):
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            yield call(path, thing)
            own = vars(thing).items() if inspect.isclass(thing) else ()
            yield from (call(f"{path}.{n}", m) for n, m in own if inspect.isfunction(m) and n[0] != "_")


def flags(path, command):
    for parameter in command.params:
        choices = getattr(parameter.type, "choices", ())
        shown = " ".join(parameter.opts) if isinstance(parameter, click.Option) else parameter.name.upper()
        yield f"{path} {shown} {'|'.join(choices)}".strip()
    for name, inner in getattr(command, "commands", {}).items():
        yield from flags(f"{path} {name}", subcommand(name) if command is main else inner)


def pytest_options():
    found = []
    group = SimpleNamespace(addoption=lambda flag, **_: found.append(f"pytest {flag}"))
    pytest_plugin.pytest_addoption(SimpleNamespace(getgroup=lambda *_: group))
    return found


def surface():
    return sorted([*names(), *flags("conformance", main), *pytest_options()])


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n", "utf-8")
