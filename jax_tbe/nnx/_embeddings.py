"""`Embeddings`: named tables, read by named features."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jax_tbe import _checks, ssd
from jax_tbe._bags import Bags
from jax_tbe._checks import MAX_COUNT, MAX_DIM, describe
from jax_tbe._convert import as_array, to_device
from jax_tbe._jagged import select_features
from jax_tbe._keys import Keys
from jax_tbe._lookup import lookup
from jax_tbe._quantized import FormatName
from jax_tbe._reading import Pooling
from jax_tbe._serving import quantize
from jax_tbe._storage import Storage, stored
from jax_tbe._tables import any_tables
from jax_tbe.nnx._tape import Tape
from jax_tbe.sharding import Plan, ShardedTables, TableSpec, plan


@dataclasses.dataclass(frozen=True)
class Table:
    """A table for `Embeddings` to create.

    Attributes:
      rows: ids run from 0 to `rows - 1`.
      dim: the elements in a row.
      dtype: float32, bfloat16 or float16.
      init: `(key, shape, dtype) -> array`. By default normal with variance `1 / dim`, as in
        `nnx.Embed`.
    """

    rows: int
    dim: int
    dtype: DTypeLike = jnp.float32
    init: Callable[..., jax.Array] | None = None

    def __post_init__(self) -> None:
        _checks.integer("rows", self.rows, 0, MAX_COUNT)
        _checks.integer("dim", self.dim, 1, MAX_DIM)
        _checks.float_dtype("dtype", self.dtype)

    @property
    def shape(self) -> tuple[int, int]:
        """`(rows, dim)`."""
        return self.rows, self.dim

    @property
    def initializer(self) -> Callable[..., jax.Array]:
        """`init`, with the default filled in."""
        return self.init or _normal


def _normal(key: jax.Array, shape: tuple[int, int], dtype: DTypeLike) -> jax.Array:
    return jax.nn.initializers.normal(shape[1] ** -0.5)(key, shape, dtype)


@functools.partial(jax.jit, static_argnums=0)
def _create(table: Table, key: jax.Array) -> jax.Array:
    return table.initializer(key, table.shape, table.dtype)


class TableParam(nnx.Param[Any]):
    """A module's tables. It is a `Param`, so whatever trains or saves parameters includes them."""


class Embeddings(nnx.Module):
    """Embedding tables that give each named feature its pooled rows.

    `jax_tbe.nnx.grad` and `jax_tbe.nnx.Optimizer` train them sparsely. Flax's own `nnx.grad` and
    `nnx.Optimizer` train them too, with table-sized gradients.

    Args:
      tables: by name, a `Table` to create, or a table to use: anything that `lookup` takes. A store
        cannot be one.
      features: by name, the table that each feature reads. By default, each table has one feature
        of its own name.
      pooling: "sum", "mean", "max" or "none"; for all features, or for each by name.
      out_dtype: float32, bfloat16 or float16.
      skip_bad_ids: treat ids that are out of range as padding.
      sharding: a mesh over which to spread the tables, or a `jax_tbe.sharding.Plan` for them.
        If the tables have different optimizers, or some are frozen, it must be a plan that was
        given those.
      rngs: its `params` stream creates the tables. Needed only for a `Table`.

    Attributes:
      tables: the variable that holds the list of tables, or their `ShardedTables`.
      table_names: in the order given.
      feature_names: in the order given, which is the order that a `Bags` must have.
    """

    tape: Tape  # There only while a sparse gradient is being taken.

    def __init__(
        self,
        tables: Mapping[str, Any],
        features: Mapping[str, str] | None = None,
        *,
        pooling: Pooling | Mapping[str, Pooling] = "sum",
        out_dtype: DTypeLike = jnp.float32,
        skip_bad_ids: bool = False,
        sharding: Mesh | Plan | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        _refuse_stores(tables)
        self.table_names = _names("tables", tables)
        features = {name: name for name in tables} if features is None else features
        self.feature_names = _names("features", features)
        expect_among("features' tables", list(features.values()), self.table_names)
        self.feature_tables = tuple(self.table_names.index(name) for name in features.values())
        poolings = one_for_each("pooling", pooling, self.feature_names)
        expect_among("pooling", poolings, get_args(Pooling))
        self.poolings = tuple(poolings)
        self.out_dtype = _checks.float_dtype("out_dtype", out_dtype)
        self.skip_bad_ids = bool(skip_bad_ids)
        if rngs is None and any(isinstance(table, Table) for table in tables.values()):
            raise ValueError("rngs: expected an nnx.Rngs to create a Table, got None")
        if sharding is None:
            self._hold(_apart([_whole(name, table, rngs) for name, table in tables.items()]))
        else:
            self._hold(_sharded(tables, sharding, self.feature_tables, rngs))

    def __call__(
        self, bags: Bags | Mapping[str, Any], features: Sequence[str] | None = None
    ) -> dict[str, jax.Array]:
        """Looks features up. All those that have the same pooling take one kernel call.

        Args:
          bags: one `Bags` of all the features, which is fastest. Or, for any of the features by
            name, a `Bags` of that one, or its ids as `[batch]` or `[batch, width]` padded with -1.
          features: the features of a `Bags`, if they are not `feature_names`.

        Returns:
          By feature, `[batch, dim]`. With the pooling "none" there is a row for each id:
          `[capacity, dim]` for a `Bags`, and `[*ids.shape, dim]` for an array.
        """
        names = self._features_of(bags, features)
        groups: dict[Any, list[str]] = {}
        for name in names:
            pooling = self.poolings[self.feature_names.index(name)]
            groups.setdefault((pooling, name if pooling == "none" else None), []).append(name)
        outputs: dict[str, jax.Array] = {}
        for (pooling, _), group in groups.items():
            parts = self._lookup(_bags_of(group, names, bags), group, pooling)
            if pooling == "none" and isinstance(bags, Mapping):
                ids = bags[group[0]]
                if not isinstance(ids, Bags):
                    parts = [parts[0].reshape(*np.shape(ids), parts[0].shape[1])]
            outputs.update(zip(group, parts, strict=True))
        return {name: outputs[name] for name in names}

    def quantize(self, format: FormatName, *, half_scales: bool = False) -> Embeddings:
        """A new module for serving, with the same features and every table quantized."""
        served = nnx.clone(self)
        tables = self.tables.get_value()
        if isinstance(tables, ShardedTables):
            served._hold(tables.quantize(format, half_scales=half_scales))
        else:
            served._hold([quantize(table, format, half_scales=half_scales) for table in tables])
        return served

    def by_name(self) -> dict[str, Any]:
        """Each whole table. Sharded ones are gathered on the host, by every process.

        The others are the module's own arrays, which the next `jit_step` call frees.
        """
        tables = self.tables.get_value()
        whole = tables.gather() if isinstance(tables, ShardedTables) else tables
        return dict(zip(self.table_names, whole, strict=True))

    def _hold(self, tables: Any) -> None:
        trainable = Storage() in any_tables(tables).storages
        # With the names beside them, a checkpoint can refuse tables that are in another order.
        self.tables = (TableParam if trainable else nnx.Variable)(
            tables, table_names=self.table_names
        )

    def _features_of(self, bags: Any, features: Sequence[str] | None) -> tuple[str, ...]:
        if isinstance(bags, Mapping) and features is None:
            expect_among("bags", _names("bags", bags), self.feature_names)
            # Not the mapping's order, which jit changes.
            return tuple(name for name in self.feature_names if name in bags)
        if not isinstance(bags, Bags):
            raise TypeError(
                "bags: expected a Bags, or a dict by feature name and no `features`, got "
                f"{describe(bags)}"
            )
        if isinstance(features, str):
            raise TypeError(f"features: expected a list of names, got {features!r}")
        names = self.feature_names if features is None else tuple(features)
        expect_among("features", names, self.feature_names)
        if len(set(names)) != len(names):
            raise ValueError(f"features: expected each name once, got {list(names)}")
        if bags.batch_size != 0 and len(bags.batch_sizes) != len(names):
            raise ValueError(
                f"bags: expected {len(names)} features, {list(names)}, got {len(bags.batch_sizes)}"
            )
        return names

    def _lookup(self, bags: Bags, names: list[str], pooling: Pooling) -> Sequence[jax.Array]:
        tables = self.tables.get_value()
        read = tuple(self.feature_tables[self.feature_names.index(name)] for name in names)
        options: dict[str, Any] = {
            "feature_tables": read,
            "pooling": pooling,
            "out_dtype": self.out_dtype,
            "skip_bad_ids": self.skip_bad_ids,
        }
        if hasattr(self, "tape"):
            output = self.tape.lookup(tables, bags, tuple(options.items()))
        else:
            output = lookup(tables, bags, **options)
        if isinstance(output, tuple):
            return output
        # XLA cancels this split against a concatenation of the outputs, and their gradients too.
        shapes = any_tables(tables).shapes
        return jax.lax.split(output, [shapes[t][1] for t in read], axis=1)


def trainable_modules(model: Any) -> dict[str, Embeddings]:
    """By path, the model's `Embeddings`, but for those that have only serving tables."""
    return {
        "/".join(map(str, path)) or ".": node
        for path, node in nnx.iter_graph(model)
        if isinstance(node, Embeddings) and isinstance(node.tables, TableParam)
    }


def expect_among(name: str, values: Sequence[Any], known: Sequence[str]) -> None:
    for value in values:
        _checks.one_of(name, value, known)


def one_for_each(name: str, value: Any, names: Sequence[str]) -> list[Any]:
    """One setting for each of `names`, from a mapping or from a value that all share."""
    if not isinstance(value, Mapping):
        return [value] * len(names)
    if set(value) != set(names):
        raise ValueError(f"{name}: expected an entry for each of {list(names)}, got {list(value)}")
    return [value[key] for key in names]


def _names(name: str, mapping: Any) -> tuple[str, ...]:
    if not isinstance(mapping, Mapping) or {type(key) for key in mapping} != {str}:
        raise TypeError(f"{name}: expected a dict with str keys, got {describe(mapping)}")
    return tuple(mapping)


def _refuse_stores(tables: Any) -> None:
    for table in tables.values() if isinstance(tables, Mapping) else [tables]:
        if isinstance(table, ssd.Store | ssd.ShardedStore | ssd.Table):
            raise TypeError(
                f"tables: expected tables in memory, got a jax_tbe.ssd.{type(table).__name__}. A "
                "module cannot hold a store: call store.sparse_vjp before the model and "
                "store.apply after it (docs/flax.md), or serve from store.view()[t].to_table()"
            )


def _whole(name: str, table: Any, rngs: Any) -> Any:
    table = _create(table, rngs.params()) if isinstance(table, Table) else table
    stored(f"tables[{name!r}]", table)
    return to_device(table) if isinstance(table, np.ndarray) else table


def _apart(tables: list[Any]) -> list[Any]:
    """Copies an array that comes again, since a step cannot be donated one twice."""
    firsts: dict[int, int] = {}
    return [
        jnp.copy(x) if isinstance(x, jax.Array) and firsts.setdefault(id(x), t) != t else x
        for t, x in enumerate(tables)
    ]


def _sharded(
    tables: Mapping[str, Any], sharding: Any, feature_tables: tuple[int, ...], rngs: Any
) -> ShardedTables:
    specs = tuple(TableSpec.of(f"tables[{name!r}]", table) for name, table in tables.items())
    if isinstance(sharding, Mesh):
        sharding = plan(specs, sharding, feature_tables=feature_tables)
    if not isinstance(sharding, Plan):
        raise TypeError(f"sharding: expected a Mesh or a Plan, got {describe(sharding)}")
    if sharding.tables != specs:
        raise ValueError(f"sharding: expected a plan for {specs}, got one for {sharding.tables}")
    new = [table.initializer for table in tables.values() if isinstance(table, Table)]
    if 0 < len(new) < len(tables):
        raise ValueError("tables: expected all or none to be a Table with `sharding`, got some")
    return sharding.create(rngs.params(), new) if new else sharding.place(list(tables.values()))


def _bags_of(group: list[str], names: tuple[str, ...], bags: Bags | Mapping[str, Any]) -> Bags:
    """One `Bags` of the features in `group`."""
    if isinstance(bags, Bags):
        whole = len(group) == len(names)
        return bags if whole else select_features(bags, [names.index(name) for name in group])
    parts: list[Any] = [
        bags[name]
        if isinstance(bags[name], Bags | Keys)
        else as_array(f"bags[{name!r}]", bags[name])
        for name in group
    ]
    if not any(isinstance(part, Bags) for part in parts):
        return Bags.from_padded(parts)
    parts = [part if isinstance(part, Bags) else Bags.from_padded([part]) for part in parts]
    for name, part in zip(group, parts, strict=True):
        if len(part.batch_sizes) != 1:
            raise ValueError(f"bags[{name!r}]: expected one feature, got {len(part.batch_sizes)}")
    return Bags.concatenate(parts)
