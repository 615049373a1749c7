"""What MegEngine does not have. Its optimizers' signatures say the rest."""

from conformance import spec
from conformance.adapter import Unsupported
from conformance.spec import branches_of

from ..graphs import refuse_resumed_dropout
from ..unsupported import STRIDED_LAYOUTS, refuse_features

_NO_BF16 = "MegEngine has no bf16 matrix product"
_NO_CEIL = "MegEngine's pooling has no ceil mode"
_ONE_SCHEDULE = "MegEngine's only schedule is MultiStepLR"

_MISSING = {
    "case.precision=float64": "MegEngine has no float64",
    "case.precision=tf32": "MegEngine has no switch for TF32",
    "case.precision=bf16": _NO_BF16,
    "case.precision=bf16-autocast": _NO_BF16,
    "case.precision=fp16": "MegEngine's optimizers refuse fp16 weights",
    **dict.fromkeys(STRIDED_LAYOUTS, "MegEngine's parameters have no strides of their own"),
    "embedding.sparse": "MegEngine has no sparse gradients",
    "gru": "MegEngine has no GRU",
    "rmsnorm": "MegEngine has no RMSNorm",
    "gelu.tanh": "MegEngine's GELU has no tanh approximation",
    "attention.rotary_base": "MegEngine's attention has no rotary embeddings",
    "attend": "MegEngine has attention only with its projections, as `MultiHeadAttention`",
    "rotary": "MegEngine has no rotary embeddings",
    "experts": "MegEngine has no experts, and no grouped matrix product",
    "dropout.whole_examples": "MegEngine's dropout drops single elements only",
    "crossentropy.z_loss": "MegEngine's cross-entropy has no z-loss",
    "maxpool.ceil_mode": _NO_CEIL,
    "avgpool.ceil_mode": _NO_CEIL,
    "huber": "MegEngine has no Huber loss",
    "crossentropy.class_weights": "MegEngine's cross-entropy has no class weights",
    "warmup": _ONE_SCHEDULE,
    "cosine": _ONE_SCHEDULE,
}


def require_support(case: spec.Case) -> None:
    refuse_features(_MISSING, case)
    refuse_resumed_dropout(case, "MegEngine has no call that saves its generator")
    if case.precision == "fp16-autocast" and (source := _float32_from(case.model, "the input")):
        raise Unsupported(f"MegEngine's autocast leaves {source} in float32, so the output is not float16")


def _float32_from(model: spec.Model, source: str) -> str:
    """What makes the output float32 under autocast, if anything does."""
    for layer in model:
        if branches := branches_of(layer):
            source = next(filter(None, (_float32_from(branch, source) for branch in branches)), "")
        elif isinstance(layer, spec.Conv | spec.ConvTranspose):
            source = "3-D convolution" if len(layer.kernel) == 3 else ""
        elif isinstance(layer, spec.Linear | spec.BatchNorm):
            source = ""
        elif layer.param_shapes():
            source = type(layer).__name__
    return source
