"""Making serving tables, reading them back, and refreshing their rows."""

import dataclasses
import math
from typing import Any, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad
from jax.typing import ArrayLike, DTypeLike

from jax_tbe import _checks, _ops
from jax_tbe._bags import Bags
from jax_tbe._checks import AnyArray, describe
from jax_tbe._convert import as_array
from jax_tbe._keys import Keys, as_keys
from jax_tbe._lookup import lookup
from jax_tbe._pruned import PrunedTable
from jax_tbe._quantized import FormatName, QuantizedTable, row_format
from jax_tbe._reading import plan_reading
from jax_tbe._storage import AnyTable, stored

Table = TypeVar("Table", bound=AnyTable)

_SLICE_ELEMENTS = 1 << 23


@overload
def quantize(
    table: AnyArray, format: FormatName, *, half_scales: bool = False
) -> QuantizedTable: ...
@overload
def quantize(
    table: PrunedTable, format: FormatName, *, half_scales: bool = False
) -> PrunedTable: ...
def quantize(
    table: AnyArray | PrunedTable, format: FormatName, *, half_scales: bool = False
) -> QuantizedTable | PrunedTable:
    """Quantizes each row on its own, with no second float copy of the table.

    The integer formats give the codes, scales and biases of FBGEMM and torch; docs/serving.md has
    the formulas.

    Args:
      table: a `[rows, dim]` float array. A NumPy array, mapped or not, is read a slice at a time.
        A `PrunedTable` of float rows stays one, with the same map.
      format: "int8", "int4", "int2" or "fp8".
      half_scales: for int8, round each scale and bias to float16, as FBGEMM's TBE rows need.

    Raises:
      BadValueError: in an eager call, for a row with a NaN or an infinity, or whose scale or bias
        overflows. Compiled code makes that row NaN and records it for `check`.
    """
    rows = table.rows if isinstance(table, PrunedTable) else table
    if isinstance(rows, QuantizedTable):
        raise TypeError(
            f"table: expected float rows, got {rows.format} ones. Dequantize them first"
        )
    if isinstance(table, PrunedTable):
        return dataclasses.replace(table, rows=quantize(rows, format, half_scales=half_scales))
    _checks.table_shape("table", table)
    return quantize_slices(table, format, half_scales)


def quantize_slices(table: Any, format: FormatName, half_scales: bool) -> QuantizedTable:
    """`quantize`, for anything that gives float rows when it is sliced."""
    (rows, dim), layout = table.shape, row_format(format)
    if half_scales and format != "int8":
        raise ValueError(f"half_scales: expected False for {format}; it applies only to int8")
    step = max(_SLICE_ELEMENTS // dim, 1)
    data: AnyArray
    if isinstance(table, jax.Array) or rows <= step:
        _, data = _encode(table if isinstance(table, jax.Array) else table[:], format, half_scales)
    else:
        data = np.empty((rows, layout.row_bytes(dim)), np.uint8)
        with jax.ensure_compile_time_eval():
            for first in range(0, rows, step):
                part = table[first : first + step]
                data[first : first + step] = _encode(part, format, half_scales, first)[1]
    return QuantizedTable(jnp.asarray(data), format, dim, bool(half_scales))


def _encode(rows: AnyArray, format: str, half_scales: bool, first_row: int = 0) -> list[jax.Array]:
    count, dim = rows.shape
    op = _ops.Quantize((count, dim), row_format(format), bool(half_scales))
    return op(rows, np.int32(first_row))


def dequantize(table: QuantizedTable, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """The `[rows, dim]` float table that `table` stands for."""
    if not isinstance(table, QuantizedTable):
        raise TypeError(f"table: expected a QuantizedTable, got {describe(table)}")
    rows = table.shape[0]
    bags = Bags(jnp.arange(rows, dtype=jnp.int32), np.array([0, rows], np.int32), batch_size=1)
    return lookup([table], bags, pooling="none", out_dtype=_checks.float_dtype("dtype", dtype))


def update_rows(table: Table, ids: ArrayLike | Keys, values: ArrayLike) -> Table:
    """Replaces some rows of a float, quantized or pruned table, quantizing them if need be.

    This is in place under `jit` with `table` donated. The id -1, and ids that were pruned, are
    passed over; of equal ids, the last wins. With a bad id, or a row that cannot be quantized,
    nothing is written: an eager call raises `BadValueError`, and compiled code records it.

    Args:
      table: the table.
      ids: `[count]` integers, or keys for a table that takes those.
      values: `[count, dim]` numbers.
    """
    shape, storage, (data, *index) = stored("table", table)
    given = as_keys("ids", ids) if storage.keyed else as_array("ids", ids)
    count = math.prod(given.shape)
    bags = Bags(given, np.array([0, count], np.int32), batch_size=1)
    values = as_array("values", values)
    if _checks.is_real(values.dtype) and values.dtype not in _checks.FLOAT_DTYPES:
        values = values.astype(np.float32)
    if _checks.table_shape("values", values) != (count, shape[1]):
        raise ValueError(f"values: expected shape [{count}, {shape[1]}], got {describe(values)}")
    reading = plan_reading((shape,), bags, None, "none", False, False, [storage.keyed])
    status, rows = _ops.FindRows(shape, storage, reading)(bags.ids, bags.offsets, *index)
    spoilt = status[0] != 0

    inner: Any = table.rows if isinstance(table, PrunedTable) else table
    if isinstance(inner, QuantizedTable):
        # Rows that are passed over may hold anything.
        values = jnp.where((rows >= 0)[:, None], values, 0)
        status, encoded = _encode(values, inner.format, inner.half_scales)
        spoilt |= status[0] != 0
    else:
        encoded = jnp.asarray(values).astype(jax.dtypes.canonicalize_dtype(data.dtype))

    # A scatter's order among equal rows is not defined, so all but the last are dropped.
    order = jnp.argsort(rows, stable=True)
    ordered = rows[order]
    written = (ordered != jnp.append(ordered[1:], np.int32(-1))) & (ordered >= 0) & ~spoilt
    data = (
        jnp.asarray(data).at[jnp.where(written, ordered, shape[0])].set(encoded[order], mode="drop")
    )
    inner = dataclasses.replace(inner, data=data) if isinstance(inner, QuantizedTable) else data
    return dataclasses.replace(table, rows=inner) if isinstance(table, PrunedTable) else inner


def _refuse_gradient(*_: Any, **__: Any) -> Any:
    raise TypeError(
        "table: a quantized table has no gradient, so `quantize` cannot be differentiated"
    )


ad.primitive_jvps[_ops.Quantize.primitive] = _refuse_gradient
