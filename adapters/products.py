"""Which cases multiply matrices, and so depend on a device's precision for that."""

from conformance import spec
from conformance.adapter import Unsupported
from conformance.spec import Case, all_layers

CONVOLUTIONS = (spec.Conv, spec.ConvTranspose)
_WITH_PRODUCTS = (spec.Linear, spec.Attention, spec.Attend, spec.Experts, spec.LSTM, spec.GRU, *CONVOLUTIONS)

# The cases of the mode `tf32`: those in float32 with sizes that tensor cores take.
FOR_TENSOR_CORES = (
    "kernel/tensor-cores-float32",
    "kernel/conv-float32",
    "kernel/efficient-attention-float32",
)


def has_layer(case: Case, kinds: tuple[type, ...]) -> bool:
    return any(isinstance(getattr(layer, "join", layer), kinds) for layer in all_layers(case.model))


def has_products(case: Case) -> bool:
    return has_layer(case, _WITH_PRODUCTS) or not spec.features(case).isdisjoint(("muon", "adafactor"))


def require_float32_products(case: Case) -> None:
    if case.precision != "float32" or not has_products(case):
        raise Unsupported("the case has no products in float32, which is all that this mode is about")
