"""`Plan`, a placement of tables on a mesh, and the `ShardedTables` that fill one."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_tbe import _checks, _manual, _ops
from jax_tbe._checks import describe
from jax_tbe._faults import raise_for_status
from jax_tbe._quantized import FormatName, QuantizedTable, row_format
from jax_tbe._reading import Shapes
from jax_tbe._storage import Storage
from jax_tbe._tables import PlacedTables, Unpacked
from jax_tbe.optim import State
from jax_tbe.sharding import _quantize, _shards
from jax_tbe.sharding._layout import Layout
from jax_tbe.sharding._placement import Piece, Placement, TableSpec, layout_of

Initializer: TypeAlias = Callable[[jax.Array, tuple[int, int], Any], jax.Array]

_NORMAL = jax.nn.initializers.normal(0.01)
_BLOCK_ELEMENTS = 1 << 18  # The values that `create` gives depend on this.


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """Where each table is. It comes from `jax_tbe.sharding.plan`; print it to see.

    Every shard of a JAX array has one shape. So tables of one dim and type are stacked in a few
    arrays, and each device's shard has the tables, or the parts of tables, that are placed on it.
    """

    mesh: Mesh
    tables: tuple[TableSpec, ...]
    placements: tuple[Placement, ...]
    report: str = dataclasses.field(default="", compare=False)

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.mesh, self.tables, self.placements))

    def __repr__(self) -> str:
        return f"Plan({len(self.tables)} tables on {self.mesh.size} devices)"

    def __str__(self) -> str:
        return self.report or repr(self)

    @functools.cached_property
    def layout(self) -> Layout:
        return layout_of(self.mesh.shape, self.tables, self.placements)

    @functools.cached_property
    def shapes(self) -> tuple[tuple[int, int], ...]:
        """Each table's `(rows, dim)`."""
        return tuple(table.shape for table in self.tables)

    @property
    def members(self) -> tuple[tuple[int, ...], ...]:
        """The tables in each array."""
        return self.layout.members

    @functools.cached_property
    def array_shapes(self) -> tuple[tuple[int, int], ...]:
        """The shape of each of `ShardedTables.arrays`."""
        count = self.layout.count
        return tuple(
            (
                shelf.rows * count(shelf.row_axes),
                self.tables[members[0]].stored_width(shelf.width) * count(shelf.column_axes),
            )
            for shelf, members in zip(self.layout.shelves, self.members, strict=True)
        )

    def sharding(self, array: int, ndim: int = 2) -> NamedSharding:
        """Of one of `ShardedTables.arrays`, or with `ndim=1` of its per-row optimizer state."""
        return NamedSharding(self.mesh, self.layout.shelves[array].spec(ndim))

    def pieces(self, table: int) -> list[Piece]:
        """The pieces that make up one copy of a table."""
        home = self.layout.homes[table]
        width, dim = self.layout.shelves[home.shelf].width, self.tables[table].dim
        return [
            Piece(
                int(d),
                range(home.start[d], home.stop[d]),
                range(min(column * width, dim), min((column + 1) * width, dim)),
                home.shelf,
                int(home.base[d]),
            )
            for column, devices in enumerate(self.layout.holders(table))
            for d in devices
        ]

    def abstract(self) -> ShardedTables:
        """The tables as `jax.ShapeDtypeStruct`s, with their shardings."""
        arrays = (
            jax.ShapeDtypeStruct(shape, self.tables[t].stored_dtype, sharding=self.sharding(a))
            for a, (shape, (t, *_)) in enumerate(zip(self.array_shapes, self.members, strict=True))
        )
        return ShardedTables(tuple(arrays), self)  # type: ignore[arg-type]

    def build(self, read: Callable[[int, int, int], Any]) -> ShardedTables:
        """Makes the tables one shard at a time. A process reads only the rows of its own devices.

        Args:
          read: `read(table, start, stop)` gives those rows, as `[stop - start, dim]` floats. For a
            quantized table they are then quantized, unless they come as a `QuantizedTable`.
        """

        def stored(t: int, start: int, stop: int) -> Any:
            table, rows = self.tables[t], read(t, start, stop)
            wanted = dataclasses.replace(table, rows=stop - start)
            found = TableSpec.of(f"read({t}, {start}, {stop})", rows)
            if found.shape != wanted.shape or (found.format and found.dtype != table.dtype):
                raise ValueError(f"read({t}, {start}, {stop}): expected {wanted}, got {found}")
            if isinstance(rows, QuantizedTable):
                return rows.data
            if table.format:
                op = _ops.Quantize(wanted.shape, table.format, table.half_scales)
                return op(np.asarray(rows, found.dtype), np.int32(start))[1]
            return rows

        arrays = (
            _shards.build(self.mesh, self.layout, a, self.tables[members[0]], 2, stored)
            for a, members in enumerate(self.members)
        )
        return ShardedTables(tuple(arrays), self)

    def place(self, tables: Sequence[Any]) -> ShardedTables:
        """Copies whole tables to their devices. It takes slices, so they may be mapped files."""
        found = [TableSpec.of(f"tables[{t}]", x) for t, x in enumerate(_checks.table_list(tables))]
        if [table.shape for table in found] != list(self.shapes):
            raise ValueError(
                f"tables: expected the plan's shapes, {list(self.shapes)}, got "
                f"{[table.shape for table in found]}"
            )

        def read(t: int, start: int, stop: int) -> Any:
            table = tables[t]
            if isinstance(table, QuantizedTable):
                data: Any = _shards.rows_of(table.data, start, stop)
                return dataclasses.replace(table, data=data)
            return _shards.rows_of(table, start, stop)

        return self.build(read)

    def create(
        self, key: jax.Array, init: Initializer | Sequence[Initializer] = _NORMAL
    ) -> ShardedTables:
        """Random tables, made one shard at a time. The values do not depend on the placement.

        Args:
          key: a JAX random key, the same in every process.
          init: `init(key, shape, dtype)`, as in `jax.nn.initializers`; one, or one a table. It is
            called on blocks of rows, so it must not scale by the number of rows.
        """
        inits = list(init) if isinstance(init, list | tuple) else [init] * len(self.tables)
        if len(inits) != len(self.tables) or not all(map(callable, inits)):
            raise ValueError(
                f"init: expected a function, or one for each of {len(self.tables)} tables, got "
                f"{describe(init)}"
            )
        _shards.refuse_under_jit()
        words, impl = np.asarray(jax.random.key_data(key)), jax.random.key_impl(key)

        @functools.lru_cache(maxsize=1)
        def block(t: int, number: int, size: int) -> np.ndarray:
            shape = size, self.tables[t].dim
            return np.asarray(_random_rows(inits[t], shape, impl, words, t, number))

        def read(t: int, start: int, stop: int) -> np.ndarray:
            rows, dim = self.shapes[t]
            size = max(_BLOCK_ELEMENTS // dim, 1)
            size = min(size, 256) if rows <= 1024 else size
            blocks = [block(t, i, size) for i in range(start // size, (stop - 1) // size + 1)]
            return np.concatenate(blocks)[start % size :][: stop - start]

        return self.build(read)

    def place_state(self, state: State) -> State:
        """Copies whole tables' optimizer state to its devices, by slices as `place` does."""
        if len(state.slots) != len(self.tables):
            raise ValueError(
                f"state: expected that of {len(self.tables)} tables, got {len(state.slots)}"
            )
        slots = []
        for a, members in enumerate(self.members):
            ranks = {name: len(x.shape) for name, x in state.slots[members[0]].items()}
            for t in members:
                expected = {name: self.shapes[t][:rank] for name, rank in ranks.items()}
                if (found := {k: tuple(x.shape) for k, x in state.slots[t].items()}) != expected:
                    raise ValueError(f"state.slots[{t}]: expected {expected}, got {found}")

            def read(name: str, t: int, start: int, stop: int) -> Any:
                return _shards.rows_of(state.slots[t][name], start, stop)

            like = TableSpec(*self.shapes[members[0]])
            slots.append(
                {
                    name: _shards.build(
                        self.mesh, self.layout, a, like, rank, functools.partial(read, name)
                    )
                    for name, rank in ranks.items()
                }
            )
        count = np.asarray(state.count)
        everywhere = NamedSharding(self.mesh, PartitionSpec())
        return state._replace(
            count=jax.make_array_from_callback((), everywhere, lambda _: count), slots=tuple(slots)
        )

    def gather_state(self, state: State) -> State:
        """The inverse of `place_state`, in NumPy arrays. Every process must call it."""
        slots: list[dict[str, Any]] = [{} for _ in self.tables]
        for members, arrays in zip(self.members, state.slots, strict=True):
            for name, array in arrays.items():
                like = TableSpec(*self.shapes[members[0]])
                for t, whole in _shards.gather(self.layout, members, like, array).items():
                    slots[t][name] = whole
        return state._replace(count=np.asarray(state.count), slots=tuple(slots))  # type: ignore[arg-type]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ShardedTables(PlacedTables):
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
            found |= _shards.gather(plan.layout, members, plan.tables[members[0]], array)
        return [
            QuantizedTable(found[t], x.dtype, x.dim, x.half_scales) if x.format else found[t]
            for t, x in enumerate(plan.tables)
        ]

    def quantize(self, format: FormatName, *, half_scales: bool = False) -> ShardedTables:
        """`jax_tbe.quantize` of every table, with each row staying on its devices."""
        row_format(format)
        self._unpacked(floats=True)
        tables = (
            dataclasses.replace(table, dtype=format, half_scales=bool(half_scales))
            for table in self.plan.tables
        )
        plan = dataclasses.replace(self.plan, tables=tuple(tables), report="")
        traced, arrays = _checks.is_traced(*self.arrays), []
        for a, array in enumerate(self.arrays):
            status, data = _quantize.of_shelf(
                plan.mesh, plan.tables, plan.placements, a, traced, array
            )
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
        if (found := [describe(array) for array in self.arrays]) != expected:
            raise ValueError(f"tables.arrays: expected the plan's, {expected}, got {found}")

    def _unpacked(self, floats: bool) -> Unpacked:
        plan = self.plan
        for t, table in enumerate(plan.tables if floats else ()):
            if table.format:
                raise TypeError(
                    f"tables[{t}]: expected a float table, got {table.dtype}. Quantized tables are "
                    "for serving, and have no gradient"
                )
        self.validate()
        formats = (plan.tables[members[0]].format for members in plan.members)
        storages = tuple(Storage(layout.number if layout else 0) for layout in formats)
        return Unpacked(self.shapes, storages, self.arrays, plan)

    def _with_arrays(self, arrays: Sequence[Any]) -> ShardedTables:
        return ShardedTables(tuple(arrays), self.plan)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _random_rows(
    init: Initializer, shape: tuple[int, int], impl: Any, words: Any, table: Any, block: Any
) -> jax.Array:
    key = jax.random.wrap_key_data(words, impl=impl)
    return init(jax.random.fold_in(jax.random.fold_in(key, table), block), shape, jnp.float32)
