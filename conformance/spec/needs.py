"""What an adapter has to translate to run a case."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from conformance.spec.base import changed_arguments, kind, parts, traits_of
from conformance.spec.case import Case

# These shape the numbers that a trainer is given, or repeat what the label of a part says.
_NO_CONCERN = {
    "case", "case.clip", "case.ema", "case.groups", "case.injections", "case.kernel", "case.resume",
    "case.scaler", "case.schedule", "case.seed", "case.start", "case.steps", "data", "data.mean",
    "data.scale", "data.whole_numbers", "injection.value", "start", "start.gradient_scale",
    "start.steps_done", "start.weight_scale", "case.long_sums", "case.thin_images",
}  # fmt: skip
_NAMES = {"linear.tied_to"}  # their values are no choices

_WITH_ANY_ARGUMENTS = """
    linear conv convtranspose embeddingbags positions attention lstm gru batchnorm layernorm rmsnorm
    groupnorm maxpool avgpool adaptiveavgpool relu leakyrelu gelu silu tanh sigmoid flatten residual unused
    mse bcewithlogits huber sgd adam adamw adamax nadam radam adagrad rowwiseadagrad adadelta rmsprop rprop
    asgd adafactor ademamix lamb lion muon sparseadam stepdecay cosine clipnorm clipvalue lossscaler
    injection resume
""".split()  # noqa: SIM905
CHAINS = (
    *(f"{kind}{arguments}" for kind in _WITH_ANY_ARGUMENTS for arguments in ("", ".*")),
    "case.frozen", "case.layout=*", "case.precision=*", "case.skip_nonfinite", "data.micro_batches", "group",
    "warmup", "crossentropy", "crossentropy.class_weights", "crossentropy.ignore_index",
    "crossentropy.label_smoothing", "table", "table.distinct_bags", "table.longest", "table.pooling=mean",
    "table.pooling=weighted", "embedding", "embedding.sparse",
)  # fmt: skip
"""What an adapter is given unless it says otherwise. It never grows, so no upgrade hands one a surprise."""


def needs(case: Case) -> frozenset[str]:
    """Each kind of part, and each argument off its default: `sgd`, `sgd.nesterov`, `case.precision=bf16`."""
    labels = set()
    for part in parts(case):
        labels |= {kind(part), *traits_of(part)}
        for label, value in changed_arguments(part).items():
            is_choice = isinstance(value, str) and label not in _NAMES | _NO_CONCERN
            labels.add(f"{label}={value}" if is_choice else label)
    return frozenset(labels - _NO_CONCERN)


def unmet(case: Case, supports: Sequence[str]) -> tuple[str, ...]:
    return tuple(
        sorted(need for need in needs(case) if not any(fnmatchcase(need, glob) for glob in supports))
    )
