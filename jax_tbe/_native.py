"""Loads the compiled back ends and registers their FFI targets with XLA."""

import atexit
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

BACK_ENDS: dict[str, ModuleType] = {}


def _register(platform: str, xla_platform: str, module: ModuleType) -> None:
    BACK_ENDS[platform] = module
    for name, handler in module.targets().items():
        jax.ffi.register_ffi_target(name, handler, platform=xla_platform)


_register("cpu", "cpu", cpu)
try:
    import _jax_tbe_cuda
except ImportError as error:
    _cuda_absence = cpu.CUDA_ABSENCE or f"its CUDA module did not load ({error})"
else:
    _register("cuda", "CUDA", _jax_tbe_cuda)
    _jax_tbe_cuda.set_host_entry(cpu.store.HOST_ENTRY)
    atexit.register(_jax_tbe_cuda.collect_faults)  # Logs a fault of the very last call.


def devices() -> list[Any]:
    """This process's devices that our kernels may have run on."""
    found = list(jax.local_devices())
    if found[0].platform != "cpu":
        with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out.
            found += jax.local_devices(backend="cpu")
    return found


def why_missing(platform: str) -> str:
    """Why `platform` is not in BACK_ENDS, and what to do about it."""
    if platform == "cuda":
        return (
            f"jax_tbe has no kernels for the cuda platform: {_cuda_absence}. With nvcc on PATH, "
            "run `pip install . -Ccmake.define.JAX_TBE_CUDA=ON` in its source directory."
        )
    return (
        f"jax_tbe has no kernels for the {platform} platform. `pip install .` builds those for "
        "the CPU and for CUDA; place the arrays there or set JAX_PLATFORMS=cpu."
    )
