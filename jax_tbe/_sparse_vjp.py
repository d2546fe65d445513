"""`sparse_vjp`: a lookup whose gradient stays as small as the batch."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_tbe import _checks, _ops
from jax_tbe._bags import Bags
from jax_tbe._checks import AnyArray, describe
from jax_tbe._reading import Pooling, Term, bag_operands, plan_reading, term_operands
from jax_tbe._sparse_grad import SparseGrad
from jax_tbe._storage import Storage


def sparse_vjp(
    tables: Sequence[AnyArray],
    bags: Bags,
    *,
    feature_tables: Sequence[int] | None = None,
    pooling: Pooling = "sum",
    out_dtype: DTypeLike = jnp.float32,
    skip_bad_ids: bool = False,
    per_feature: bool = False,
    weights_grad: bool = False,
) -> tuple[Any, Callable[[Any], Any]]:
    """`lookup`, and a function from its output's gradient to the tables' `SparseGrad`.

    The arguments are those of `lookup`, and:

    Args:
      weights_grad: make the pullback return `(SparseGrad, gradient of bags.weights)`.

    Returns:
      `(output, pullback)`. The pullback is a pytree, and may be called any number of times.
    """
    shapes = _checks.table_shapes(tables)
    reading = plan_reading(shapes, bags, feature_tables, pooling, skip_bad_ids, per_feature)
    if weights_grad and not reading.weighted:
        raise ValueError("bags: expected weights with weights_grad=True, got none")
    dtype = _checks.float_dtype("out_dtype", out_dtype)
    op = _ops.Lookup(shapes, (Storage(),) * len(shapes), reading, dtype, winners=pooling == "max")
    arrays = bag_operands(bags)
    status, output, *winners = op(*arrays, *tables)
    pullback = _Pullback(
        op, arrays, winners[0] if winners else None, status, list(tables) if weights_grad else None
    )
    return reading.unflatten(shapes, output), pullback


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Pullback:
    op: _ops.Lookup = dataclasses.field(metadata={"static": True})
    bags: list[jax.Array]
    winners: jax.Array | None
    status: jax.Array
    tables: list[AnyArray] | None  # Kept only for the gradient of the weights.

    def __call__(self, cotangent: Any) -> SparseGrad | tuple[SparseGrad, jax.Array]:
        shapes, reading = self.op.shapes, self.op.reading
        term = Term.of(reading, self.bags, self._flatten(cotangent), self.winners, self.status)
        if self.tables is None:
            return SparseGrad.of_terms(shapes, [term])
        status, d_weights = _ops.WeightGrad(shapes, reading)(
            *term_operands(shapes, [term]), *self.tables
        )
        return SparseGrad.of_terms(shapes, [dataclasses.replace(term, after=status)]), d_weights

    def _flatten(self, cotangent: Any) -> jax.Array:
        shapes, reading = self.op.shapes, self.op.reading
        if not reading.per_feature:
            return _checked("cotangent", cotangent, reading.output_shape(shapes))
        blocks = reading.blocks(shapes)
        if not isinstance(cotangent, list | tuple) or len(cotangent) != len(blocks):
            raise TypeError(
                f"cotangent: expected one array for each of {len(blocks)} features, "
                f"got {describe(cotangent)}"
            )
        parts = [_checked(f"cotangent[{f}]", cotangent[f], block) for f, block in enumerate(blocks)]
        return jnp.concatenate([part.astype(jnp.float32).ravel() for part in parts])


def _checked(name: str, array: Any, shape: tuple[int, ...]) -> jax.Array:
    if not isinstance(array, jax.Array | np.ndarray) or not jnp.issubdtype(
        array.dtype, jnp.floating
    ):
        raise TypeError(f"{name}: expected a float array, got {describe(array)}")
    if array.shape != shape:
        raise ValueError(
            f"{name}: expected the output's shape, {list(shape)}, got {describe(array)}"
        )
    return jnp.asarray(array, array.dtype if array.dtype in _checks.FLOAT_DTYPES else jnp.float32)
