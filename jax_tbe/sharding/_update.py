"""One device's part of an optimizer's step."""

import dataclasses
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp

from jax_tbe import _ops
from jax_tbe._bags import PADDING_ID
from jax_tbe._primitive import Aval
from jax_tbe._term import rows_term, term_operands
from jax_tbe.optim._kinds import KINDS
from jax_tbe.sharding._gradients import Gradient
from jax_tbe.sharding._layout import Layout
from jax_tbe.sharding._stand_ins import RowNorms, StandIn, WholeRows
from jax_tbe.sharding._status import first_fault, in_users_terms, place_of, run

_NUMBERED = list(KINDS.values())


def shelf_of_each_array(op: _ops.Update) -> list[int]:
    """The shelf that each of `op.arrays` is, or is the state of."""
    return [
        s
        for s, how in enumerate(op.training)
        if how
        for _ in range(1 + len(_NUMBERED[how.kind].slots))
    ]


def update(
    layout: Layout, op: _ops.Update, record: bool, operands: Iterator[jax.Array]
) -> list[jax.Array]:
    gradient = Gradient(layout, op.shapes, op.readings, operands, record)
    settings, count, *arrays = operands
    # A column shard can neither take a norm of a row, nor see which other rows a maximum's bad
    # gradient reaches.
    has_max = any(reading.pooling == "max" for reading in op.readings)
    trained = {s: how for s, how in enumerate(op.training) if how}
    needs_rows = [
        s
        for s, how in trained.items()
        if layout.shelves[s].column_axes
        and layout.shelves[s].rows
        and (has_max or not _NUMBERED[how.kind].elementwise)
    ]
    terms = gradient.of_shelves(trained.keys() - set(needs_rows), for_update=True)
    shapes = list(layout.shapes)
    stand_ins: dict[int, StandIn] = {}
    for s, (ids, values) in _compacted(layout, gradient, needs_rows).items():
        stand_ins[s] = (
            RowNorms(layout.shelves[s], ids, values, trained[s], count)
            if trained[s].settings in op.only_scale
            else WholeRows(layout.shelves[s], ids, values)
        )
        own, values = stand_ins[s].own, stand_ins[s].gradient
        shapes[s] = len(own), values.shape[1]
        ids = jnp.where(own >= 0, jnp.arange(len(own), dtype=jnp.int32), PADDING_ID)
        terms.append(rows_term((s,), (len(own),), ids, values.ravel(), count))

    pairs = list(zip(shelf_of_each_array(op), arrays, strict=True))
    inputs = [stand_ins[s].read(array) if s in stand_ins else array for s, array in pairs]
    terms = gradient.sealed(terms)
    local = dataclasses.replace(
        op,
        shapes=tuple(shapes),
        readings=tuple(term.reading for term in terms),
        arrays=tuple(Aval(array.shape, array.dtype) for array in inputs),
        plan=None,
    )
    status, count, *updated = run(
        local, False, *term_operands(local.shapes, terms), settings, count, *inputs
    )
    results = (
        stand_ins[s].write(array, new) if s in stand_ins else new
        for (s, array), new in zip(pairs, updated, strict=True)
    )
    shelf, row = place_of(status)
    for s, stand_in in stand_ins.items():
        row = jnp.where(shelf == s, stand_in.own.at[row].get(mode="clip"), row)
    status = in_users_terms(status, record, layout, shelf, row)
    return [first_fault([gradient.status, status]), count, *results]


def _compacted(
    layout: Layout, gradient: Gradient, shelves: Sequence[int]
) -> dict[int, tuple[jax.Array, jax.Array]]:
    """For each shelf, the distinct rows read and their gradients, with room for any batch."""
    if not shelves:
        return {}
    terms = gradient.sealed(gradient.of_shelves(shelves))
    most = max(sum(term.reading.capacity for term in gradient.terms), 1)
    sizes = tuple(
        min(most, shelf.rows) if s in shelves else 1 for s, shelf in enumerate(layout.shelves)
    )
    op = _ops.Compact(layout.shapes, tuple(term.reading for term in terms), sizes)
    _, ids, values = run(op, False, *term_operands(op.shapes, terms))
    each_ids = jax.lax.split(jnp.maximum(ids, PADDING_ID), sizes)  # A bad batch has no rows.
    each_values = jax.lax.split(values, [n * w for n, (_, w) in zip(sizes, op.shapes, strict=True)])
    return {s: (each_ids[s], each_values[s].reshape(sizes[s], -1)) for s in shelves}
