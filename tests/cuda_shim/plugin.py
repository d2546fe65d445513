"""A pytest plugin that puts the emulated CUDA handlers in the place of the CPU's."""

import sys

import _jax_tbe_cpu
import _jax_tbe_cuda_shim

assert "jax_tbe" not in sys.modules, "the CPU's targets are registered already"
_jax_tbe_cpu.targets = (_jax_tbe_cpu.targets() | _jax_tbe_cuda_shim.targets()).copy
_jax_tbe_cuda_shim.set_host_entry(_jax_tbe_cpu.store.HOST_ENTRY)
_jax_tbe_cpu.take_fault = _jax_tbe_cuda_shim.take_fault
