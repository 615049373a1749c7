"""The RMSNorm of Hugging Face's Llama."""

from transformers.models.llama.modeling_llama import LlamaRMSNorm

from conformance import spec
from conformance.adapters.torch import swap

ADAPTER = swap(spec.RMSNorm, lambda features, eps: LlamaRMSNorm(features, eps), name="LlamaRMSNorm")
