"""Writes exported rows into a store, a slice at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jax_tbe._checks import describe, is_real
from jax_tbe._convert import as_array, as_integers, is_tensor
from jax_tbe._keys import as_keys
from jax_tbe.ssd._engine import as_parts
from jax_tbe.ssd._table import Layout
from jax_tbe.ssd._view import View

_SLICE_BYTES = 32 << 20


def flat_keys(name: str, keys: Any) -> np.ndarray:
    is_ready = isinstance(keys, np.ndarray) and keys.dtype == np.uint64
    ids = keys if is_ready else np.asarray(as_keys(name, keys))
    if ids.ndim != 1:
        raise ValueError(f"{name}: expected a 1-D array, got {describe(ids)}")
    return np.ascontiguousarray(ids)


def checked_parts(
    layouts: Sequence[Layout], weights: Any, ids: Any, counts: Any, state: Any
) -> list[tuple[int, Layout, np.ndarray, list[Any]]]:
    """The arguments of `Store.load`, as those of `write_rows` for each table."""
    given = {"weights": weights, "ids": ids, "counts": counts, "state": state}
    for name, each in given.items():
        listed = isinstance(each, list | tuple) and len(each) == len(layouts)
        if not listed and (each is not None or name in ("weights", "ids")):
            raise ValueError(
                f"{name}: expected a list with one for each of {len(layouts)} tables, "
                f"got {describe(each)}"
            )
    jobs = []
    for t, layout in enumerate(layouts):
        keys = flat_keys(f"ids[{t}]", ids[t])
        if counts is not None and (total := as_integers(f"counts[{t}]", counts[t]).sum()) != len(
            keys
        ):
            raise ValueError(f"counts[{t}]: expected a sum of {len(keys)}, got {total}")
        own_state = None if state is None else state[t]
        arrays = checked_arrays(f"[{t}]", layout, len(keys), weights[t], own_state)
        jobs.append((t, layout, keys, arrays))
    return jobs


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
        array = (
            given if hasattr(given, "shape") and not is_tensor(given) else as_array(label, given)
        )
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
            _converted(np.asarray(array[part])[wanted], dtype)
            for array, dtype in zip(columns, dtypes, strict=False)
        )
        native.write(number, ids, steps, seen, as_parts([*values]))
        written += len(ids)
    return written


def _converted(array: np.ndarray, dtype: Any) -> np.ndarray:
    with np.errstate(over="ignore"):
        result = np.ascontiguousarray(array, dtype)
    if array.dtype != dtype and (lost := np.isinf(result) & np.isfinite(array)).any():
        raise ValueError(
            f"weights, state: expected values that {result.dtype} holds, got {array[lost][0]}"
        )
    return result


def copy_table(source: Any, picture: Any, native: Any, number: int, layout: Layout) -> int:
    """Copies the keys of `layout`'s buckets, with rows or waiting, and returns how many rows."""
    owned, written = layout.table.owned, 0
    for with_rows in (False, True):
        part = source.view(picture, number, with_rows, owned[0], owned[-1])
        view = View(picture.step, owned, np.zeros(0, np.uint64), layout, part)
        arrays = [view.weights, *view.state.values()] if with_rows else []
        history = view.last_step, view.seen
        written = write_rows(native, number, layout, view.ids, arrays, history, own_only=False)
    return written
