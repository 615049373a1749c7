"""Devices, and the switches that JAX keeps for a whole process."""

from collections.abc import Hashable
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.extend.backend import backends

from conformance.adapter import InputError, Unsupported, cache_folder

from ..nvidia import driver_version

Device = Any  # jax.Device is no type to a type checker

_MOST_PROGRAMS = 100
_programs: set[Hashable] = set()


def open_device(device: str) -> str:
    platform, _, index = device.partition(":")
    if platform == "gpu":  # declarations and results need to know which
        raise InputError("to jax, gpu means several platforms; name one, such as cuda or rocm")
    configure(jax_platforms=platform)  # with one platform named, JAX has no other to fall back to
    try:
        found = jax.devices(platform)
    except (RuntimeError, AssertionError) as error:  # JAX asserts when its only platform has no hardware
        raise InputError(f"jax {jax.__version__} finds no {platform} device. {error}".strip()) from None
    if int(index or 0) >= len(found):
        raise InputError(f"jax finds {len(found)} {platform} devices, so there is no {device}")
    configure(
        jax_compilation_cache_dir=str(cache_folder("jax")),
        jax_persistent_cache_min_compile_time_secs=0,  # by default, programs this small are not kept
    )
    kind = "" if platform == "cpu" else str(found[int(index or 0)].device_kind)
    return f"{kind}, driver {driver_version()}" if platform == "cuda" else kind


def require_dtype(device: str, dtype: str) -> None:
    if dtype == "float64" and (words := _refusal_of_float64(find_devices(device, 1)[0])):
        raise Unsupported(f"{device.partition(':')[0]} has no float64: {words}")


@cache
def _refusal_of_float64(device: Device) -> str:
    """Whether it has the type, and never whether it gets it right."""

    def held(dtype: str) -> str:
        x = jax.device_put(np.ones((2, 2), dtype), device)
        return str((x @ x).block_until_ready().dtype)

    with jax.enable_x64(True):
        held("float32")  # a device that cannot do this is broken, which is an error
        try:
            found = held("float64")
        except (TypeError, RuntimeError) as error:
            return str(error).strip().partition("\n")[0]
    return "" if found == "float64" else f"it gives {found} instead"


def find_devices(device: str, count: int) -> list[Device]:
    platform, _, index = device.partition(":")
    if index and count > 1:
        raise Unsupported(f"this mode takes {count} devices, so it runs on {platform}, not on {device} alone")
    found = jax.devices(platform)[int(index or 0) :]
    if len(found) < count:
        raise Unsupported(f"this mode takes {count} devices, and jax finds {len(found)}")
    return found[:count]


def device_name(device: Device) -> str:
    """As `--device` has it. The device's own `platform` is "gpu" for CUDA and ROCm alike."""
    platform = next(name for name, client in backends().items() if device in client.devices())
    return f"{platform}:{jax.devices(platform).index(device)}"


def make_room(program: Hashable) -> None:
    """JAX keeps every compiled program, at megabytes and dozens of memory mappings each."""
    if len(_programs | {program}) > _MOST_PROGRAMS:
        jax.clear_caches()  # type: ignore[no-untyped-call]
        _programs.clear()
    _programs.add(program)


def configure(**options: object) -> None:
    for name, value in options.items():
        jax.config.update(name, value)  # type: ignore[no-untyped-call]
