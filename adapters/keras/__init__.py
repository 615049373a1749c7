"""Keras, on JAX or on PyTorch. The frameworks load only in the worker."""

import os
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from conformance.adapter import CHAINS, Adapter, InputError, Mode, Trainer
from conformance.spec import Case

from ..graphs import GRAPHS

_REMEDIED_SAMPLE = ("loss/*weight*", "accumulate/clipped-*", "*-autocast/gpt")


def _build(case: Case, mode: str, device: str) -> Trainer:
    from .trainer import KerasTrainer

    return KerasTrainer(case, remedied=mode == "remedied")


def _open_device(backend: str, device: str) -> str:
    if device != "cpu":
        raise InputError(f"the keras_{backend} backend runs on cpu only, not on {device}")
    if backend == "jax":
        from ..jax.device import open_device

        open_device(device)
    import keras

    if keras.backend.backend() != backend:
        raise InputError(f"Keras was loaded on {keras.backend.backend()}, so it cannot run on {backend}")
    return ""


def _on(backend: str, mode: str, **environment: str) -> Adapter:
    environment["KERAS_BACKEND"] = backend
    return Adapter(
        name=f"keras_{backend}",
        build=_build,
        supports=(*CHAINS, *GRAPHS),
        open_device=partial(_open_device, backend),
        packages=("keras>=3.15.1", backend),
        modes=(Mode(mode, environment), Mode("remedied", environment, sample=_REMEDIED_SAMPLE)),
        declarations=Path(__file__).with_name("declarations.toml"),
    )


ON_JAX = _on("jax", "jit", JAX_DISABLE_JIT="0")
ON_TORCH = _on("torch", "eager", KERAS_TORCH_DEVICE="cpu")


def _chosen() -> Adapter:
    adapters = {"jax": ON_JAX, "torch": ON_TORCH}
    backend = os.environ.get("KERAS_BACKEND") or next(filter(find_spec, adapters), "jax")

    # Not raised here, since listing the backends loads them all.
    def refuse(*_: object) -> NoReturn:
        raise InputError(f"KERAS_BACKEND is {backend}, but the adapter runs Keras on jax or torch only")

    return adapters.get(backend) or Adapter(name="keras", build=refuse, open_device=refuse)


ADAPTER = _chosen()
