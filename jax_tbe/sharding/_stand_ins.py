"""Batch-sized tables that an optimizer trains in place of a shelf that is split by column."""

import abc
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jax_tbe import _ops
from jax_tbe._bags import PADDING_ID
from jax_tbe._native import cpu
from jax_tbe._primitive import Aval
from jax_tbe._term import rows_term, term_operands
from jax_tbe.optim._kinds import KINDS
from jax_tbe.sharding._arrays import pad_to, reduced, share, take_columns, take_rows
from jax_tbe.sharding._layout import Shelf
from jax_tbe.sharding._status import run

_SGD = _ops.Training(KINDS["sgd"].number, 0, 0, stochastic_rounding=False)


class StandIn(abc.ABC):
    """An equal share, for each column shard, of the distinct rows `ids` that a batch read.

    Attributes:
      own: the shelf's row for each of this device's, or padding.
      gradient: theirs.
    """

    gradient: jax.Array

    def __init__(self, shelf: Shelf, ids: jax.Array) -> None:
        self._shelf, self._parts = shelf, jax.lax.axis_size(shelf.column_axes)
        size = share(len(ids), self._parts)
        self._rows = pad_to(ids, 0, size * self._parts, PADDING_ID)
        first = jax.lax.axis_index(shelf.column_axes) * size
        self.own = jax.lax.dynamic_slice_in_dim(self._rows, first, size)

    def read(self, array: jax.Array) -> jax.Array:
        """What stands for the shelf, or for an array of its state."""
        return array.at[self.own].get(mode="clip") if array.ndim == 1 else self._read_matrix(array)

    def write(self, array: jax.Array, new: jax.Array) -> jax.Array:
        """`array` after the step that took `read(array)` to `new`."""
        if array.ndim == 1:
            return self._set(array, self._of_all(new))
        return self._write_matrix(array, new)

    @abc.abstractmethod
    def _read_matrix(self, array: jax.Array) -> jax.Array: ...

    @abc.abstractmethod
    def _write_matrix(self, array: jax.Array, new: jax.Array) -> jax.Array: ...

    def _traded(self, parts: jax.Array) -> jax.Array:
        flat = parts.reshape(len(self._rows), -1)
        return jax.lax.all_to_all(flat, self._shelf.column_axes, 0, 0, tiled=True)

    def _of_all(self, own: jax.Array) -> jax.Array:
        return jax.lax.all_gather(own, self._shelf.column_axes, tiled=True)

    def _set(self, array: jax.Array, values: jax.Array) -> jax.Array:
        return array.at[self._rows].set(values, mode="drop", wrap_negative_indices=False)


class WholeRows(StandIn):
    """The rows at full width, for which the shards trade parts. It suits any rule."""

    def __init__(self, shelf: Shelf, ids: jax.Array, values: jax.Array) -> None:
        super().__init__(shelf, ids)
        self.gradient = self._widened(pad_to(values, 0, len(self._rows)))

    def _widened(self, columns: jax.Array) -> jax.Array:
        parts = self._traded(columns).reshape(self._parts, len(self.own), -1)
        return take_columns(parts, np.arange(self._shelf.dim)[None])[0]

    def _read_matrix(self, array: jax.Array) -> jax.Array:
        parts = [take_rows(array, rows) for rows in jnp.split(self._rows, self._parts)]
        return self._widened(jnp.concatenate(parts))  # In parts, as `take_columns` explains.

    def _write_matrix(self, array: jax.Array, new: jax.Array) -> jax.Array:
        columns = np.arange(self._parts * self._shelf.width).reshape(self._parts, -1)
        columns[columns >= self._shelf.dim] = -1
        rows = self._traded(take_columns(new[None], columns))
        if array.dtype == jnp.float32:
            return self._set(array, rows)
        # XLA's scatter of 16-bit floats copies the whole array.
        change = take_rows(array, self._rows).astype(jnp.float32) - rows.astype(jnp.float32)
        ones = jnp.ones(len(rows), jnp.float32)
        return _subtract(array, self._rows, change, ones, _SGD, jnp.int32(0))


class RowNorms(StandIn):
    """One column of zeros, whose gradient is each whole row's root mean square.

    It suits a rule that is `only_scale`. The step that the rule takes here shows each row's scale,
    so only a few numbers a row are exchanged.
    """

    def __init__(
        self, shelf: Shelf, ids: jax.Array, values: jax.Array, how: _ops.Training, count: jax.Array
    ) -> None:
        super().__init__(shelf, ids)
        self._values, self._count = values, count
        self._sgd = _SGD._replace(seed=how.seed, stochastic_rounding=how.stochastic_rounding)
        squares = pad_to(jnp.square(values).sum(1), 0, len(self._rows))
        # Summed in one order, which a reduce-scatter does not promise, so that replicas stay equal.
        total = reduced(self._traded(squares).reshape(self._parts, -1, 1))
        self.gradient = jnp.sqrt(total / shelf.dim)

    def _read_matrix(self, array: jax.Array) -> jax.Array:
        return jnp.zeros_like(self.gradient)

    def _write_matrix(self, array: jax.Array, new: jax.Array) -> jax.Array:
        count = len(self._values)
        scales = self._of_all(jnp.where(new == 0, 0, -new / self.gradient))[:count, 0]
        rows = jnp.where(scales == 0, PADDING_ID, self._rows[:count])  # Refused ones, above all.
        return _subtract(array, rows, self._values, scales, self._sgd, self._count)


def _subtract(
    table: jax.Array,
    rows: jax.Array,
    values: jax.Array,
    scales: jax.Array,
    sgd: _ops.Training,
    count: jax.Array,
) -> jax.Array:
    """`table`, less `scales[i] * values[i]` at each of `rows` that is not padding."""
    term = rows_term((0,), (len(rows),), rows, values.ravel(), count)
    reading = dataclasses.replace(term.reading, weighted=True)
    term = dataclasses.replace(term, reading=reading, weights=scales)
    shapes = ((len(table), table.shape[1]),)
    op = _ops.Update(shapes, (reading,), 1, (sgd,), (Aval(table.shape, table.dtype),))
    rate = jnp.ones((1, cpu.MAX_SETTINGS), jnp.float32)
    return run(op, False, *term_operands(shapes, [term]), rate, count, table)[2]
