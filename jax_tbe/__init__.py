"""Table-batched embeddings for JAX."""

from jax_tbe import optim
from jax_tbe._bags import Bags
from jax_tbe._faults import BadValueError, check
from jax_tbe._lookup import lookup
from jax_tbe._sparse_grad import SparseGrad, clip_by_global_norm, global_norm
from jax_tbe._sparse_vjp import sparse_vjp

__all__ = [
    "BadValueError",
    "Bags",
    "SparseGrad",
    "check",
    "clip_by_global_norm",
    "global_norm",
    "lookup",
    "optim",
    "sparse_vjp",
]
