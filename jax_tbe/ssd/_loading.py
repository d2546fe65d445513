"""Writes exported rows into a store, a slice at a time."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_tbe._checks import describe, is_real
from jax_tbe.ssd._engine import as_parts
from jax_tbe.ssd._table import Layout

_SLICE_BYTES = 32 << 20


def checked_arrays(
    name: str, layout: Layout, rows: int, weights: Any, state: Mapping[str, Any] | None
) -> list[Any]:
    """The weights and any state, once their shapes are seen to fit. None is read."""
    named = {f"weights{name}": weights}
    if state is not None:
        slots = [slot for slot, _ in layout.slots]
        if not isinstance(state, Mapping) or set(state) != set(slots):
            got = list(state) if isinstance(state, Mapping) else describe(state)
            raise ValueError(f"state{name}: expected a dict of {slots}, got {got}")
        named |= {f"state{name}[{slot!r}]": state[slot] for slot in slots}
    arrays = []
    for (label, given), (shape, _) in zip(named.items(), layout.arrays(rows), strict=False):
        array = given if hasattr(given, "shape") else np.asarray(given)
        if tuple(array.shape) != shape or not is_real(array.dtype):
            raise ValueError(
                f"{label}: expected numbers of shape {list(shape)}, "
                f"got {array.dtype}{list(array.shape)}"
            )
        arrays.append(array)
    return arrays


def write_rows(
    native: Any,
    number: int,
    layout: Layout,
    keys: np.ndarray,
    arrays: list[Any],
    history: tuple[Any, Any],
    *,
    own_only: bool,
) -> int:
    """Returns the rows written. `history` is their last steps and counts, as numbers or arrays."""
    table, written = layout.table, 0
    columns = keys, *(np.broadcast_to(x, keys.shape) for x in history), *arrays
    dtypes: list[Any] = [np.uint64, np.uint32, np.uint32, *(dtype for _, dtype in layout.arrays(0))]
    step = _SLICE_BYTES // (4 * table.dim * len(arrays) + 64) + 1
    for first in range(0, len(keys), step):
        part, wanted = slice(first, min(first + step, len(keys))), slice(None)
        if own_only:
            buckets = table.bucket_of(keys[part])
            own = (buckets >= table.owned.start) & (buckets < table.owned.stop)
            if not own.any():
                continue
            wanted = wanted if own.all() else own  # type: ignore[assignment]
        ids, steps, seen, *values = (
            np.ascontiguousarray(np.asarray(array[part])[wanted], dtype)
            for array, dtype in zip(columns, dtypes, strict=False)
        )
        native.write(number, ids, steps, seen, as_parts([*values]))
        written += len(ids)
    return written
