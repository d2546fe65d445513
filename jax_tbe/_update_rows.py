"""`update_rows`: refreshing some rows of a serving table."""

import dataclasses
import math
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad
from jax.typing import ArrayLike

from jax_tbe import _checks, _ops
from jax_tbe._bags import Bags
from jax_tbe._checks import describe
from jax_tbe._convert import as_array
from jax_tbe._keys import Keys, as_keys
from jax_tbe._primitive import Aval
from jax_tbe._pruned import PrunedTable
from jax_tbe._quantized import QuantizedTable
from jax_tbe._reading import plan_reading
from jax_tbe._serving import encode
from jax_tbe._storage import AnyTable, stored

Table = TypeVar("Table", bound=AnyTable)


def update_rows(
    table: Table, ids: ArrayLike | Keys, values: ArrayLike, *, skip_bad_ids: bool = False
) -> Table:
    """Replaces some rows of a float, quantized or pruned table, quantizing them if need be.

    This is in place under `jit` with `table` donated. The id -1, and ids that were pruned, are
    passed over; of equal ids, the last wins.

    Args:
      table: the table.
      ids: `[count]` integers, or keys for a table that takes those.
      values: `[count, dim]` numbers.
      skip_bad_ids: pass over ids that are out of range, too.

    Raises:
      BadValueError: in an eager call, for a bad id, or a row with a NaN, an infinity or a value
        too large for the table. Compiled code writes nothing, and records it for `check`.
    """
    shape, storage, (data, *index) = stored("table", table)
    storage.expect_whole_ids("table")
    given = as_keys("ids", ids) if storage.keyed else as_array("ids", ids)
    count = math.prod(given.shape)
    bags = Bags(given, np.array([0, count], np.int32), batch_size=1)
    values = as_array("values", values)
    if _checks.is_real(values.dtype) and values.dtype not in _checks.FLOAT_DTYPES:
        with np.errstate(over="ignore"):  # The infinity is reported below.
            values = values.astype(np.float32)
    if _checks.table_shape("values", values) != (count, shape[1]):
        raise ValueError(f"values: expected shape [{count}, {shape[1]}], got {describe(values)}")
    reading = plan_reading((shape,), bags, None, "none", skip_bad_ids, False, [storage.keyed])
    id_status, rows = _ops.FindRows(shape, storage, reading)(bags.ids, bags.offsets, *index)

    inner: Any = table.rows if isinstance(table, PrunedTable) else table
    # Rows that are passed over may hold anything.
    value_status, encoded = _as_stored(jnp.where((rows >= 0)[:, None], values, 0), inner)
    rows = jnp.where((id_status[0] != 0) | (value_status[0] != 0), np.int32(-1), rows)
    data = _write(jnp.asarray(data), rows, encoded)
    inner = dataclasses.replace(inner, data=data) if isinstance(inner, QuantizedTable) else data
    return dataclasses.replace(table, rows=inner) if isinstance(table, PrunedTable) else inner


def _as_stored(values: jax.Array, table: Any) -> list[jax.Array]:
    """(status, `values` in the table's format)."""
    if isinstance(table, QuantizedTable):
        return encode(values, table.format, table.half_scales)
    dtype = jax.dtypes.canonicalize_dtype(table.dtype)
    # From halfway past the largest value, rounding gives infinity. The test is on the unrounded
    # values, since XLA may skip a rounding that is only read back.
    limits = jnp.finfo(dtype)
    edge = (float(limits.max) + 2.0**limits.maxexp) / 2 if limits.bits < 32 else math.inf
    fits = (jnp.abs(values.astype(jnp.float32)) < edge).all(axis=1, keepdims=True)
    # Only a kernel can record a fault, so the quantizer is shown a NaN for each bad row.
    status, _ = encode(jnp.where(fits, np.float32(0), np.float32(np.nan)), "fp8", False)
    return [status, values.astype(dtype)]


@jax.jit
def _write(data: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    """On a CPU, XLA's scatter needs a slow sort, and widens a whole bfloat16 table."""
    mesh = jax.typeof(data).sharding.mesh
    if mesh.size > 1 or mesh.explicit_axes:
        return _scatter(data, rows, values)
    op = _ops.WriteRows(Aval(data.shape, data.dtype), len(rows))
    return jax.lax.platform_dependent(
        data, rows, values, cpu=lambda *x: op(*x)[1], default=_scatter
    )


def _scatter(data: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    """Passes over -1. A scatter's order among equal rows is not defined, so only the last stays."""
    order = jnp.argsort(rows, stable=True)
    ordered = rows[order]
    written = (ordered != jnp.append(ordered[1:], np.int32(-1))) & (ordered >= 0)
    places = jnp.empty_like(rows).at[order].set(jnp.where(written, ordered, len(data)))
    sharding: Any = jax.typeof(data).sharding  # Explicit axes need to be told that it stays.
    kept = sharding if sharding.mesh.explicit_axes else None
    return data.at[places].set(values, mode="drop", out_sharding=kept)


def _refuse_gradient(*_: Any, **__: Any) -> Any:
    raise TypeError("`update_rows` is for serving, and cannot be differentiated")


ad.primitive_jvps[_ops.WriteRows.primitive] = _refuse_gradient
