"""One `Op` for each FFI target. xla_ffi/common/calls.cc is the other side of each.

With a `plan`, the tables are stacked in the plan's arrays. `shapes` and the readings still speak
of tables; operands, and whatever else a call has for each table, are then for each array.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jax_tbe import _merge
from jax_tbe._primitive import Aval, Op
from jax_tbe._quantized import RowFormat
from jax_tbe._reading import Reading, Shapes
from jax_tbe._storage import Storage

FLOAT32, INT32 = np.dtype(np.float32), np.dtype(np.int32)


class Stacking(Protocol):
    """What calls need of a `jax_tbe.sharding.Plan`."""

    @property
    def members(self) -> tuple[tuple[int, ...], ...]:
        """The tables in each array."""

    @property
    def array_shapes(self) -> Shapes:
        """The shape of each array."""


def _layout(shapes: Shapes, readings: Sequence[Reading]) -> list[int]:
    tables = [len(shapes), *(n for shape in shapes for n in shape)]
    return [*tables, len(readings), *(n for reading in readings for n in reading.spec())]


@dataclasses.dataclass(frozen=True)
class Lookup(Op, target="jax_tbe_lookup"):
    """(ids, offsets, [weights], each table's rows and [index]) -> output, [winners]."""

    shapes: Shapes
    storages: tuple[Storage, ...]
    reading: Reading
    out_dtype: np.dtype
    winners: bool
    plan: Stacking | None = None

    def results(self) -> list[Aval]:
        shape = self.reading.output_shape(self.shapes)
        return [Aval(shape, self.out_dtype), *[Aval((math.prod(shape),), INT32)] * self.winners]

    def spec(self) -> list[int]:
        storages = (n for storage in self.storages for n in storage)
        return [*_layout(self.shapes, [self.reading]), *storages, self.winners]

    def vmap(
        self, operands: Sequence[Any], axes: Sequence[int | None]
    ) -> tuple[Sequence[jax.Array], Sequence[int | None]]:
        """Mapped bags of unmapped tables are one larger batch, with one table gradient."""
        count = 2 + self.reading.weighted
        keyed = any(storage.keyed for storage in self.storages)  # Those have no gradient.
        if keyed or any(axis is not None for axis in axes[count:]):
            return super().vmap(operands, axes)
        merged = _merge.Merged(self.reading, operands[:count], axes[:count])
        op = dataclasses.replace(self, reading=merged.reading)
        status, *results = op(*merged.operands, *operands[count:])
        parts = [
            merged.split(self.shapes, result).reshape(merged.lanes, *aval.shape)
            for result, aval in zip(results, self.results(), strict=True)
        ]
        return [status, *parts], [None, *[0] * len(parts)]


@dataclasses.dataclass(frozen=True)
class WeightGrad(Op, target="jax_tbe_weight_grad"):
    """(term, *tables) -> the gradient of the per-id weights."""

    shapes: Shapes
    reading: Reading
    plan: Stacking | None = None

    def results(self) -> list[Aval]:
        return [Aval((self.reading.capacity,), FLOAT32)]

    def spec(self) -> list[int]:
        return _layout(self.shapes, [self.reading])


@dataclasses.dataclass(frozen=True)
class DenseGrad(Op, target="jax_tbe_dense_grad"):
    """(*terms, [*tables]) -> a gradient for each table whose dtype is not None."""

    shapes: Shapes
    readings: tuple[Reading, ...]
    dtypes: tuple[str | None, ...]
    plan: Stacking | None = None
    # Whether the tables are given, for the gradients to be split alike.
    beside_tables: bool = False

    def results(self) -> list[Aval]:
        pairs = zip(self.plan.array_shapes if self.plan else self.shapes, self.dtypes, strict=True)
        return [Aval(shape, np.dtype(dtype)) for shape, dtype in pairs if dtype]

    def spec(self) -> list[int]:
        return [*_layout(self.shapes, self.readings), *map(bool, self.dtypes)]


@dataclasses.dataclass(frozen=True)
class Norm(Op, target="jax_tbe_norm"):
    """(*terms) -> the gradient's 2-norm."""

    shapes: Shapes
    readings: tuple[Reading, ...]

    def results(self) -> list[Aval]:
        return [Aval((), FLOAT32)]

    def spec(self) -> list[int]:
        return _layout(self.shapes, self.readings)


@dataclasses.dataclass(frozen=True)
class Compact(Op, target="jax_tbe_compact"):
    """(*terms) -> each table's distinct rows and their gradients, flat."""

    shapes: Shapes
    readings: tuple[Reading, ...]
    capacities: tuple[int, ...]

    def results(self) -> list[Aval]:
        values = sum(n * dim for n, (_, dim) in zip(self.capacities, self.shapes, strict=True))
        return [Aval((sum(self.capacities),), INT32), Aval((values,), FLOAT32)]

    def spec(self) -> list[int]:
        return [*_layout(self.shapes, self.readings), *self.capacities]


class Training(NamedTuple):
    """How one table is trained."""

    kind: int
    settings: int
    seed: int
    stochastic_rounding: bool


@dataclasses.dataclass(frozen=True)
class Update(Op, target="jax_tbe_update"):
    """(*terms, settings, count, *arrays) -> count, *arrays, in place.

    `arrays` holds each trained table followed by its state.
    """

    shapes: Shapes
    readings: tuple[Reading, ...]
    optimizers: int
    training: tuple[Training | None, ...]
    arrays: tuple[Aval, ...]
    plan: Stacking | None = None
    only_scale: tuple[int, ...] = ()  # The `Training.settings` of rules that are `only_scale`.

    def results(self) -> list[Aval]:
        return [Aval((), INT32), *self.arrays]

    def spec(self) -> list[int]:
        training = (n for how in self.training for n in how or (-1,))
        return [*_layout(self.shapes, self.readings), self.optimizers, *training]

    def aliases(self, operands: int) -> dict[int, int]:
        first = operands - len(self.arrays)
        return {first + i: 2 + i for i in range(len(self.arrays))}


@dataclasses.dataclass(frozen=True)
class Quantize(Op, target="jax_tbe_quantize"):
    """(float rows, the first one's number for errors) -> quantized rows."""

    shape: tuple[int, int]
    format: RowFormat
    half_scales: bool

    def results(self) -> list[Aval]:
        return [Aval((self.shape[0], self.format.row_bytes(self.shape[1])), np.dtype(np.uint8))]

    def spec(self) -> list[int]:
        return [*self.shape, self.format.number, self.half_scales]


@dataclasses.dataclass(frozen=True)
class FindRows(Op, target="jax_tbe_find_rows"):
    """(ids, offsets, [index]) -> each id's stored row, or -1."""

    shape: tuple[int, int]
    storage: Storage
    reading: Reading

    def results(self) -> list[Aval]:
        return [Aval((self.reading.capacity,), INT32)]

    def spec(self) -> list[int]:
        return [
            *_layout((self.shape,), [self.reading]),
            self.storage.index_kind,
            self.storage.num_ids,
        ]


@dataclasses.dataclass(frozen=True)
class WriteRows(Op, target="jax_tbe_write_rows"):
    """(table, rows or -1, values) -> table, in place. Only the CPU has it."""

    table: Aval
    count: int

    def results(self) -> list[Aval]:
        return [self.table]

    def spec(self) -> list[int]:
        return [self.table.shape[0], self.count, self.table.shape[1]]

    def aliases(self, operands: int) -> dict[int, int]:
        return {0: 1}


@dataclasses.dataclass(frozen=True)
class Report(Op, target="jax_tbe_report"):
    """(another call's status) -> nothing. A fault of a setting or a row becomes this call's."""

    def results(self) -> list[Aval]:
        return []

    def spec(self) -> list[int]:
        return []
