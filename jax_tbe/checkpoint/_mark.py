"""The file that marks a directory of checkpoints as ours, and names its snapshots."""

import os
import uuid
from collections.abc import Iterable
from pathlib import Path

import jax

from jax_tbe.checkpoint import _step


def claim(path: Path, folders: Iterable[Path], store: Path | None) -> str:
    """Marks the directory, and gives the mark's name.

    The name is random, so that directories which share a store leave each other's snapshots alone.
    """
    if not _marks(path):
        for folder in folders:  # Or `keep` would delete what somebody else has written.
            _step.read_manifest(folder)
        if jax.process_index() == 0:
            path.mkdir(parents=True, exist_ok=True)
            (path / f"jax_tbe-{uuid.uuid4().hex}").touch()
    _step.barrier()
    if not (marks := _marks(path)):
        raise OSError(f"path: expected all processes to share {path}")
    if store:
        _refuse_copy(marks[0], store)
    return marks[0].name


def _marks(path: Path) -> list[Path]:
    return sorted(path.glob("jax_tbe-" + "[0-9a-f]" * 32))


def _refuse_copy(mark: Path, store: Path) -> None:
    """A copy has the name of its original, whose snapshots in the same store it would delete."""
    noted, own = mark.read_bytes(), bytes(mark.parent) + b"\0" + bytes(store)
    last_path, _, last_store = map(os.fsdecode, noted.partition(b"\0"))
    original = Path(last_path, mark.name)
    if last_store == str(store) and original.exists() and not mark.parent.samefile(last_path):
        raise ValueError(
            f"path: expected {last_path}, which has the snapshots in {store}, got its copy "
            f"{mark.parent}. Use a copy of the store too, or move the original away"
        )
    if noted != own and jax.process_index() == 0:
        mark.write_bytes(own)
