"""`View`: one table at one moment, with rows that are read only when they are indexed."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_tbe._checks import describe
from jax_tbe._pruned import ALL_KEYS, PrunedTable
from jax_tbe._quantized import FormatName, QuantizedTable, check_half_scales
from jax_tbe._serving import quantize_slices
from jax_tbe.ssd._engine import as_parts
from jax_tbe.ssd._finite import finite_as
from jax_tbe.ssd._table import Layout


class LazyRows:
    """An array on disk. Indexing reads the rows asked for, and `np.asarray` reads all.

    It stays the same whatever the store does later, and can be read until the store closes.
    """

    def __init__(self, view: "View", part: int) -> None:
        self._native, self._part = view._native, part
        self.shape, self.dtype = view._layout.arrays(len(view))[part]

    @property
    def ndim(self) -> int:
        """`len(shape)`."""
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """What all the rows would take in memory."""
        return int(np.prod(self.shape)) * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> np.ndarray:
        rows, *columns = (index or (...,)) if isinstance(index, tuple) else (index,)
        if rows is Ellipsis:
            return self[:][index]
        places = self._places(rows)
        out = np.empty((places.size, *self.shape[1:]), self.dtype)
        self._native.read(places.reshape(-1), as_parts([*[None] * self._part, out]))
        if not columns:
            return out.reshape(places.shape + self.shape[1:])[()]
        # NumPy pairs an array of rows with one of columns, and crosses a slice with it.
        read = slice(None) if isinstance(rows, slice) else np.arange(len(out)).reshape(places.shape)
        return out[(read, *columns)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __repr__(self) -> str:
        return f"LazyRows({self.dtype}{list(self.shape)})"

    def _places(self, rows: Any) -> np.ndarray:
        count = len(self)
        if isinstance(rows, slice):
            return np.arange(*rows.indices(count), dtype=np.int64)
        places = np.asarray(rows)
        if places.dtype == np.bool_ and places.shape == (count,):
            return np.flatnonzero(places)
        if places.size and (
            places.dtype.kind not in "iu" or places.min() < -count or places.max() >= count
        ):
            raise IndexError(
                f"expected a slice, a mask or rows under {count}, got {describe(rows)}"
            )
        places = places.astype(np.int64)
        return np.asarray(places + count * (places < 0))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class View:
    """One table's rows at one moment, sorted by bucket and then by key.

    It takes 40 bytes of memory a row, and keeps the files of that moment on disk while it lives.

    Attributes:
      step: the steps that the store had taken.
      buckets: the range of buckets that it covers.
    """

    step: int
    buckets: range
    _layout: Layout
    _native: Any
    _deleted: np.ndarray | None = None  # None unless it has only the changes since a snapshot.

    @property
    def deleted(self) -> np.ndarray:
        """For `Store.changes_since`, the uint64 keys whose rows have gone. Otherwise empty."""
        return np.zeros(0, np.uint64) if self._deleted is None else self._deleted

    @functools.cached_property
    def ids(self) -> np.ndarray:
        """Each row's key, as uint64."""
        return self._native.keys()

    @property
    def counts(self) -> np.ndarray:
        """The rows in each of `buckets`."""
        buckets = self._layout.table.bucket_of(self.ids).view(np.int64)
        return np.diff(np.searchsorted(buckets, range(self.buckets.start, self.buckets.stop + 1)))

    @property
    def weights(self) -> LazyRows:
        """`[rows, dim]`."""
        return LazyRows(self, 0)

    @property
    def state(self) -> dict[str, LazyRows]:
        """The optimizer's state, by the names of `State.slots`."""
        return {name: LazyRows(self, 1 + s) for s, (name, _) in enumerate(self._layout.slots)}

    @property
    def seen(self) -> np.ndarray:
        """How often training has met each key, up to `2**24 - 1`."""
        return self._native.seen()

    @property
    def last_step(self) -> np.ndarray:
        """What `Store.step` was just after each row was last trained or written."""
        return self._native.steps()

    def to_table(
        self, format: FormatName | None = None, *, half_scales: bool = False
    ) -> PrunedTable:
        """The rows in memory, with a map from their keys, for `jax_tbe.lookup` and `jax_tbe.io`.

        Any other key adds nothing to its bag, and is counted in a mean.

        Args:
          format: quantizes the rows, a slice at a time. By default they keep their dtype.
          half_scales: as in `jax_tbe.quantize`.
        """
        if format is None:
            check_half_scales(half_scales, "float rows")
        lazy = self.weights
        rows = lazy[:] if format is None else quantize_slices(lazy, format, half_scales)
        return PrunedTable.from_rows(rows, self.ids, ALL_KEYS)

    def refresh(self, table: PrunedTable) -> PrunedTable:
        """A copy of a table from `to_table`, brought up to this moment in `buckets`.

        Keys that the store has dropped go, and those of other buckets stay. A view from
        `changes_since` needs a table that was made at its snapshot.
        """
        dim = self._layout.table.dim
        if not isinstance(table, PrunedTable) or table.shape != (ALL_KEYS, dim):
            raise TypeError(
                f"table: expected one of dim {dim} from to_table, got {describe(table)}"
            )
        old, ids = table.rows, table.kept_ids()
        if self._deleted is None:
            kept = ~self._layout.table._in_buckets(ids, self.buckets)
        else:
            kept = ~np.isin(ids, np.concatenate([self.ids, self._deleted]))
        if isinstance(old, QuantizedTable):
            new: Any = quantize_slices(self.weights, old.format, old.half_scales)
        else:
            new = finite_as("weights", self.weights[:], old.dtype, self.ids)
        rows = jax.tree.map(lambda a, b: jnp.asarray(np.vstack([np.asarray(a)[kept], b])), old, new)
        return PrunedTable.from_rows(rows, np.concatenate([ids[kept], self.ids]), ALL_KEYS)

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        return f"View(rows={len(self)}, step={self.step}, buckets={self.buckets})"
