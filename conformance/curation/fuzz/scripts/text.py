"""Pieces of Python source, and their layout on the page."""

import keyword
import re
import textwrap
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

_WIDTH = 100
_STANDARD = {
    **{name: f"import {name}" for name in ("io", "os", "sys")},
    "partial": "from functools import partial",
    "Path": "from pathlib import Path",
}
# Strings and the variables of a `for` or a `lambda` are taken whole, so that their commas part nothing.
_TOKENS = re.compile(r'"[^"]*"|(?:for|lambda) [\w, ]+?(?: in |:)|[][(){},#]')
# Attributes of a torch module that would make plausible names for a layer
_TAKEN = ("apply", "buffers", "double", "eval", "float", "forward", "half", "modules", "to", "train", "type")


def identifier(name: str) -> str:
    word = re.sub(r"\W|^(?=\d)", "_", name)
    return f"{word}_" if keyword.iskeyword(word) or word in _TAKEN else word


def quoted(value: Any) -> str:
    return repr(value).replace("'", '"')


def unless(default: Any, value: Any) -> str | None:
    """The source of an argument, or None where it can be left out."""
    return None if value == default else quoted(value)


def call(function: str, /, *arguments: Any, **options: Any) -> str:
    """Arguments are source or plain values. An option that is None is left out."""
    named = (f"{name}={value}" for name, value in options.items() if value is not None)
    return f"{function}({', '.join([*map(str, arguments), *named])})"


def listed(items: Iterable[str]) -> str:
    return f"[{', '.join(items)}]"


def mapping(items: Mapping[Any, Any]) -> str:
    """Its values are source, or further mappings."""
    pairs = (f"{quoted(key)}: {mapping(x) if isinstance(x, Mapping) else x}" for key, x in items.items())
    return f"{{{', '.join(pairs)}}}"


def block(head: str, body: Iterable[str]) -> list[str]:
    return [f"{head}:", *(textwrap.indent(line, "    ") for line in body)]


def page(imports: Mapping[str, str], helpers: Mapping[str, str], paragraphs: Iterable[list[str]]) -> str:
    """With those imports and helpers whose names the paragraphs use."""
    parts = ["\n".join(lines) for lines in paragraphs if lines]
    for name, source in reversed(list(helpers.items())):  # so a helper may use those before it
        if re.search(rf"(?<![\w.\"]){name}([(),]|$)", "\n".join(parts), re.MULTILINE):
            parts.insert(0, source.strip())
    if 'data["' in "".join(parts):
        parts.insert(0, 'data = np.load(Path(__file__).with_name("inputs.npz"))')
    used = set(re.findall(r"(?<![\w.\"])\w+(?=[.(])", "\n".join(parts)))
    heads = (
        "\n".join(line for name, line in table.items() if name in used) for table in (_STANDARD, imports)
    )
    text = ""
    for part in filter(None, (*heads, *parts)):
        is_definition = part.startswith(("def ", "class ", "@"))
        text += "\n" * (is_definition and not text.endswith("\n" * 3)) + part + "\n" * (2 + is_definition)
    return "".join(f"{short}\n" for line in text.strip().splitlines() for short in _folded(line))


def _folded(line: str) -> list[str]:
    """Breaks a long line inside its widest brackets."""
    groups = _bracketed(line)
    if len(line) <= _WIDTH or not groups:
        return [line]
    cuts = max(groups, key=lambda cuts: cuts[-1] - cuts[0])
    while len(cuts) == 2 and (inner := [g for g in groups if (g[0] - 1, g[-1] + 1) == tuple(cuts)]):
        (cuts,) = inner  # brackets that hold only other brackets stay beside them
    margin = " " * (len(line) - len(line.lstrip()))
    head, inside, tail = line[: cuts[0] + 1], line[cuts[0] + 1 : cuts[-1]], margin + line[cuts[-1] :]
    indent = margin + "    "
    if len(indent + inside) <= _WIDTH or not re.search(r'[\[({"]', inside):
        filled = textwrap.wrap(
            inside, _WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
        )
        return [head, *filled, tail]
    comma = "," * (len(cuts) > 2)
    items = (line[start + 1 : end].strip() for start, end in pairwise(cuts))
    return [head, *(short for item in items if item for short in _folded(indent + item + comma)), tail]


def _bracketed(line: str) -> list[list[int]]:
    """For each pair of brackets, where they and their own commas are."""
    unclosed: list[list[int]] = []
    closed = []
    for token in _TOKENS.finditer(line):
        if token[0] == "#":
            break
        if token[0] in "([{":
            unclosed.append([token.start()])
        elif token[0] in ",)]}" and unclosed:
            unclosed[-1].append(token.start())
            closed += [unclosed.pop()] if token[0] != "," else []
    return closed
