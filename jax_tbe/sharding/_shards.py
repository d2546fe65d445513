"""Moves one of a plan's arrays between the host and its devices."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding

from jax_tbe import _checks
from jax_tbe.sharding._columns import column_shard, whole_rows
from jax_tbe.sharding._layout import Layout
from jax_tbe.sharding._placement import TableSpec

_SLICE_ELEMENTS = 1 << 19


def refuse_under_jit() -> None:
    if _checks.is_compiling():
        raise TypeError(
            "sharded tables and their state are made and gathered through the host, so not under "
            "jit or eval_shape. Make this call outside; `plan.abstract()` gives the shapes alone"
        )


def rows_of(array: Any, start: int, stop: int) -> np.ndarray:
    # Slicing a JAX array would compile for each shape.
    return np.asarray((np.asarray(array) if isinstance(array, jax.Array) else array)[start:stop])


def build(
    mesh: Mesh,
    layout: Layout,
    array: int,
    like: TableSpec,
    ndim: int,
    read: Callable[[int, int, int], Any],
) -> jax.Array:
    """An array whose rows are of the type `like`. The host holds one shard at a time."""
    refuse_under_jit()
    shelf = layout.shelves[array]
    sharding = NamedSharding(mesh, shelf.spec(ndim))
    columns, step = layout.index(shelf.column_axes), max(_SLICE_ELEMENTS // like.dim, 1)
    shape = (shelf.rows, like.stored_width(shelf.width))[:ndim]
    shards: list[jax.Array] = []
    for d, device in enumerate(mesh.devices.flat):
        if device not in sharding.addressable_devices:
            continue
        if shards and not shelf.row_axes and (ndim == 1 or not shelf.column_axes):
            shards.append(jax.device_put(shards[0], device))
            continue
        shard = np.zeros(shape, like.stored_dtype)
        for t in layout.members[array]:
            home = layout.homes[t]
            for start in range(home.start[d], home.stop[d], step):
                stop = min(start + step, int(home.stop[d]))
                with jax.set_mesh(None):  # Processes read different rows, each by itself.
                    rows = np.asarray(read(t, start, stop))
                first = home.base[d] + start - home.start[d]
                shard[first : first + len(rows)] = (
                    rows if ndim == 1 else column_shard(like, rows, columns[d], shelf.width)
                )
        shards.append(jax.device_put(shard, device, may_alias=False).block_until_ready())
    counts = layout.count(shelf.row_axes), layout.count(shelf.column_axes)
    whole = tuple(n * count for n, count in zip(shape, counts, strict=False))
    return jax.make_array_from_single_device_arrays(whole, sharding, shards)


def gather(
    layout: Layout, tables: Sequence[int], like: TableSpec, array: jax.Array
) -> dict[int, np.ndarray]:
    """The whole of each of `tables`, which `array` holds."""
    refuse_under_jit()
    if not array.is_fully_addressable:
        array = multihost_utils.process_allgather(array, tiled=True)
    host, found = np.asarray(array), {}
    shelf = layout.shelves[layout.homes[tables[0]].shelf]
    tops = layout.index(shelf.row_axes) * shelf.rows
    for t in tables:
        home, holders = layout.homes[t], layout.holders(t)
        firsts, counts = tops + home.base, home.stop - home.start
        rows = np.concatenate([host[firsts[d] : firsts[d] + counts[d]] for d in holders[0]])
        split = rows.ndim == 2 and len(holders) > 1
        found[t] = whole_rows(like, np.hsplit(rows, len(holders)), shelf.width) if split else rows
    return found
