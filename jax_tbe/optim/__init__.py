"""Sparse optimizers, fused with the backward pass.

Each updates only the rows that were looked up, once, from the sum of their gradients. Other rows
and their state never change: there is no decay or momentum between a row's appearances.
"""

from jax_tbe.optim._optimizer import Optimizer, State, per_table
from jax_tbe.optim._rules import (
    adagrad,
    adam,
    ftrl,
    lamb,
    lars,
    partial_rowwise_adam,
    partial_rowwise_lamb,
    rowwise_adagrad,
    sgd,
)

__all__ = [
    "Optimizer",
    "State",
    "adagrad",
    "adam",
    "ftrl",
    "lamb",
    "lars",
    "partial_rowwise_adam",
    "partial_rowwise_lamb",
    "per_table",
    "rowwise_adagrad",
    "sgd",
]
