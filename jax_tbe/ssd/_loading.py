"""The calls that put rows into a `Store`."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from jax_tbe import _checks
from jax_tbe._checks import describe
from jax_tbe._convert import as_array, as_integers, is_tensor
from jax_tbe._keys import Keys
from jax_tbe.optim._kinds import KINDS
from jax_tbe.ssd._engine import as_parts, engine
from jax_tbe.ssd._finite import finite_as
from jax_tbe.ssd._host import HostCalls, flat_keys
from jax_tbe.ssd._table import Layout, Table, check_schema, schema_of
from jax_tbe.ssd._view import LazyRows, View

_SLICE_BYTES = 16 << 20  # Of the weights, and of each slot of state.


class _Part(NamedTuple):
    """The weights or a slot of state, as given."""

    name: str
    rows: Any
    dtype: np.dtype  # As stored.
    squares: bool


class Loading(HostCalls):
    def write(
        self,
        keys: ArrayLike | Keys,
        weights: ArrayLike,
        state: Mapping[str, ArrayLike] | None = None,
        table: int | None = None,
    ) -> None:
        """Makes or replaces rows. Of equal keys, the last wins.

        Their optimizer state, if not given, and their counts start again from zero.

        Raises:
          BadValueError: for a key of another store's bucket, a value that is not finite in the
            table's dtype, or a negative sum or mean of squares. No row is written then.
        """
        number, ids = self._only(table), flat_keys("keys", keys)
        parts = _checked_parts("", self._layouts[number], len(ids), weights, state)
        values = [finite_as(p.name, np.asarray(p.rows), p.dtype, ids, p.squares) for p in parts]
        steps, seen = np.full(len(ids), self.step, np.uint32), np.zeros(len(ids), np.uint32)
        self._native.write(number, ids, steps, seen, as_parts(values))

    def load(
        self,
        weights: Sequence[Any],
        ids: Sequence[ArrayLike],
        counts: Sequence[ArrayLike] | None = None,
        *,
        state: Sequence[Mapping[str, Any]] | None = None,
        step: int | None = None,
        seen: Sequence[ArrayLike] | None = None,
        last_step: Sequence[ArrayLike] | None = None,
    ) -> int:
        """Writes the exported rows that lie in this store's buckets, and returns how many.

        Rows are read a slice at a time, and slices that are all another store's are not read.

        Args:
          weights: for each table, anything with a shape that can be sliced by row.
          ids: for each table, each row's key.
          counts: for each table, the rows in each bucket. Only their sums are checked.
          state: for each table, its optimizer state. By default, zeros.
          step: the step count to take on, if this store has taken none. It must come with `state`.
          seen: for each table, `View.seen`. By default zeros, so that `evict(min_count=...)` drops
            the rows until training has met them again.
          last_step: for each table, `View.last_step`. By default, the step count.

        Raises:
          BadValueError: for a value that `write` would refuse. Nothing changes then.
        """
        if state is not None and step is None:
            raise ValueError("step: expected the step count that `state` belongs to, got None")
        if step is not None:
            step = _checks.integer("step", step, 0, 2**31 - 1)
            if self.step not in (0, step):  # Its rows' ages count from its own.
                raise ValueError(f"step: expected {self.step}, which this store is at, got {step}")
        tables = _checked_tables(self._layouts, weights, ids, counts, state)
        step = self.step if step is None else step
        sizes = [len(keys) for keys, _ in tables]
        ages = _of_each_row("last_step", last_step, sizes, default=step, most=step)
        met = _of_each_row("seen", seen, sizes, default=0, most=engine().MOST_SEEN)
        self._settled().set_step(step)
        return sum(self._write_own(t, *table, ages[t], met[t]) for t, table in enumerate(tables))

    def load_from(self, source: Self) -> int:
        """Copies what another store holds of this one's buckets, and returns how many rows.

        That is all that training goes on from: weights, optimizer state, ages, counts, the keys
        that wait for admission, and the step count.
        """
        if not isinstance(source, Loading) or source is self:
            raise TypeError(f"source: expected another Store, got {describe(source)}")
        whole = [
            schema_of([layout.whole() for layout in store._layouts], store.seed)
            for store in (self, source)
        ]
        check_schema(str(source.path), *whole)
        picture = source._checked().picture()
        if self.step not in (0, picture.step):
            raise ValueError(f"source: expected one at step {self.step}, got step {picture.step}")
        self._native.set_step(picture.step)
        return sum(self._copy_table(source, picture, t) for t in self._numbers(None))

    def _copy_table(self, source: Self, picture: Any, table: int) -> int:
        """Copies this store's keys, with rows or waiting, and returns how many rows."""
        layout = self._layouts[table]
        owned = layout.table.owned
        for with_rows in (False, True):
            native = source._native.view(picture, table, with_rows, owned[0], owned[-1])
            view = View(picture.step, owned, layout, native)
            arrays = [view.weights, *view.state.values()] if with_rows else []
            written = self._write_own(table, view.ids, arrays, view.last_step, view.seen)
        return written

    def _write_own(
        self, table: int, keys: np.ndarray, arrays: list[Any], last_step: Any, seen: Any
    ) -> int:
        """Writes the rows of this store's buckets, a slice at a time, and returns how many."""
        layout, written = self._layouts[table], 0
        columns = keys, *(np.broadcast_to(x, keys.shape) for x in (last_step, seen)), *arrays
        dtypes: list[Any] = [np.uint64, np.uint32, np.uint32, *(x for _, x in layout.arrays(0))]
        for own_of in _slices(layout.table, keys):
            ids, steps, counts, *values = (
                np.ascontiguousarray(own_of(column), dtype)
                for column, dtype in zip(columns, dtypes, strict=False)
            )
            self._native.write(table, ids, steps, counts, as_parts(values))
            written += len(ids)
        return written


def _expect_list(name: str, each: Any, tables: int) -> None:
    if not isinstance(each, list | tuple) or len(each) != tables:
        raise ValueError(
            f"{name}: expected a list with one for each of {tables} tables, got {describe(each)}"
        )


def _of_each_row(name: str, given: Any, sizes: list[int], default: int, most: int) -> list[Any]:
    """For each table, a number for each of its rows, or `default` for all."""
    if given is None:
        return [default] * len(sizes)
    _expect_list(name, given, len(sizes))
    arrays = [np.asarray(as_integers(f"{name}[{t}]", each)) for t, each in enumerate(given)]
    for t, (array, size) in enumerate(zip(arrays, sizes, strict=True)):
        if array.shape != (size,):
            raise ValueError(f"{name}[{t}]: expected the shape [{size}], got {describe(array)}")
        for extreme in (array.min(initial=0), array.max(initial=0)):
            _checks.integer(f"{name}[{t}]", extreme, 0, most)
    return arrays


def _checked_tables(
    layouts: Sequence[Layout], weights: Any, ids: Any, counts: Any, state: Any
) -> list[tuple[np.ndarray, list[Any]]]:
    """The arguments of `load`, as each table's keys, and its weights and state."""
    given = {"weights": weights, "ids": ids, "counts": counts, "state": state}
    for name, each in given.items():
        if each is not None or name in ("weights", "ids"):
            _expect_list(name, each, len(layouts))
    tables = []
    for t, layout in enumerate(layouts):
        keys = flat_keys(f"ids[{t}]", ids[t])
        total = len(keys) if counts is None else as_integers(f"counts[{t}]", counts[t]).sum()
        if total != len(keys):
            raise ValueError(f"counts[{t}]: expected a sum of {len(keys)}, got {total}")
        own_state = None if state is None else state[t]
        parts = _checked_parts(f"[{t}]", layout, len(keys), weights[t], own_state)
        for name, rows, dtype, squares in parts:
            # What a store has exported goes in as it came out, and so is read only once.
            if not (isinstance(rows, LazyRows) and rows.dtype == dtype):
                for own_of in _slices(layout.table, keys):
                    finite_as(name, own_of(rows), dtype, own_of(keys), squares)
        tables.append((keys, [part.rows for part in parts]))
    return tables


def _checked_parts(
    suffix: str, layout: Layout, count: int, weights: Any, state: Mapping[str, Any] | None
) -> list[_Part]:
    """The weights and any state. Only shapes are looked at."""
    named = [(f"weights{suffix}", weights, False)]
    if state is not None:
        slots = KINDS[layout.optimizer].slots if layout.optimizer else {}
        if not isinstance(state, Mapping) or set(state) != set(slots):
            got = list(state) if isinstance(state, Mapping) else describe(state)
            raise ValueError(f"state{suffix}: expected a dict of {list(slots)}, got {got}")
        named += [
            (f"state{suffix}[{name!r}]", state[name], slot.squares) for name, slot in slots.items()
        ]
    parts = []
    for (name, given, squares), (shape, dtype) in zip(named, layout.arrays(count), strict=False):
        rows = given if hasattr(given, "shape") and not is_tensor(given) else as_array(name, given)
        if tuple(rows.shape) != shape or not _checks.is_real(rows.dtype):
            raise ValueError(
                f"{name}: expected numbers of shape {list(shape)}, "
                f"got {rows.dtype}{list(rows.shape)}"
            )
        parts.append(_Part(name, rows, dtype, squares))
    return parts


def _slices(table: Table, keys: np.ndarray) -> Iterator[Callable[[Any], np.ndarray]]:
    """For each slice with keys that `table` owns, a function that reads their rows of an array."""

    def own_of(part: slice, own: Any, array: Any) -> np.ndarray:
        return np.asarray(array[part])[own]

    step = _SLICE_BYTES // (4 * table.dim + 32) + 1
    for first in range(0, len(keys), step):
        part = slice(first, min(first + step, len(keys)))
        own = table._in_buckets(keys[part], table.owned)
        if own.any():
            yield functools.partial(own_of, part, slice(None) if own.all() else own)
