"""The strategy that fuses the last layer with the loss, and never holds all the logits for its gradient."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from conformance import spec
from conformance.adapter import Unsupported
from conformance.spec import Case

from ..chunks import chunk_size, require_head
from .arithmetic import weight_dtype
from .evidence import Evidence
from .execution import Execution, Loss, Model
from .losses import weights_and_ignored
from .model import Network, Tensors


def chunked_loss(network: Network, case: Case) -> Execution:
    require_head(case)
    assert isinstance(case.loss, spec.CrossEntropy)
    if not hasattr(functional, "linear_cross_entropy"):
        raise Unsupported(f"torch {torch.__version__} has no linear_cross_entropy")
    if case.loss.label_smoothing or case.loss.z_loss:
        raise Unsupported("linear_cross_entropy has no z-loss, and does not chunk a smoothed loss")
    body, head = Network(()), network.layers[-1]
    body.layers.extend(network.layers[:-1])
    assert isinstance(head, nn.Linear)
    class_weights, ignored = weights_and_ignored(case.loss, network.device, weight_dtype(case))
    chunks: dict[int, int] = {}  # the size for each number of tokens

    def objective(model: Model, _: Loss, batch: Tensors) -> tuple[Tensor, Tensor]:
        hidden, labels = model(batch["input"], batch), batch["target"].flatten()
        chunks[len(labels)] = chunk_size(len(labels))
        loss = functional.linear_cross_entropy(
            hidden.flatten(0, -2),
            head.weight,
            labels,
            linear_bias=head.bias,
            weight=class_weights,
            ignore_index=ignored,
            options=nn.LinearCrossEntropyOptions(batch_chunk_size=chunks[len(labels)]),
        )
        with torch.no_grad():
            return head(hidden), loss

    def sizes(_: object) -> Evidence:
        return Evidence(True, ", ".join(f"{n} tokens in chunks of {size}" for n, size in chunks.items()))

    return Execution(body, objective, signs={"forward": ("*linear_cross_entropy*chunked",)}, inspect=sizes)
