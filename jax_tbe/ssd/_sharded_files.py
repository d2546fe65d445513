"""What a `ShardedStore` keeps on disk: a store for each process, with a snapshot of each commit.

A commit has happened once every store has the snapshot with its number. No number is used twice.
"""

import errno
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from jax_tbe.ssd._engine import StoreError

RESERVED = "jax_tbe-sharded-"  # The start of the names of our own snapshots.
_COMMIT = RESERVED + "v1-commit-"


def store_path(path: Path, rank: int, count: int) -> Path:
    return path / f"store-{rank}-of-{count}"


def store_count(path: Path) -> int | None:
    """How many stores the directory was made with. None if it holds none."""
    counts = set()
    for name in sorted(_names(path)):
        if match := re.fullmatch(r"store-\d+-of-(\d+)", name):
            counts.add(int(match[1]))
        elif name != "lost+found":
            hint = ". To shard a Store, pass it to a new one's `load_from`"
            raise StoreError(
                errno.ENOTEMPTY,
                f"path: expected a ShardedStore or an empty directory, got {path}, which holds "
                f"{name}{hint * (path / 'MANIFEST').exists()}",
            )
    if len(counts) > 1:
        raise StoreError(f"path: expected one ShardedStore in {path}, got parts of several")
    return counts.pop() if counts else None


def snapshot_names(store: Path) -> list[str]:
    """Read without opening the store."""
    return _names(store / "snapshots")


def commit_name(number: int) -> str:
    return f"{_COMMIT}{number}"


def commit_numbers(names: Iterable[str]) -> set[int]:
    return {int(match[1]) for name in names if (match := re.fullmatch(_COMMIT + r"(\d+)", name))}


def last_commit(path: Path, names: Sequence[Sequence[str]]) -> int | None:
    """From each store's snapshots. None if the stores have never all been made."""
    for name in (name for own in names for name in own):
        if name.startswith(RESERVED) and not name.startswith(_COMMIT):
            raise StoreError(f"{path} has a newer format (the snapshot {name}). Upgrade jax_tbe")
    numbers = [commit_numbers(own) for own in names]
    if common := set.intersection(*numbers):
        return max(common)
    if set.union(*numbers) <= {0}:
        return None
    found = {store_path(path, i, len(names)).name: sorted(own) for i, own in enumerate(numbers)}
    raise StoreError(
        errno.ENOENT,
        f"path: expected a commit that all stores in {path} have, got {found}. A store is missing "
        "or is another run's, or a process is not on the host that has its directory",
    )


def _names(path: Path) -> list[str]:
    names = os.listdir(path) if path.exists() else []
    return [name for name in names if not name.startswith(".")]
