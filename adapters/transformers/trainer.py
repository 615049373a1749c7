"""One of transformers' models, with its own loss, in place of the PyTorch adapter's network."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from conformance import spec
from conformance.spec import Case

from ..helpers import refusals
from ..torch.abilities import require_abilities
from ..torch.arithmetic import weight_dtype
from ..torch.dropout import Dropout
from ..torch.execution import Execution
from ..torch.model import Network, Tensors
from ..torch.trainer import TorchTrainer
from .families import family
from .modes import Way
from .recognition import Decoder


class TransformersTrainer(TorchTrainer):
    def __init__(self, case: Case, decoder: Decoder, way: Way, device: str) -> None:
        require_abilities(case, device)
        self.causal_lm = lm = CausalLM(case, decoder, way)
        execution = Execution(lm, objective=lambda _, __, batch: lm.logits_and_loss(batch), signs=way.signs)
        super().__init__(case, lambda *_: execution, device)

    def _build_network(self) -> tuple[Network, dict[str, str]]:
        return self.causal_lm, self.causal_lm.paths


class CausalLM(Network):
    """Its `layers` are only the dropouts, which is where the loop looks for masks."""

    def __init__(self, case: Case, decoder: Decoder, way: Way) -> None:
        super().__init__(())
        model_type, arguments = family(decoder.sizes)
        config = AutoConfig.for_model(model_type, **arguments)
        model: Any = AutoModelForCausalLM.from_config(config, dtype=weight_dtype(case), **way.options)
        if way.checkpointed:
            model.activation_checkpointing_enable()
        self.model = self._with_lora(model, decoder) if decoder.adapted else model
        prefix = next(path for path, module in self.named_modules() if module is model)
        self.paths = {name: f"{prefix}.{path}" for name, path in decoder.paths.items()}
        ignored = getattr(case.loss, "ignore_index", None)
        self.options = {} if ignored in (None, -100) else {"ignore_index": ignored}

    def _with_lora(self, model: Any, decoder: Decoder) -> Any:
        from peft import LoraConfig, get_peft_model

        settings: dict[str, Any] = next(iter(decoder.adapted.values())).config()
        config = LoraConfig(task_type="CAUSAL_LM", target_modules=list(decoder.adapted), **settings)
        adapted = get_peft_model(
            model, config, autocast_adapter_dtype=False
        )  # a case's weights have one dtype
        for path, lora in decoder.adapted.items():
            if lora.dropout:
                held = model.get_submodule(path).lora_dropout
                held["default"] = _Watched(lora.dropout, held["default"])
                self.specs += (lora.dropout,)
                self.layers.append(held["default"])
        return adapted

    def to(self, device: torch.device, _: torch.dtype) -> "CausalLM":  # type: ignore[override]
        """`from_config` has set the dtype. Setting it here would round the rotary frequencies too."""
        return super().to(device)

    @refusals("strides should be multiple of 16 bytes")  # of `grouped_mm`
    def logits_and_loss(self, batch: Tensors) -> tuple[Tensor, Tensor]:
        """A case's labels are shifted already. `Trainer` turns the cache off too, and packing needs that."""
        packing = {"position_ids": _positions(batch["documents"])} if "documents" in batch else {}
        labels = {"labels": batch["target"], "shift_labels": batch["target"]}
        result = self.model(input_ids=batch["input"], use_cache=False, **labels, **packing, **self.options)
        return result.logits, result.loss


class _Watched(Dropout):
    """PEFT's own dropout, and the mask that it drew."""

    def __init__(self, layer: spec.Dropout, module: nn.Module) -> None:
        super().__init__(layer)
        self.module = module

    def drop(self, x: Tensor) -> Tensor:
        output: Tensor = self.module(x)
        return output


def _positions(documents: Tensor) -> Tensor:
    """They start from 0 in each document, which is how transformers finds where one begins."""
    return torch.arange(documents.shape[1], device=documents.device) - torch.searchsorted(
        documents, documents
    )
