"""Makes a live model and what its library saved of it alike, by the library's own layout."""

from collections.abc import Iterable, Set
from dataclasses import replace
from pathlib import Path

from conformance.frameworks.saved_layout import Conversion, SavedLayout
from conformance.tensors.digests import Entries
from conformance.weights.reading.weights import Weights


def made_alike(
    live: Weights, saved: Weights, path: Path | None
) -> tuple[Weights, Weights, list[SavedLayout]]:
    """Also gives the layouts that fitted. `path` is that of `saved`, if it has one."""
    is_folder = path is not None and path.is_dir()
    if not is_folder and live.tensors.keys() - live.transient == saved.tensors.keys() - saved.transient:
        return live, saved, []
    folder = path and (path if is_folder else path.parent).resolve().name

    def rank(layout: SavedLayout) -> tuple[int, bool, bool]:
        gain = _gain(layout, live.tensors.keys(), saved.tensors.keys())
        return gain, layout.adapter == folder, is_folder != bool(layout.adapter)

    used = []
    for layout in sorted(live.layouts(), key=rank, reverse=True):
        keeps_names = all(old == new for old, new in layout.renames.items())
        # Where the names do not tell, a folder is taken to be in the library's layout.
        least_gain = 0 if keeps_names and (is_folder or not layout.conversions) else 1
        if rank(layout)[0] >= least_gain:
            live, saved = converted(live, layout.conversions), with_live_names(saved, layout)
            unsaved = [name for name in live.tensors if name in layout.unsaved and name not in saved.tensors]
            live = live.without(unsaved).noting("left out, as its library does not save it", unsaved)
            used.append(layout)
    return live, saved, used


def with_live_names(weights: Weights, layout: SavedLayout) -> Weights:
    names = weights.tensors.keys()
    renames = {name: layout.renames.get(name, name) for name in names}
    is_saved = len(names & layout.renames.keys()) > len(names & set(layout.renames.values()))
    return weights.renamed(renames) if is_saved and len(set(renames.values())) == len(renames) else weights


def converted(weights: Weights, conversions: Iterable[Conversion]) -> Weights:
    """With its fused or split tensors as they are saved."""
    for inputs, outputs, _ in conversions:
        if all(name in weights.tensors for name in inputs):
            made = outputs({name: weights.tensors[name] for name in inputs})
            first, rest = next(iter(inputs), ""), weights.without(inputs)
            weights = replace(
                rest,
                tensors=rest.tensors | made,
                roles=rest.roles | {name: weights.roles[first] for name in made if first in weights.roles},
                parts=rest.parts | dict.fromkeys(made, weights.part(first)),
            )
    return weights


def computed(layouts: Iterable[SavedLayout]) -> Entries:
    """What the library makes of the whole model, as PEFT does a prompt. The first layout counts most."""
    conversions = [each for layout in layouts for each in layout.conversions if not each.inputs]
    return {name: made for each in reversed(conversions) for name, made in each.outputs({}).items()}


def _gain(layout: SavedLayout, live: Set[str], saved: Set[str]) -> int:
    """How many more of the saved names the live model has in this layout."""
    made = {name for conversion in layout.conversions for name in conversion.saved}
    kept = live - {name for conversion in layout.conversions for name in conversion.inputs}
    return sum((layout.renames.get(name, name) in kept or name in made) - (name in live) for name in saved)
