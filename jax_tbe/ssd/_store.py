"""`Store`: a directory of tables, from opening through commits and snapshots to closing."""

import contextlib
import os
import warnings
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_tbe import _checks
from jax_tbe._bags import Bags
from jax_tbe._checks import describe
from jax_tbe._faults import BadValueError
from jax_tbe._keys import Keys
from jax_tbe._reading import plan_reading
from jax_tbe.optim._optimizer import Optimizer
from jax_tbe.ssd._engine import StoreError, engine
from jax_tbe.ssd._exporting import Exporting
from jax_tbe.ssd._handle import Handle, checked_path
from jax_tbe.ssd._loading import Loading
from jax_tbe.ssd._model import ModelCalls
from jax_tbe.ssd._table import Table, check_schema, checked_tables, layouts_of, schema_of
from jax_tbe.ssd._view import View

_NO_LIMIT = 2**62


class Stats(NamedTuple):
    """A store's size, and its work since it was opened or restored.

    Attributes:
      rows: keys with a row.
      waiting_keys: keys that are counted, but not yet admitted.
      hits: ids of lookups whose rows were already in the cache.
      misses: rows that lookups had to read or make.
      rows_read: from the files.
      rows_prefetched: rows that `prefetch` asked the disk for.
      cache_bytes: in use.
      index_bytes: of memory.
      live_bytes: the least that the files could take.
      disk_bytes: what they do take, without what only snapshots or views keep.
      bytes_written: to the files, by training and by reclaiming.
    """

    rows: int
    waiting_keys: int
    hits: int
    misses: int
    rows_read: int
    rows_prefetched: int
    cache_bytes: int
    index_bytes: int
    live_bytes: int
    disk_bytes: int
    bytes_written: int

    @property
    def hit_rate(self) -> float:
        """`hits / (hits + misses)`, or 0 before any lookup."""
        return self.hits / max(self.hits + self.misses, 1)


class Store(ModelCalls, Exporting, Loading, Handle):
    """Tables with a row for every 64-bit key, in a directory, behind a cache in memory.

    `lookup`, `sparse_vjp` and `apply` also work under `jit`. The other calls do not, and all but
    `prefetch` first wait for every dispatched step. Nothing lasts until `commit` or `close`.

    Args:
      path: the store's directory. If it is empty or missing, a store is made there.
      tables: their descriptions.
      optimizer: from `jax_tbe.optim`. Its kind is fixed when the store is made, and its settings
        are not. None allows all but `apply`.
      cache_bytes: for rows in memory. A batch that needs more takes more, while it runs.
      seed: of the keys' first values.
      read_only: refuses all changes, and lets other readers open the store too.

    Raises:
      StoreError: if the directory is in use, is damaged, or holds something else.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        tables: Sequence[Table],
        *,
        optimizer: Optimizer | None = None,
        cache_bytes: int = 1 << 30,
        seed: int = 0,
        read_only: bool = False,
    ) -> None:
        if not isinstance(optimizer, Optimizer | None):
            raise TypeError(f"optimizer: expected one of jax_tbe.optim, got {describe(optimizer)}")
        self.path = checked_path("path", path)
        self.tables, self.optimizer = checked_tables(tables), optimizer
        self.seed = _checks.integer("seed", seed, 0, 2**64 - 1)
        self.read_only = bool(read_only)
        cache_bytes = _checks.integer("cache_bytes", cache_bytes, 0, _NO_LIMIT)
        parent = self.path.parent
        if parent.name == "snapshots" and (parent.parent / "MANIFEST").exists() and not read_only:
            raise ValueError(f"read_only: expected True for the snapshot {self.path}, got False")

        stored = engine().schema_at(bytes(self.path))
        self._layouts = layouts_of(self.tables, optimizer, stored)
        shapes = [layout.native(self.seed, t) for t, layout in enumerate(self._layouts)]
        schema = schema_of(self._layouts, self.seed)
        if stored:
            check_schema(str(self.path), schema, stored)
        elif not read_only:
            parent.mkdir(parents=True, exist_ok=True)
        self._native = engine().Store(
            bytes(self.path), stored or schema, shapes, cache_bytes, self.read_only
        )
        self._number = self._native.number
        self._abandon = weakref.finalize(self, _abandon, self._native, self.path)

    def stats(self, table: int | None = None) -> Stats:
        """Of one table, or summed over all."""
        each = self._settled().stats()
        return Stats(*map(sum, zip(*(each[t] for t in self._numbers(table)), strict=True)))

    def prefetch(self, bags: Bags, *, feature_tables: Sequence[int] | None = None) -> None:
        """Starts reading a later batch's rows from the disk, and returns at once."""
        if not isinstance(bags, Bags):
            raise TypeError(f"bags: expected a jax_tbe.Bags, got {describe(bags)}")
        if _checks.is_traced(*jax.tree.leaves(bags)):
            raise TypeError("bags: expected values, got traced ones. Call prefetch outside jit")
        reading = plan_reading(self._shapes, bags, feature_tables, "sum", False, False, [True])
        keys = np.asarray(Keys(bags.ids))
        bounds = np.asarray(bags.offsets)[np.cumsum([0, *reading.batch_sizes])]
        for f, table in enumerate(reading.feature_tables):
            self._native.prefetch(table, keys[bounds[f] : bounds[f + 1]])

    def commit(self) -> None:
        """Makes every dispatched step durable, all at once.

        Raises:
          BadValueError, StoreError: what a compiled call to this store has recorded, in which
            case nothing is committed. That call changed no row in part, so committing again works.
        """
        self._checked().commit()

    def compact(self) -> None:
        """Commits, then waits until reclaiming has freed all that it is going to."""
        self.commit()
        self._native.settle()

    def close(self, *, commit: bool = True) -> None:
        """Commits, unless told not to, and frees the directory. Closing again does nothing.

        A failure that a compiled call has recorded is raised after the commit. If the commit
        itself fails, the store stays open, so that it can be tried again.
        """
        if not self._abandon.alive:
            return
        if commit and not self.read_only:
            self._settled().commit()
            with contextlib.suppress(StoreError):  # Everything is safe, and only takes more room.
                self._native.settle()
        else:
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                self._settled()
        self._abandon.detach()
        self._native.close()
        with contextlib.suppress(*(() if commit else (BadValueError, StoreError, MemoryError))):
            self._native.raise_recorded()

    def snapshot(self, name: str) -> None:
        """Commits, and keeps that commit under a new name. No row is copied."""
        self._checked().snapshot(_name(name))

    def snapshots(self) -> list[str]:
        """Their names, sorted."""
        return self._native.snapshots()

    def restore(self, name: str) -> None:
        """Goes back to a snapshot, step count included, and commits that. The snapshots stay."""
        self._settled().restore(_name(name))

    def delete_snapshot(self, name: str) -> None:
        """Frees the files that only this snapshot keeps."""
        self._native.delete_snapshot(_name(name))

    def evict(
        self,
        *,
        max_age: int | None = None,
        min_count: int | None = None,
        max_rows: int | None = None,
        table: int | None = None,
    ) -> int:
        """Drops rows, and returns how many. A dropped key starts again from its first value.

        Args:
          max_age: drops the keys that none of this many last steps has trained or written.
          min_count: drops those that training has met fewer times.
          max_rows: then drops the longest unused, until each table has at most this many rows.
          table: the only table to look at. By default, all but those that the optimizer freezes,
            whose rows training neither counts nor keeps young.
        """
        limits = (
            _NO_LIMIT if max_age is None else _checks.integer("max_age", max_age, 1, _NO_LIMIT) - 1,
            0
            if min_count is None
            else _checks.integer("min_count", min_count, 0, engine().MOST_SEEN),
            _NO_LIMIT if max_rows is None else _checks.integer("max_rows", max_rows, 0, _NO_LIMIT),
        )
        native = self._settled()
        return sum(native.evict(t, *limits, None) for t in self._evictable(table))

    def _evictable(self, table: int | None) -> Sequence[int]:
        trained = [t for t, layout in enumerate(self._layouts) if layout.optimizer]
        return trained if table is None and trained else self._numbers(table)

    def changes_since(self, snapshot: str) -> list[View]:
        """For each table, the rows made or changed since a snapshot, and the keys deleted."""
        old = self._native.snapshot_picture(_name(snapshot))
        picture = self._checked().picture()
        return [self._view(picture, t, None, since=old) for t in self._numbers(None)]

    def __repr__(self) -> str:
        return f"Store({str(self.path)!r}{', closed' * (not self._abandon.alive)})"

    def __reduce__(self) -> Any:
        raise TypeError("a Store cannot be copied or pickled. Take a snapshot, or open its path")


def _name(name: Any) -> str:
    if not isinstance(name, str) or not name.isprintable():
        raise TypeError(f"name: expected printable text, got {describe(name)}")
    return name


def _abandon(native: Any, path: Path) -> None:
    """For a store that is dropped, or is still open at exit."""
    with contextlib.suppress(StoreError):  # A forked child leaves it alone.
        if native.has_uncommitted():
            warnings.warn(
                f"the store at {path} was not closed: its changes since the last commit are lost",
                stacklevel=1,
            )
        native.close()
