"""Devices, and the switches that JAX keeps for a whole process."""

import os
from collections.abc import Hashable
from typing import Any

import jax

from conformance.adapter import InputError, Unsupported, cache_folder

from ..nvidia import driver_version

Device = Any  # jax.Device is no type to a type checker

_MOST_PROGRAMS = 100
_programs: set[Hashable] = set()


def open_device(device: str) -> str:
    platform, _, index = device.partition(":")
    if platform not in ("cpu", "cuda"):
        raise InputError(f"the jax backend runs on cpu and cuda, not on {device}")
    configure(jax_platforms=platform)  # with one platform named, JAX has no other to fall back to
    if platform == "cuda":
        os.environ["XLA_FLAGS"] = f"--xla_gpu_deterministic_ops=true {os.environ.get('XLA_FLAGS', '')}"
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
    return "" if platform == "cpu" else f"{found[int(index or 0)].device_kind}, driver {driver_version()}"


def find_devices(device: str, count: int) -> list[Device]:
    platform, _, index = device.partition(":")
    if index and count > 1:
        raise Unsupported(f"this mode takes {count} devices, so it runs on {platform}, not on {device} alone")
    found = jax.devices(platform)[int(index or 0) :]
    if len(found) < count:
        raise Unsupported(f"this mode takes {count} devices, and jax finds {len(found)}")
    return found[:count]


def device_name(device: Device) -> str:
    return f"{'cuda' if device.platform == 'gpu' else device.platform}:{device.id}"


def make_room(program: Hashable) -> None:
    """JAX keeps every compiled program, at megabytes and dozens of memory mappings each."""
    if len(_programs | {program}) > _MOST_PROGRAMS:
        jax.clear_caches()  # type: ignore[no-untyped-call]
        _programs.clear()
    _programs.add(program)


def configure(**options: object) -> None:
    for name, value in options.items():
        jax.config.update(name, value)  # type: ignore[no-untyped-call]
