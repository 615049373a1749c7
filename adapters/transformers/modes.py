"""The implementations that transformers lets its users choose, and how the profiler tells them apart."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

_SDPA, _GROUPED, _BATCHED = "aten::scaled_dot_product_attention", "aten::_grouped_mm", "aten::bmm"
_DECODERS = ("llama/*", "packing/*", "lora/*", "experts/*")


class Way(NamedTuple):
    options: Mapping[str, str]  # of `from_config`
    signs: Mapping[Literal["forward", "backward", "update"], tuple[str, ...]]
    sample: tuple[str, ...] = _DECODERS
    checkpointed: bool = False


def _experts(implementation: str, *signs: str) -> Way:
    return Way({"experts_implementation": implementation}, {"forward": signs}, ("experts/*",))


MODES = {
    "sdpa": Way({}, {"forward": (_SDPA,)}, ("*",)),
    "eager_attention": Way({"attn_implementation": "eager"}, {"forward": (_BATCHED, f"!{_SDPA}")}),
    "eager_experts": _experts("eager", "aten::index_add_", f"!{_GROUPED}"),
    "grouped_experts": _experts("grouped_mm", _GROUPED),
    "batched_experts": _experts("batched_mm", _BATCHED, f"!{_GROUPED}", "!aten::index_add_"),
    "checkpointed": Way({}, {"backward": (_SDPA,)}, checkpointed=True),
}
