"""What a checkpoint holds beside its models. A name is asked only where the structure cannot tell."""

import re
from collections.abc import Iterable, Mapping

from conformance.tensors.names import ABSOLUTE_PATH
from conformance.tensors.tensor import Shape

_STATISTIC = re.compile(r"(?<![a-z])(?<!log_)(mean|std|var|cov)$")
_MEASURE = re.compile(
    r"(?<![A-Za-z])(m?AP|(?i:loss|losses|metrics|history|acc|accuracy|m?iou|dice|f1|auc|precision|recall"
    r"|(?<=_)scores?|ppl|perplexity|confusion(_matrix)?))[\d\W_]*$"
)
_WITHIN_LOG = re.compile(r"(?<![a-z])(losses|metrics|history)\.")


def is_measure(name: str) -> bool:
    return bool(_MEASURE.search(name))


def is_descriptive(name: str) -> bool:
    """Of the data or of the run, as a mean or a confusion matrix is."""
    return is_measure(name) or bool(_STATISTIC.search(name))


def is_log(name: str, shape: Shape) -> bool:
    """For an array that is no weight. Nothing computes with a log, so it may hold NaN."""
    is_named_so = is_measure(name) or _WITHIN_LOG.search(name)
    return bool(
        ABSOLUTE_PATH.search(name) or (is_named_so and not is_matrix(shape) and not _STATISTIC.search(name))
    )


def is_matrix(shape: Shape) -> bool:
    return sum(size > 1 for size in shape) > 1


def looks_like_weights(shapes: Mapping[str, Shape], model_names: Iterable[str]) -> bool:
    """Tells a layer from statistics and curves: it has a matrix, or a tensor named as the model's are."""
    names = [name for name in shapes if not is_descriptive(name)]
    endings = {name.rpartition(".")[2] for name in names}
    return any(is_matrix(shapes[name]) for name in names) or any(
        name.rpartition(".")[2] in endings for name in model_names
    )
