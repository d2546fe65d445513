"""Tables to and from the rows of FBGEMM and torch, and safetensors files.

Everything here runs on the host, outside `jit`. Nothing is requantized: a conversion is exact, or
it is refused.
"""

from jax_tbe.io._files import load, save
from jax_tbe.io._rows import from_fused_rows, from_tbe_rows, to_fused_rows, to_tbe_rows

__all__ = ["from_fused_rows", "from_tbe_rows", "load", "save", "to_fused_rows", "to_tbe_rows"]
