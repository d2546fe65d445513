"""Embedding tables in Flax NNX models. `import jax_tbe` does not import this, or Flax."""

from jax_tbe.nnx._embeddings import Embeddings, Table, TableParam
from jax_tbe.nnx._gradients import Grads, grad, value_and_grad
from jax_tbe.nnx._optimizer import Optimizer
from jax_tbe.nnx._step import jit_step

__all__ = [
    "Embeddings",
    "Grads",
    "Optimizer",
    "Table",
    "TableParam",
    "grad",
    "jit_step",
    "value_and_grad",
]
