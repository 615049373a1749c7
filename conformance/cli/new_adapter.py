"""`conformance new-adapter`."""

import json
import os
import re
from importlib import metadata
from pathlib import Path
from string import Template
from urllib.parse import urlsplit
from urllib.request import url2pathname

import click

from conformance.cli.output import say
from conformance.errors import InputError
from conformance.runner.backends import backend_names

_TEMPLATES = Path(__file__).with_name("templates") / "adapter"
_FILES = {
    "README.md": "README.md",
    "pyproject.toml": "pyproject.toml",
    "noxfile.py": "noxfile.py",
    "__init__.py": "{package}/__init__.py",
    "trainer.py": "{package}/trainer.py",
    "test_cases.py": "tests/test_cases.py",
}


@click.command("new-adapter")
@click.argument("name")
def new_adapter(name: str) -> None:
    """Write the package of a new backend NAME, into the folder conformance-NAME."""
    if not re.fullmatch(r"[a-z]([a-z0-9_-]*[a-z0-9])?", name):
        raise InputError(f"{name!r} cannot name a backend; use lower-case letters, digits, - and _")
    if name in backend_names():
        raise InputError(f"a backend named {name} is already installed")
    folder, package = Path(f"conformance-{name}"), f"conformance_{name.replace('-', '_')}"
    source = json.dumps(_our_source(folder))
    try:
        folder.mkdir()
        for template, target in _FILES.items():
            text = Template((_TEMPLATES / f"{template}.in").read_text("utf-8"))
            path = folder / target.format(package=package)
            path.parent.mkdir(exist_ok=True)
            path.write_text(text.substitute(name=name, package=package, source=source), "utf-8")
    except OSError as error:
        raise InputError(f"cannot write {error.filename or folder}: {error.strerror}") from None
    say(f"Wrote {folder}. Try it, then put your framework into {folder / package / 'trainer.py'}:\n")
    say(f"  pip install -e ./{folder}\n  conformance run {name}")


def _our_source(folder: Path) -> str:
    """Where pip got this package, which cannot be installed by name. Empty if a shared file must not say."""
    origin = json.loads(metadata.distribution("train-conformance").read_text("direct_url.json") or "{}")
    url = urlsplit(origin.get("url", ""))
    if url.scheme != "file":
        vcs = origin.get("vcs_info")
        return f"{vcs['vcs']}+{url.geturl()}@{vcs['commit_id']}" if vcs else str(url.geturl())
    path = Path(url2pathname(url.path))
    nearby = path.is_relative_to(Path.cwd()) or Path.cwd().is_relative_to(path)
    return Path(os.path.relpath(path, folder)).as_posix() if nearby else ""
