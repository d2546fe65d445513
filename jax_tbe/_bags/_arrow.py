"""Reads the ids of `Bags` from Arrow columns, with no Python loop over rows."""

from typing import Any

import numpy as np

from jax_tbe import _checks
from jax_tbe._bags._flat import Flat, offsets_of
from jax_tbe._checks import describe
from jax_tbe._convert import as_indices
from jax_tbe._keys import as_keys
from jax_tbe._optional import optional


def flatten_arrow(columns: Any, weights: Any, keys: bool) -> Flat:
    """See `Bags.from_arrow`."""
    weights, columns = _in_order_of(columns, weights), _columns(columns)
    _checks.integer("len(columns)", len(columns), 1, _checks.MAX_TABLES)
    weight_columns = [None] * len(columns) if weights is None else _columns(weights)
    if len(weight_columns) != len(columns):
        raise ValueError(
            f"weights: expected one entry for each of {len(columns)} columns, "
            f"got {len(weight_columns)}"
        )
    all_ids, all_lengths, all_weights = [], [], []
    for f, (column, weight_column) in enumerate(zip(columns, weight_columns, strict=True)):
        name = f"columns[{f}]"
        lengths, ids, real = _read(name, column, floats=False)
        if weight_column is not None:
            all_weights.append(_weights(f"weights[{f}]", weight_column, lengths, real))
        elif weights is not None:
            all_weights.append(np.ones(len(ids), np.float32))
        if real is not None:
            before = np.concatenate([[0], np.cumsum(real)])
            lengths = np.diff(before[np.cumsum(lengths)], prepend=0)
        all_ids.append(as_keys(name, ids).words if keys else as_indices(name, ids))
        all_lengths.append(lengths)
    ids = np.concatenate(all_ids)
    return Flat(
        ids,
        offsets_of(np.concatenate(all_lengths), len(ids)),
        None if weights is None else np.concatenate(all_weights),
        tuple(map(len, all_lengths)),
    )


def _pyarrow() -> Any:
    return optional("pyarrow.compute", "pyarrow", "reading Arrow columns")


def _in_order_of(columns: Any, weights: Any) -> Any:
    """Columns of weights that have the names of the ids' columns go by those names."""
    names, own = (getattr(x, "column_names", []) for x in (columns, weights))
    return weights.select(names) if own != names and sorted(own) == sorted(set(names)) else weights


def _columns(value: Any) -> list[Any]:
    pa = _pyarrow()
    if isinstance(value, pa.Table | pa.RecordBatch):
        return value.columns
    return list(value) if isinstance(value, list | tuple) else [value]


def _read(name: str, column: Any, floats: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Each row's length, the values that are not null, and where those are if any is null."""
    pa = _pyarrow()
    if not isinstance(column, pa.Array | pa.ChunkedArray):
        raise TypeError(f"{name}: expected a pyarrow array, got {describe(column)}")
    if pa.types.is_dictionary(column.type):  # Arrow cannot cast a dictionary of lists.
        chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
        column = pa.chunked_array([x.dictionary_decode() for x in chunks], column.type.value_type)
    values, lengths = column, np.ones(len(column), np.int32)
    if hasattr(column.type, "value_field"):  # Any of the five kinds of list.
        values = pa.compute.list_flatten(column)
        lengths = pa.compute.list_value_length(column)
        lengths = np.asarray(lengths.fill_null(0) if lengths.null_count else lengths)
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    elif pa.types.is_null(values.type):  # What Arrow infers for a column with no ids at all.
        values = values.cast(pa.int32())
    if not (pa.types.is_integer(values.type) or (floats and pa.types.is_floating(values.type))):
        what = "numbers" if floats else "integers"
        raise TypeError(f"{name}: expected {what} or lists of them, got {column.type}")
    if not values.null_count:
        return lengths, np.asarray(values), None
    return lengths, np.asarray(values.drop_null()), np.asarray(values.is_valid())


def _weights(name: str, column: Any, lengths: np.ndarray, real: np.ndarray | None) -> np.ndarray:
    """The weights of the ids that are not null."""
    own_lengths, values, present = _read(name, column, floats=True)
    if len(own_lengths) != len(lengths):
        raise ValueError(f"{name}: expected {len(lengths)} rows, got {len(own_lengths)}")
    if (differs := own_lengths != lengths).any():
        row = int(differs.argmax())
        raise ValueError(
            f"{name}: expected {lengths[row]} weights in row {row}, got {own_lengths[row]}"
        )
    if present is not None:
        if (missing := ~present if real is None else real & ~present).any():
            row = int(np.searchsorted(np.cumsum(lengths), missing.argmax(), side="right"))
            raise ValueError(f"{name}: expected a weight for every id, got null in row {row}")
        real = None if real is None else real[present]
    return (values if real is None else values[real]).astype(np.float32, copy=False)
