"""What MegEngine does not have. Its optimizers' signatures say the rest."""

_DENSE = "MegEngine's parameters have no strides of their own"
_NO_BF16 = "MegEngine has no bf16 matrix product"
_NO_CEIL = "MegEngine's pooling has no ceil mode"
_ONE_SCHEDULE = "MegEngine's only schedule is MultiStepLR"

LACKS = {
    "case.precision=float64": "MegEngine has no float64",
    "case.precision=tf32": "MegEngine has no switch for TF32",
    "case.precision=bf16": _NO_BF16,
    "case.precision=bf16-autocast": _NO_BF16,
    "case.precision=fp16": "MegEngine's optimizers refuse fp16 weights",
    "case.layout=transposed": _DENSE,
    "case.layout=strided": _DENSE,
    "resume.layout=transposed": _DENSE,
    "resume.layout=strided": _DENSE,
    "embedding.sparse": "MegEngine has no sparse gradients",
    "gru": "MegEngine has no GRU",
    "rmsnorm": "MegEngine has no RMSNorm",
    "gelu.tanh": "MegEngine's GELU has no tanh approximation",
    "attention.rotary_base": "MegEngine's attention has no rotary embeddings",
    "maxpool.ceil_mode": _NO_CEIL,
    "avgpool.ceil_mode": _NO_CEIL,
    "huber": "MegEngine has no Huber loss",
    "crossentropy.class_weights": "MegEngine's cross-entropy has no class weights",
    "warmup": _ONE_SCHEDULE,
    "cosine": _ONE_SCHEDULE,
}
