"""Any table that `lookup` takes, as the kernels see it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax

from jax_tbe import _checks
from jax_tbe._checks import AnyArray
from jax_tbe._pruned import ALL_KEYS, PrunedTable
from jax_tbe._quantized import FORMATS, QuantizedTable

AnyTable: TypeAlias = AnyArray | QuantizedTable | PrunedTable


class Storage(NamedTuple):
    """The static facts that a table's arrays do not show."""

    format: int = 0  # A RowFormat's number, or 0 for floats.
    index_kind: int = 0  # None, an array, a hash map, or a hash map of store keys.
    num_ids: int = 0  # If there is an index of ids.

    @property
    def keyed(self) -> bool:
        return self.index_kind == 3

    def expect_whole_ids(self, name: str) -> None:
        """Without x64, a wide id may already have been cut to that of another row."""
        if self.num_ids >= 2**31 and jax.dtypes.canonicalize_dtype("int64") != "int64":
            raise ValueError(
                f"{name}: expected num_ids under 2**31 while jax_enable_x64 is off, got "
                f"{self.num_ids}. Turn it on, or use store keys"
            )


class Stored(NamedTuple):
    shape: tuple[int, int]  # Of the kept rows.
    storage: Storage
    arrays: tuple[Any, ...]  # The rows, then any index.


def stored(name: str, table: Any) -> Stored:
    if isinstance(table, PrunedTable) and not isinstance(table.rows, PrunedTable):
        table.validate()
        shape, storage, arrays = stored(f"{name}.rows", table.rows)
        index = (3, 0) if table.num_ids == ALL_KEYS else (1 + table.hashed, table.num_ids)
        storage = Storage(storage.format, *index)
        return Stored(shape, storage, (*arrays, table.index))
    if isinstance(table, QuantizedTable):
        table.validate()
        return Stored(table.shape, Storage(FORMATS[table.format].number), (table.data,))
    return Stored(_checks.table_shape(name, table), Storage(), (table,))


def all_stored(tables: Sequence[AnyTable]) -> list[Stored]:
    return [stored(f"tables[{t}]", table) for t, table in enumerate(_checks.table_list(tables))]
