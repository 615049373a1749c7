"""`conformance.convert_weights`"""

import warnings

from conformance.errors import InputError, blaming
from conformance.tensors.name_map import MapLike, apply_map, map_label, open_map
from conformance.tensors.tensor import Array, LazyTensor
from conformance.weights.sources import open_weights


def convert_weights(source: object, map: MapLike) -> dict[str, Array]:
    """Copies weights into NumPy arrays with other names and layouts, such as a port's.

    Args:
        source: Anything that `snapshot` takes, but for digests.
        map: A TOML file or a dict of rules. A tensor that no rule matches keeps its name and layout,
            and a rule that matches nothing gives a warning.
    """
    name_map, weights = open_map(map), open_weights(source, "source")
    with blaming(map_label(map)):
        mapped = apply_map(name_map, weights.tensors)
    for note in mapped.notes:  # its tensors would keep their layout in silence
        warnings.warn(f"{map_label(map)}: {note}", stacklevel=2)
    arrays = {}
    for name, tensor in mapped.tensors.items():
        if not isinstance(tensor, LazyTensor):
            raise InputError("source: digests hold no values to convert")
        arrays[name] = tensor.load().copy()
    return arrays
