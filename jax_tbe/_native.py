"""Loads the compiled back ends and registers their FFI targets with XLA."""

import contextlib
from types import ModuleType
from typing import Any

import jax

try:
    import _jax_tbe_cpu as cpu
except ModuleNotFoundError as error:
    raise ImportError(
        "jax_tbe's compiled kernels are not installed. Run `pip install .` in its source directory."
    ) from error

__all__ = ["BACK_ENDS", "cpu", "devices", "why_missing"]

BACK_ENDS: dict[str, ModuleType] = {"cpu": cpu}


def devices() -> list[Any]:
    """This process's devices that our kernels may have run on."""
    found = list(jax.local_devices())
    if found[0].platform != "cpu":
        with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out.
            found += jax.local_devices(backend="cpu")
    return found


def why_missing(platform: str) -> str:
    """Why `platform` is not in BACK_ENDS, and what to do about it."""
    return (
        f"jax_tbe has no kernels for the {platform} platform. `pip install .` builds those for "
        "the CPU; place the arrays there or set JAX_PLATFORMS=cpu."
    )


for _name, _handler in cpu.targets().items():
    jax.ffi.register_ffi_target(_name, _handler, platform="cpu")
