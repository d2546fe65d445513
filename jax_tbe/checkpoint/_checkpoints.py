"""`Checkpoints`: a directory of steps, each beside a snapshot of any store."""

import errno
import os
import re
from pathlib import Path
from typing import Any

import jax

from jax_tbe import _checks
from jax_tbe._faults import check
from jax_tbe.checkpoint import _mark, _step, _tree
from jax_tbe.ssd._sharded_group import Group

_MAX_STEP = 2**63 - 1


class Checkpoints:
    """Saves and restores pytrees by step. With several processes, all make the same calls.

    A tree may hold arrays, random keys, Python numbers and strings, optimizer state, quantized,
    pruned and sharded tables, and NNX objects.

    Args:
      path: the directory, which the first save creates. Several processes must all see it.
      keep: how many of the latest checkpoints to keep, or None for all.
      store: a `Store` or `ShardedStore`, which is then saved and restored with each tree.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, keep: int | None = 3, store: Any = None
    ) -> None:
        if "://" in (path := _checks.path("path", path)):
            raise ValueError(f"path: expected one in a file system, got {path}")
        self.path = Path(path).resolve()
        self._keep = None if keep is None else _checks.integer("keep", keep, 1, _MAX_STEP)
        if store is not None and not hasattr(store, "snapshot"):
            raise TypeError(f"store: expected a jax_tbe.ssd.Store, got {_checks.describe(store)}")
        if store is not None and store.read_only:
            raise ValueError(
                f"store: expected one that can go back to a snapshot, got the read-only {store}"
            )
        self._store = store

    def steps(self) -> list[int]:
        """The steps that have a complete checkpoint, in order."""
        names = os.listdir(self.path) if self.path.exists() else []
        found = (re.fullmatch(r"step_(0|[1-9][0-9]*)", name) for name in names)
        return sorted(int(match[1]) for match in found if match)

    def save(self, step: int, tree: Any) -> None:
        """Writes a checkpoint, whole or not at all, and then drops those past `keep`.

        Raises:
          BadValueError: from `jax_tbe.check`, so that a spoilt model never replaces a good one.
            If any process has one, all raise it.
        """
        step = _checks.integer("step", step, 0, _MAX_STEP)
        if (steps := self.steps()) and step <= steps[-1]:
            raise ValueError(
                f"step: expected more than {steps[-1]}, the latest in {self.path}, got "
                f"{step}. To go back to an earlier step, first `delete` the later ones"
            )
        if steps:
            self._expect_store_of(self._folder(steps[-1]))
        manifest, arrays = _tree.flatten(tree)
        jax.block_until_ready(arrays)  # `check` waits only for what this thread has dispatched.
        if jax.process_count() == 1:
            check()
        else:
            Group.of(jax.sharding.Mesh(jax.devices(), "devices")).together(f"save({step})", check)
        prefix, snapshot = self._claim(), None
        if self._store is not None:
            # The snapshot comes first, so that no checkpoint is ever without its own.
            if (snapshot := f"{prefix}{step}") in self._store.snapshots():
                self._store.delete_snapshot(snapshot)
            self._drop_snapshots(prefix)
            self._store.snapshot(snapshot)
        _step.write(self._folder(step), {"snapshot": snapshot} | manifest, arrays)
        if self._keep:
            _step.remove(map(self._folder, [*steps, step][: -self._keep]))
        self._drop_snapshots(prefix, step)

    def restore(
        self,
        like: Any = None,
        step: int | None = None,
        *,
        partial: bool = False,
        donate: bool = False,
    ) -> Any:
        """Reads a checkpoint, and takes the store back to its snapshot.

        That drops the store's later steps, whatever the arguments. To read a checkpoint and leave
        its store alone, make the `Checkpoints` without `store`.

        Args:
          like: a tree with the saved shapes and the placement that is wanted, which may differ from
            the saved one. Its arrays may be `jax.ShapeDtypeStruct`s. NNX objects in it are updated
            in place. Without it, the result is a flat dict by path, on the default device.
          step: by default the latest.
          partial: allow `like` to leave parts out, and `store` to be None though one was saved.
          donate: free the arrays of `like` first, so that the tables are not in memory twice.

        Raises:
          ValueError: before anything is changed, if a file is damaged or `like` does not fit.
        """
        folder = self._existing(step)
        manifest = _step.read_manifest(folder)
        _step.verify(folder)
        if isinstance(like, int) and "" not in manifest["entries"]:
            raise TypeError(f"like: expected a tree, got {like}. For that step, pass step={like}")
        snapshot, store = manifest["snapshot"], self._store
        if store is None and snapshot and like is not None and not partial:
            raise ValueError(
                f"store: expected the one that {folder} was saved with, got None. To restore "
                "without it, pass partial=True"
            )
        if store is not None and snapshot not in store.snapshots():
            cause = f"its snapshot {snapshot!r} is missing" if snapshot else "it has no store"
            raise ValueError(f"store: cannot be restored with {folder}: {cause}")
        if like is None:
            tree = _tree.restore_by_name(manifest, folder)
        else:
            tree = _tree.restore(like, manifest, folder, partial, donate)
        if store is not None:
            store.restore(snapshot)
        return tree

    def resume(self, tree: Any, *, donate: bool = False) -> tuple[Any, int]:
        """`(tree, step)` of the latest checkpoint; or if there is none, this new `tree` and 0.

        With a store, a new tree is saved as step 0. A run that is killed before its next
        checkpoint then goes back to there, although the store has moved on.
        """
        if steps := self.steps():
            return self.restore(tree, steps[-1], donate=donate), steps[-1]
        if self._store is not None:
            self.save(0, tree)
        return tree, 0

    def delete(self, step: int) -> None:
        """Drops one checkpoint, and its snapshot."""
        folder = self._existing(_checks.integer("step", step, 0, _MAX_STEP))
        prefix = self._claim()
        _step.remove([folder])
        self._drop_snapshots(prefix)

    def _folder(self, step: int) -> Path:
        return self.path / f"step_{step}"

    def _existing(self, step: int | None) -> Path:
        steps = self.steps()
        if not steps:
            raise FileNotFoundError(f"{self.path}: expected a checkpoint, got none")
        step = steps[-1] if step is None else _checks.integer("step", step, 0, _MAX_STEP)
        if step not in steps:
            raise FileNotFoundError(f"step: expected one of {steps} in {self.path}, got {step}")
        return self._folder(step)

    def _expect_store_of(self, folder: Path) -> None:
        """Or `keep` would drop the only checkpoints that go with that store."""
        try:
            snapshot = _step.read_manifest(folder).get("snapshot")
        except ValueError:  # A damaged step does not stop a new one.
            return
        if snapshot and (self._store is None or snapshot not in self._store.snapshots()):
            raise ValueError(
                f"store: expected the one that {folder} was saved with, got {self._store}, which "
                "lacks its snapshot. Save in another directory"
            )

    def _claim(self) -> str:
        """The start of the names of this directory's snapshots."""
        store = None if self._store is None else self._store.path
        return f"{_mark.claim(self.path, map(self._folder, self.steps()), store)}-step-"

    def _drop_snapshots(self, prefix: str, *saved: int) -> None:
        """Deletes this directory's snapshots that have no checkpoint.

        A shared file system may not yet list the step that was just `saved`. A snapshot that a
        reader has open is left for a later call.
        """
        kept = {f"{prefix}{step}" for step in (*self.steps(), *saved)}
        for name in () if self._store is None else self._store.snapshots():
            if name.startswith(prefix) and name not in kept:
                try:
                    self._store.delete_snapshot(name)
                except OSError as error:
                    if error.errno != errno.EBUSY:
                        raise
