"""Unpooled lookups. Each device writes the rows that it holds, and a reduce-scatter follows."""

import dataclasses
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_tbe import _ops
from jax_tbe._bags import PADDING_ID
from jax_tbe._reading import Reading, Term
from jax_tbe.sharding._batch import Batch, run, segment_of_each
from jax_tbe.sharding._layout import Axes, Shelf, pad_to, share
from jax_tbe.sharding._pooled import spread_faults


class UnpooledRoute:
    """The part of an unpooled batch that reads this device's shards of some shelves.

    It has the methods of `PooledRoute`. Ids stay where they are, and those of other shards become
    padding. The kernel takes one width a call, so there is a call for each split of the columns.

    Args:
      batch: the whole batch.
      shelves: those to read.
      once: let only one of the devices that hold a row read it, unless all are replicated.
    """

    def __init__(self, batch: Batch, shelves: Collection[int], once: bool) -> None:
        self._batch, layout = batch, batch.layout
        homes = [layout.homes[t] for t in batch.reading.feature_tables]
        groups: dict[tuple[int, Axes], list[int]] = {}
        for number in dict.fromkeys(home.shelf for home in homes if home.shelf in shelves):
            shelf = layout.shelves[number]
            groups.setdefault((shelf.width, shelf.column_axes), []).append(number)
        self._stays = all(layout.shelves[home.shelf].replicated for home in homes)

        ids = batch.ids
        feature = segment_of_each(batch.offsets[batch.first_bags[:-1]], len(ids))

        def of_feature(values: Sequence[np.ndarray]) -> jax.Array:
            return layout.mine(np.transpose(values), ids.dtype)[feature]

        started = ids >= of_feature([home.start for home in homes])
        rows = ids + of_feature([home.base - home.start for home in homes])
        weights = [] if batch.weights is None else [batch.weights]
        self._calls: list[tuple[Shelf, Reading, list[jax.Array]]] = []
        for group in groups.values():
            lasts = []
            for home in homes:
                reads = home.holds & (home.shelf in group)
                if once and not self._stays:
                    reads = reads & layout.first_copy(layout.shelves[home.shelf])
                lasts.append(np.where(reads, home.stop - 1, -1))
            held = jnp.where(started & (ids <= of_feature(lasts)), rows, PADDING_ID)
            reading = dataclasses.replace(
                batch.reading,
                feature_tables=tuple(h.shelf if h.shelf in group else group[0] for h in homes),
                capacity=len(ids),
                skip_bad_ids=False,
            )
            self._calls.append((layout.shelves[group[0]], reading, [held, batch.offsets, *weights]))

    def _first_column(self, shelf: Shelf) -> jax.Array:
        layout = self._batch.layout
        return layout.mine(layout.index(shelf.column_axes) * shelf.width, np.int32)

    def lookup(self, op: _ops.Lookup, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        batch, layout = self._batch, self._batch.layout
        count, dim = op.reading.output_shape(op.shapes)
        status, total = jnp.zeros_like(batch.status), batch.flags[:, None]
        for shelf, reading, bags in self._calls:
            local = _ops.Lookup(layout.shapes, op.storages, reading, _ops.FLOAT32, winners=False)
            latest, rows = run(local, batch.record, *bags, *arrays)
            status = jnp.where(status[0] != 0, status, latest)
            wide = jnp.zeros((len(rows), layout.count(shelf.column_axes) * shelf.width), rows.dtype)
            wide = jax.lax.dynamic_update_slice_in_dim(wide, rows, self._first_column(shelf), 1)
            total = total + wide[:count, :dim]
        total = total.astype(op.out_dtype)  # Each sum has one term that is not 0.
        if self._stays or count == 0:
            return [status, batch.own_part(total, 0) if batch.split else total]
        total = pad_to(total, 0, share(count, layout.devices) * layout.devices)
        part = jax.lax.psum_scatter(total, layout.axes, tiled=True)
        return [status, part if batch.split else batch.whole(part, 0, count)]

    def terms(self, term: Term, for_update: bool) -> list[Term]:
        batch, terms = self._batch, []
        cotangent = term.cotangent
        if batch.split:
            cotangent = batch.whole(cotangent, 0, batch.reading.capacity)
        cotangent = pad_to(cotangent, 0, len(batch.ids))
        for shelf, reading, bags in self._calls:
            own = cotangent
            if shelf.column_axes:
                width = batch.layout.count(shelf.column_axes) * shelf.width
                wide = pad_to(spread_faults(cotangent) if for_update else cotangent, 1, width)
                own = jax.lax.dynamic_slice_in_dim(wide, self._first_column(shelf), shelf.width, 1)
            terms.append(Term.of(reading, bags, own, None, term.after))
        return terms

    def to_positions(self, values: Sequence[jax.Array]) -> jax.Array:
        total = sum(values[1:], values[0])[: self._batch.reading.capacity]
        return jnp.where(self._batch.layout.me() == 0, total, 0) if self._stays else total
