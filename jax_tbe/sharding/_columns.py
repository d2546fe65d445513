"""Cuts stored rows into column shards, and joins them again. Works on NumPy and JAX arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_tbe._convert import namespace
from jax_tbe.sharding._placement import TableSpec


def column_shard(table: TableSpec, rows: Any, shard: int, width: int) -> Any:
    """Shard number `shard`, of `width` columns. A quantized one has a copy of each row's header."""
    xp, layout = namespace(rows), table.format
    if width == table.dim and shard == 0:
        return rows
    if not layout:
        part = rows[:, shard * width : (shard + 1) * width]
        return xp.pad(part, ((0, 0), (0, width - part.shape[1])))
    header, step = layout.header.itemsize, layout.code_bytes(width)
    codes = rows[:, :-header][:, shard * step : (shard + 1) * step]
    codes = xp.pad(codes, ((0, 0), (0, layout.row_bytes(width) - header - codes.shape[1])))
    return xp.concatenate([codes, rows[:, -header:]], axis=1)


def whole_rows(table: TableSpec, shards: Sequence[np.ndarray], width: int) -> np.ndarray:
    """The inverse of `column_shard`."""
    layout = table.format
    if not layout:
        return np.concatenate(shards, axis=1)[:, : table.dim]
    header = layout.header.itemsize
    rows = np.zeros((len(shards[0]), layout.row_bytes(table.dim)), np.uint8)
    codes = np.concatenate([shard[:, : layout.code_bytes(width)] for shard in shards], axis=1)
    used = min(codes.shape[1], rows.shape[1] - header)
    rows[:, :used], rows[:, -header:] = codes[:, :used], shards[0][:, -header:]
    return rows
