"""`ShardedTables`, and taking apart whichever kind of `tables` a call was given."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jax_tbe import _checks, _ops
from jax_tbe._faults import raise_for_status
from jax_tbe._quantized import FormatName, QuantizedTable, row_format
from jax_tbe._reading import Shapes
from jax_tbe._storage import Storage, all_stored
from jax_tbe.sharding import _manual, _programs, _shards
from jax_tbe.sharding._columns import column_shard
from jax_tbe.sharding._layout import pad_to, share

if TYPE_CHECKING:
    from jax_tbe.sharding._plan import Plan


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ShardedTables:
    """Tables that a `Plan` has placed. A pytree, which stands for the list of tables.

    `lookup`, `sparse_vjp`, `SparseGrad.zeros` and an optimizer's `init` and `apply` take it. The
    optimizer's `state.slots` then has one entry for each of `arrays`.

    Attributes:
      arrays: the sharded arrays in which the tables are stacked; see `Plan.pieces`.
      plan: static.
    """

    arrays: tuple[jax.Array, ...]
    plan: Plan = dataclasses.field(metadata={"static": True})

    def __len__(self) -> int:
        return len(self.plan.tables)

    def __repr__(self) -> str:
        return f"ShardedTables({len(self)} tables on {self.plan.mesh.size} devices)"

    @property
    def shapes(self) -> Shapes:
        """Each table's `(rows, dim)`."""
        return self.plan.shapes

    def gather(self) -> list[Any]:
        """Each whole table, as a NumPy array or a `QuantizedTable`. Every process must call it."""
        self.validate()
        plan = self.plan
        found: dict[int, Any] = {}
        for members, array in zip(plan.members, self.arrays, strict=True):
            found |= _shards.gather(plan, members, plan.tables[members[0]], array)
        return [
            QuantizedTable(found[t], x.dtype, x.dim, x.half_scales) if x.format else found[t]
            for t, x in enumerate(plan.tables)
        ]

    def quantize(self, format: FormatName, *, half_scales: bool = False) -> ShardedTables:
        """`jax_tbe.quantize` of every table, with each row staying on its devices."""
        row_format(format)
        float_tables(self)
        tables = (
            dataclasses.replace(table, dtype=format, half_scales=bool(half_scales))
            for table in self.plan.tables
        )
        plan = dataclasses.replace(self.plan, tables=tuple(tables), report="")
        traced, arrays = _checks.is_traced(*self.arrays), []
        for a, array in enumerate(self.arrays):
            status, data = _quantized(plan, a, traced, array)
            if not _checks.is_traced(status):
                raise_for_status(status)
            arrays.append(data)
        return ShardedTables(tuple(arrays), plan)

    def validate(self) -> None:
        """Raises unless the arrays are those that the plan describes."""
        if _manual.manual_axes():
            raise ValueError(
                "tables: expected a list of arrays inside shard_map, got ShardedTables. Make this "
                "call outside shard_map; it is split over the devices by itself"
            )
        plan = self.plan
        expected = [
            f"{plan.tables[members[0]].stored_dtype}{list(shape)}"
            for members, shape in zip(plan.members, plan.array_shapes, strict=True)
        ]
        if (found := [_checks.describe(array) for array in self.arrays]) != expected:
            raise ValueError(f"tables.arrays: expected the plan's, {expected}, got {found}")


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _quantized(new: Plan, array: int, record: bool, values: jax.Array) -> Any:
    shelf, table = new.layout.shelves[array], new.tables[new.members[array][0]]
    assert table.format
    op = _ops.Quantize(table.shape, table.format, table.half_scales)
    axes, parts = shelf.column_axes, new.layout.count(shelf.column_axes)

    def on_device(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        if axes:  # A scale is of the whole row.
            rows = pad_to(rows, 0, share(len(rows), parts) * parts)
            rows = jax.lax.all_to_all(rows, axes, 0, 1, tiled=True)[:, : table.dim]
        first = jax.lax.axis_index(axes) * len(rows) if axes else np.int32(0)
        status, data = _programs.quantize_rows(op, record, rows, first)
        if axes:
            data = jnp.hstack([column_shard(table, data, c, shelf.width) for c in range(parts)])
            data = jax.lax.all_to_all(data, axes, 1, 0, tiled=True)[: shelf.rows]
        return _programs.agreed(status, new.layout.axes), data

    specs = PartitionSpec(), shelf.spec()
    mapped = jax.shard_map(
        on_device, mesh=new.mesh, in_specs=shelf.spec(), out_specs=specs, check_vma=False
    )
    return mapped(values)


class Unpacked(NamedTuple):
    """A call's tables."""

    shapes: Shapes  # Of each table.
    storages: tuple[Storage, ...]  # Of each table, or with a plan, of each array.
    arrays: Sequence[Any]
    plan: Plan | None


def any_tables(tables: Any) -> Unpacked:
    if not isinstance(tables, ShardedTables):
        shapes, storages, arrays = zip(*all_stored(tables), strict=True)
        return Unpacked(shapes, storages, list(itertools.chain.from_iterable(arrays)), None)
    tables.validate()
    formats = (tables.plan.tables[members[0]].format for members in tables.plan.members)
    storages = tuple(Storage(layout.number if layout else 0) for layout in formats)
    return Unpacked(tables.shapes, storages, tables.arrays, tables.plan)


def float_tables(tables: Any) -> Unpacked:
    if not isinstance(tables, ShardedTables):
        shapes = _checks.table_shapes(tables)
        return Unpacked(shapes, (Storage(),) * len(shapes), tables, None)
    for t, table in enumerate(tables.plan.tables):
        if table.format:
            raise TypeError(
                f"tables[{t}]: expected a float table, got {table.dtype}. Quantized tables are for "
                "serving, and have no gradient"
            )
    return any_tables(tables)
