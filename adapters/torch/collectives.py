"""Which backend carries a device's tensors between ranks. Plain data, so it needs no device to be tested."""

from typing import NamedTuple

# gloo takes a GPU's tensors through host memory for all-reduce, broadcast, all-gather and reduce-scatter,
# which is all that these modes need. The others gather DTensors, by a coalesced all-gather that has no
# such path and crashes: https://github.com/pytorch/pytorch/issues/152645
ON_GLOO = ("ddp", "ddp_own_buffers", "ddp_sync_bn", "zero", "fsdp")


class Accelerator(NamedTuple):
    """What one machine has."""

    kind: str  # such as "cuda"
    devices: int
    backends: tuple[str, ...]  # that take its tensors, its own first


def backend_for(accelerator: Accelerator, ranks: int) -> str | None:
    """Only gloo lets ranks share a device."""
    usable = (each for each in accelerator.backends if ranks <= accelerator.devices or each == "gloo")
    return next(usable, None)


def refusal(accelerator: Accelerator, ranks: int, mode: str, device: str) -> str | None:
    """Why that many ranks of one machine cannot run the mode on the device."""
    kind, count, backends = accelerator
    backend = backend_for(accelerator, ranks)
    if not backends:
        return f"torch.distributed has no backend for {kind}"
    if backend is None:
        return f"{backends[0]} needs a device for each of {ranks} ranks, and this machine has {count}"
    if backend == "gloo" and mode not in ON_GLOO:
        return (
            f"{ranks} ranks on {count} {kind} device{'s' * (count > 1)} have to use gloo, "
            "which cannot gather a DTensor there"
        )
    if backend != "gloo" and ranks > 1 and device != kind:
        return f"{backend} needs a device for each rank, so the device must be {kind}, not {device}"
    return None
