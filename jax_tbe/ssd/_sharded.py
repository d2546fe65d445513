"""`ShardedStore`: tables whose buckets are shared out, one `Store` a process."""

import bisect
import contextlib
import errno
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jax_tbe import _checks
from jax_tbe._bags import Bags
from jax_tbe._reading import Reading
from jax_tbe.optim._optimizer import Optimizer
from jax_tbe.ssd import _sharded_files as files
from jax_tbe.ssd._calls import Call, Kind
from jax_tbe.ssd._engine import StoreError
from jax_tbe.ssd._handle import Handle, checked_path
from jax_tbe.ssd._model import ModelCalls
from jax_tbe.ssd._sharded_calls import DRIFT, ShardedCall
from jax_tbe.ssd._sharded_group import Group
from jax_tbe.ssd._store import _NO_LIMIT, Stats, Store, _name
from jax_tbe.ssd._table import Table, checked_tables


class ShardedStore(ModelCalls, Handle):
    """A `Store` over all processes of a mesh, each of which keeps a range of the buckets.

    Bags come from `sharding.global_bags`, and outputs are split by example. Every process must
    make the same calls in the same order, except for `prefetch`, `snapshots` and
    `close(commit=False)`. What one process raises in a call outside `jit`, all do.

    Args:
      path: a directory, in which each process has one of its own. They need not share it.
      tables: the whole tables.
      mesh: the devices that the model runs on.
      optimizer, seed, read_only: as for `Store`.
      cache_bytes: for each process.

    Attributes:
      local: this process's `Store`, for views and export. Do not train, commit or close it.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        tables: Sequence[Table],
        mesh: Mesh,
        *,
        optimizer: Optimizer | None = None,
        cache_bytes: int = 1 << 30,
        seed: int = 0,
        read_only: bool = False,
    ) -> None:
        self._group = group = Group.of(mesh)
        self.mesh, self.optimizer, self.read_only = mesh, optimizer, bool(read_only)
        self._closed = self._mixed = False

        def look() -> list[str]:
            self.path, self.tables = checked_path("path", path), checked_tables(tables)
            for t, table in enumerate(self.tables):
                if len(table.owned) < group.size:
                    raise ValueError(
                        f"tables[{t}]: expected a bucket for each of {group.size} processes, got "
                        f"{len(table.owned)}"
                    )
            if (count := files.store_count(self.path)) not in (None, group.size):
                raise StoreError(
                    f"mesh: expected devices of {count} processes, which {self.path} was made "
                    f"with, got {group.size}. To reshard, open a ShardedStore in a new directory "
                    "and pass this path to its `load_from`"
                )
            return files.snapshot_names(files.store_path(self.path, group.rank, group.size))

        names = group.together(f"ShardedStore(read_only={self.read_only})", look)
        last = files.last_commit(self.path, names)
        self._next = 1 + max(files.commit_numbers(n for own in names for n in own), default=0)
        shared = set(names[0]).intersection(*names)
        self._snapshots = {name for name in shared if not name.startswith(files.RESERVED)}

        with contextlib.ExitStack() as undo:

            def open_own() -> None:
                where = self.path, group.rank, group.size, last, self.read_only
                self.local = self._open(*where, seed=seed, cache_bytes=cache_bytes)
                undo.callback(self.local.close, commit=False)
                if last is None:
                    self._begin()
                elif not self.read_only:
                    self.local.restore(files.commit_name(last))

            group.together(f"ShardedStore(tables={self.tables}, seed={seed})", open_own)
            self._level_step("ShardedStore()")
            undo.pop_all()
        self.seed, self._layouts = self.local.seed, self.local._layouts
        self._call = ShardedCall(Kind.STEP, self.local._number, group=group, tables=self.tables)
        if not self.read_only:
            self._drop_leftovers(last or 0)

    @property
    def step(self) -> int:
        """The optimizer steps taken. Raises `StoreError` if the stores differ."""
        return self._level_step("step")

    def stats(self, table: int | None = None) -> Stats:
        """Summed over all processes."""
        each = self._group.together(f"stats({table})", lambda: self.local.stats(table))
        return Stats(*map(sum, zip(*each, strict=True)))

    def prefetch(self, bags: Bags, *, feature_tables: Sequence[int] | None = None) -> None:
        """Starts reading this process's rows of a later batch, and returns at once."""
        self._expect_global(bags)
        self.local.prefetch(bags, feature_tables=feature_tables)

    def commit(self) -> None:
        """Makes every dispatched step durable in all stores, or in none.

        Raises:
          BadValueError, StoreError: what a compiled call has recorded in any process, in which
            case nothing is committed; or that the stores differ.
        """
        self._group.together("commit()", self.local._native.raise_recorded)
        self._commit()

    def compact(self) -> None:
        """Commits, then waits until reclaiming has freed all that it is going to."""
        self.commit()
        self._reclaim()

    def close(self, *, commit: bool = True) -> None:
        """As `Store.close`. With `commit=False` it waits for no other process."""
        if self._closed:
            return
        if commit and not self.read_only:
            self._commit()
            with contextlib.suppress(StoreError):  # Everything is safe, and only takes more room.
                self._reclaim()
        self._closed = True
        try:
            if commit:
                self._group.together("close()", self.local._native.raise_recorded)
        finally:
            self.local.close(commit=False)

    def snapshot(self, name: str) -> None:
        """Commits, and keeps that commit under a new name in every store."""

        def clear() -> None:
            if _name(name).startswith(files.RESERVED):
                raise ValueError(f"name: expected none that starts {files.RESERVED}, got {name!r}")
            self._expect_snapshot(name, False)
            if name in self.local.snapshots():  # From an attempt that failed in another process.
                self.local.delete_snapshot(name)

        self._group.together(f"snapshot({name!r})", clear)
        self.commit()
        self._group.together(f"snapshot({name!r})", lambda: self.local.snapshot(name))
        self._snapshots.add(name)

    def snapshots(self) -> list[str]:
        """Their names, sorted."""
        return sorted(self._snapshots)

    def restore(self, name: str) -> None:
        """Goes back to a snapshot, step count included, and commits that. The snapshots stay."""
        self._group.together(f"restore({name!r})", lambda: self._expect_snapshot(name, True))
        self._change("restore()", lambda: self.local.restore(name))
        self._commit()

    def delete_snapshot(self, name: str) -> None:
        """Frees the files that only this snapshot keeps."""
        what = f"delete_snapshot({name!r})"
        self._group.together(what, lambda: self._expect_snapshot(name, True))
        self._snapshots.remove(name)
        self._group.together(what, lambda: self.local.delete_snapshot(name))

    def evict(
        self,
        *,
        max_age: int | None = None,
        min_count: int | None = None,
        max_rows: int | None = None,
        table: int | None = None,
    ) -> int:
        """As `Store.evict`. `max_rows` and the result count the rows of all processes."""

        def check() -> None:
            if max_rows is not None:
                _checks.integer("max_rows", max_rows, 0, _NO_LIMIT)

        together = self._group.together
        self._level_step(f"evict({max_age=}, {min_count=}, {max_rows=}, {table=})", check)
        evict = functools.partial(self.local.evict, max_age=max_age, min_count=min_count)
        gone = sum(together("evict()", lambda: evict(table=table)))
        for t in self.local._evictable(table):
            if max_rows is not None and self.stats(t).rows > max_rows:
                limits = t, _NO_LIMIT, 0, *self._share_of_newest(t, max_rows)
                gone += sum(
                    together("evict()", functools.partial(self.local._native.evict, *limits))
                )
        return gone

    def load_from(self, source: Store | str | os.PathLike[str]) -> int:
        """Reshards: as `Store.load_from`, for every process. Returns the rows of all.

        Args:
          source: a `Store`, or the path of a `ShardedStore` of any number of processes, whose last
            commit is read. Every process must see all of that directory.
        """
        openers: list[Callable[[], contextlib.AbstractContextManager[Store]]] = []

        def find() -> None:
            if isinstance(source, Store):
                return openers.append(lambda: contextlib.nullcontext(source))
            path = checked_path("source", source)
            count = files.store_count(path)
            if count is None or path == self.path:
                raise StoreError(errno.ENOENT, f"source: expected another ShardedStore, got {path}")
            names = [files.snapshot_names(files.store_path(path, i, count)) for i in range(count)]
            last = files.last_commit(path, names)
            for i in range(count):
                pairs = zip(self.tables, self.local.tables, strict=True)
                if any(_overlap(whole.shard(i, count).owned, own.owned) for whole, own in pairs):
                    where = path, i, count, last, True
                    openers.append(functools.partial(self._open, *where, seed=self.seed))

        def load() -> int:
            rows = 0
            for opener in openers:
                with opener() as store:
                    rows += self.local.load_from(store)
            return rows

        self._level_step("load_from()", find)
        return sum(self._change("load_from()", load))

    def __repr__(self) -> str:
        return f"ShardedStore({str(self.path)!r}{', closed' * self._closed})"

    def __reduce__(self) -> Any:
        raise TypeError("a ShardedStore cannot be copied or pickled. Open its path")

    @property
    def _step_call(self) -> Call:
        return self._call

    def _plan(self, bags: Bags, *options: Any) -> tuple[Reading, list[jax.Array]]:
        self._expect_global(bags)
        return super()._plan(bags, *options)

    def _expect_global(self, bags: Any) -> None:
        """JAX would take each process's own bags for copies of one batch."""
        if self._group.size == 1 or not isinstance(bags, Bags):
            return
        if jax.typeof(bags.ids).sharding.mesh.size != self.mesh.size:
            raise ValueError(
                "bags: expected the batch of all processes, from "
                "jax_tbe.sharding.global_bags(bags, mesh), got bags that are not on the mesh"
            )

    def _expect_snapshot(self, name: str, exists: bool) -> None:
        if self.read_only:
            raise StoreError(errno.EROFS, f"{self.path} was opened with read_only=True")
        if (_name(name) in self._snapshots) != exists:
            raise ValueError(
                f"name: expected {'one' if exists else 'none'} of this store's snapshots, "
                f"{self.snapshots()}, got {name!r}"
            )

    def _open(
        self, path: Path, rank: int, count: int, commit: int | None, read_only: bool, **options: Any
    ) -> Store:
        """A reader opens the commit's snapshot, since the store itself may be ahead of it."""
        own = files.store_path(path, rank, count)
        if read_only:
            if commit is None:
                raise StoreError(errno.ENOENT, f"path: expected a ShardedStore, got none in {path}")
            own = own / "snapshots" / files.commit_name(commit)
        tables = [table.shard(rank, count) for table in self.tables]
        return Store(own, tables, optimizer=self.optimizer, read_only=read_only, **options)

    def _begin(self) -> None:
        """Commit 0 is of empty stores."""
        if self.local.step or self.local.stats().rows:
            raise StoreError(f"{self.local.path} has rows, but no snapshot of a commit")
        if files.commit_name(0) not in self.local.snapshots():
            self.local.snapshot(files.commit_name(0))

    def _level_step(self, what: str, first: Callable[[], None] = lambda: None) -> int:
        def step() -> int:
            first()
            return self.local._native.step()

        steps = self._group.together(what, step)
        if self._mixed or len(set(steps)) > 1:
            raise StoreError(f"at steps {steps}, {DRIFT}")
        return steps[0]

    def _change(self, what: str, action: Callable[[], Any]) -> list[Any]:
        """For a change that may leave the stores different, yet at one step, if it fails."""
        self._mixed = True
        results = self._group.together(what, action)
        self._mixed = False
        return results

    def _commit(self) -> None:
        self._level_step("commit()")
        number, self._next = self._next, self._next + 1
        name = files.commit_name(number)
        self._group.together("commit()", lambda: self.local._native.snapshot(name))
        self._drop_leftovers(number)

    def _reclaim(self) -> None:
        self._group.together("compact()", self.local._native.settle)
        self._commit()  # The last one's snapshot keeps the old files.

    def _drop_leftovers(self, commit: int) -> None:
        """Deletes other commits, and snapshots that not every store has."""
        for name in set(self.local.snapshots()) - self._snapshots - {files.commit_name(commit)}:
            with contextlib.suppress(StoreError):  # A reader has it open. The next commit retries.
                self.local.delete_snapshot(name)

    def _share_of_newest(self, table: int, rows: int) -> tuple[int, int]:
        """Of the rows that one store would keep: how many are here, and the oldest's step."""
        ranks: list[np.ndarray] = []  # As in xla_ffi/store/table_evict.cc.

        def sort() -> None:
            view = self.local._view(self.local._native.picture(), table, None)
            columns = view.ids, view.seen, view.last_step
            ranks.extend([*columns, np.lexsort(columns)])

        self._group.together("evict()", sort)
        keys, seen, steps, order = ranks

        def count_from(least: int) -> int:
            def rank(i: int) -> int:
                return int(steps[i]) << 96 | int(seen[i]) << 64 | int(keys[i])

            return len(order) - bisect.bisect_left(order, least, key=rank)

        least = 0
        for bit in reversed(range(128)):
            count = functools.partial(count_from, least | 1 << bit)
            total = sum(self._group.together("evict()", count))
            least |= (total >= rows) << bit
            if total == rows:
                break
        kept = count_from(least)
        oldest = int(steps[order[-kept]]) if kept else _NO_LIMIT
        return kept, min(self._group.together("evict()", lambda: oldest))


def _overlap(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop
