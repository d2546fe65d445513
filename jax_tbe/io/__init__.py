"""The rows of FBGEMM and torch, torch's tensors, and safetensors files.

Everything here runs on the host, outside `jit`. Nothing is requantized: a conversion is exact, or
it is refused.
"""

from jax_tbe.io._files import load, save
from jax_tbe.io._rows import from_fused_rows, from_tbe_rows, to_fused_rows, to_tbe_rows
from jax_tbe.io._torch import from_keyed_jagged, from_torch

__all__ = [
    "from_fused_rows",
    "from_keyed_jagged",
    "from_tbe_rows",
    "from_torch",
    "load",
    "save",
    "to_fused_rows",
    "to_tbe_rows",
]
