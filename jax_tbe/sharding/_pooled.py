"""Pooled lookups. Each device pools what it holds for the whole batch; one all-to-all follows.

All devices run one program, so each has the same *slots*. A slot reads one shelf, for a feature
that differs from device to device, and is left empty where a device has fewer features.
"""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jax_tbe import _ops
from jax_tbe._bags import PADDING_ID
from jax_tbe._reading import Reading, Term
from jax_tbe._storage import Storage
from jax_tbe.sharding._batch import Batch, Block, from_blocks, run, segment_of_each, to_blocks
from jax_tbe.sharding._layout import pad_to, share

_FEW_SHARDS = 8  # Sums of these are written out; XLA's own reduction is slow at them on the CPU.


class _Kind(NamedTuple):
    """What the slots of one exchange have in common."""

    width: int
    examples: int  # Of each device.
    stays: bool  # Whether each device reads just its own examples, so that nothing is exchanged.


_Received: TypeAlias = dict[_Kind, jax.Array]


class _Run(NamedTuple):
    """Neighbouring features that are put together in the same way."""

    kind: _Kind | None  # None if they are not read.
    shards: tuple[int, ...]  # By column, and by row.
    features: list[int]
    block: Block


class PooledRoute:
    """The part of a pooled batch that reads this device's shards of some shelves.

    Args:
      batch: the whole batch.
      shelves: those to read.
      once: let only one of the devices that hold a row read it for an example. For a replicated
        shelf, that is the example's own device.

    Attributes:
      reading, bags: a lookup of `layout.shapes`, whose features are the slots.
    """

    def __init__(self, batch: Batch, shelves: Collection[int], once: bool) -> None:
        self._batch, layout, reading = batch, batch.layout, batch.reading
        self._holders = {t: layout.holders(t) for t in set(reading.feature_tables)}

        def traits(f: int) -> tuple[_Kind | None, tuple[int, ...], int, int]:
            table, size = reading.feature_tables[f], reading.batch_sizes[f]
            number = layout.homes[table].shelf
            shelf = layout.shelves[number]
            kind = _Kind(shelf.width, share(size, layout.devices), once and shelf.replicated)
            read = size > 0 and number in shelves
            return kind if read else None, self._holders[table].shape, size, shelf.dim

        self._runs = []
        for (kind, shards, size, dim), run_ in itertools.groupby(
            range(len(reading.feature_tables)), traits
        ):
            features = list(run_)
            self._runs.append(_Run(kind, shards, features, (len(features), size, dim)))
        self._blocks = [each.block for each in self._runs]
        self._rows_are_split = any(each.kind and each.shards[1] > 1 for each in self._runs)
        self._slots: dict[_Kind, np.ndarray] = {}  # [devices, slots] of features, or -1.
        slot_shelves = self._make_slots(once)
        self.empty = not slot_shelves
        if not self.empty:
            self._select_bags(slot_shelves)

    def _make_slots(self, once: bool) -> list[int]:
        """Fills `_slots`, and returns each slot's shelf."""
        layout, tables = self._batch.layout, self._batch.reading.feature_tables
        readers: dict[_Kind, dict[int, list[int]]] = {}
        for kind, _, features, _ in self._runs:
            for f in features if kind else ():
                assert kind
                shelf = layout.homes[tables[f]].shelf
                readers.setdefault(kind, {}).setdefault(shelf, []).append(f)
        slot_shelves = []
        for kind, by_shelf in readers.items():
            columns = []
            for shelf, features in by_shelf.items():
                holds = np.stack([layout.homes[tables[f]].holds for f in features], axis=1)
                if once and not kind.stays:
                    holds &= layout.first_copy(layout.shelves[shelf])[:, None]
                order = np.argsort(~holds, axis=1, kind="stable")[:, : holds.sum(1).max()]
                held = np.take_along_axis(holds, order, axis=1)
                columns.append(np.where(held, np.array(features)[order], -1))
                slot_shelves += [shelf] * order.shape[1]
            self._slots[kind] = np.concatenate(columns, axis=1)
        return slot_shelves

    def _bag_count(self, kind: _Kind) -> int:
        return kind.examples * (1 if kind.stays else self._batch.layout.devices)

    def _select_bags(self, slot_shelves: list[int]) -> None:
        """Copies out the slots' bags, which have room for every id of the batch.

        An id of another shard becomes padding, and so keeps its place in its bag.
        """
        batch, layout = self._batch, self._batch.layout
        bounds, self._flags = [], []
        for kind, slots in self._slots.items():
            first, end = batch.first_bags[slots], batch.first_bags[slots + 1] * (slots >= 0)
            first = first + np.arange(layout.devices)[:, None] * kind.examples * kind.stays
            steps = jnp.arange(self._bag_count(kind) + 1, dtype=jnp.int32)[None, :]
            bags = layout.mine(first, np.int32)[:, None] + steps
            bounds.append(batch.offsets[jnp.minimum(bags, layout.mine(end, np.int32)[:, None])])
            self._flags.append(batch.flags.at[bags[:, :-1]].get(mode="clip")[..., None])
        sources = jnp.concatenate([x[:, 0] for x in bounds])
        lengths = jnp.concatenate([x[:, -1] for x in bounds]) - sources
        starts = jnp.cumulative_sum(lengths, dtype=lengths.dtype, include_initial=True)
        shifts = sources - starts[:-1]
        by_kind = jax.lax.split(shifts, [len(x) for x in bounds])
        moved = [(x[:, :-1] - s[:, None]).ravel() for x, s in zip(bounds, by_kind, strict=True)]
        self._offsets = jnp.concatenate([*moved, starts[-1:]])

        slot = segment_of_each(starts[:-1], len(batch.ids))
        positions = jnp.arange(len(batch.ids), dtype=jnp.int32)
        used = positions < starts[-1]
        self._sources = positions + shifts[slot]
        ids = batch.ids.at[self._sources].get(mode="clip")

        tables = np.array(batch.reading.feature_tables)[np.hstack(list(self._slots.values()))]
        devices = np.arange(layout.devices)[:, None]

        def of_slot(values: Sequence[np.ndarray]) -> jax.Array:
            return layout.mine(np.array(values)[tables, devices], ids.dtype)[slot]

        start = of_slot([home.start for home in layout.homes])
        self._held = used & (ids >= start) & (ids <= of_slot([h.stop - 1 for h in layout.homes]))
        last = of_slot([np.full(layout.devices, count - 1) for count in batch.num_ids])
        self._valid = used & (ids >= 0) & (ids <= last)
        rows = ids + of_slot([home.base - home.start for home in layout.homes])
        self.bags = [jnp.where(self._held, rows, PADDING_ID), self._offsets]
        if batch.weights is not None:
            self.bags.append(batch.weights.at[self._sources].get(mode="clip"))

        # A shard does not see all of a bag's ids, so the kernel cannot take the mean.
        self._divides = batch.reading.pooling == "mean" and self._rows_are_split
        self.reading = Reading(
            feature_tables=tuple(slot_shelves),
            batch_sizes=tuple(
                self._bag_count(kind) for kind, slots in self._slots.items() for _ in slots[0]
            ),
            capacity=len(ids),
            pooling="sum" if self._divides else batch.reading.pooling,
            weighted=batch.reading.weighted,
            skip_bad_ids=False,
            per_feature=len(set(map(self._bag_count, self._slots))) > 1,
        )

    def _by_kind(self, values: jax.Array, width: int | None = None) -> list[jax.Array]:
        """Values in the layout of `reading`, as `[slots, bags, width]` for each kind."""
        blocks = [
            (slots.shape[1], self._bag_count(kind), width or kind.width)
            for kind, slots in self._slots.items()
        ]
        return to_blocks(values, blocks, self.reading.per_feature)

    def counting(self) -> Reading:
        """`reading`, as an unweighted sum."""
        return dataclasses.replace(self.reading, pooling="sum", weighted=False)

    def _count(self, mask: jax.Array) -> list[jax.Array]:
        """How many ids of each bag `mask` is true for."""
        reading = self.counting()
        reading = dataclasses.replace(reading, feature_tables=(0,) * len(reading.batch_sizes))
        op = _ops.Lookup(((1, 1),), (Storage(),), reading, _ops.FLOAT32, winners=False)
        ids, one = mask.astype(jnp.int32) - 1, jnp.ones((1, 1), jnp.float32)
        return self._by_kind(run(op, False, ids, self._offsets, one)[1], 1)

    def _means(self, sums: Sequence[jax.Array]) -> list[jax.Array]:
        pairs = zip(sums, self._count(self._valid), strict=True)
        return [x.astype(jnp.float32) * (1 / jnp.maximum(count, 1)) for x, count in pairs]

    def lookup(self, op: _ops.Lookup, arrays: Sequence[jax.Array]) -> list[jax.Array]:
        """This device's part of `op`'s results."""
        batch = self._batch
        status, received, places = batch.status, {}, {}
        if not self.empty:
            local = _ops.Lookup(
                batch.layout.shapes, op.storages, self.reading, _ops.FLOAT32, op.winners
            )
            status, flat, *winners = run(local, batch.record, *self.bags, *arrays)
            values = self._by_kind(flat)
            if self._divides:
                values = self._means(values)
            elif op.reading.pooling == "max" and self._rows_are_split:
                # The zeros of a shard that has none of a bag's ids must not win.
                seen = zip(values, self._count(self._held), self._count(self._valid), strict=True)
                values = [jnp.where((held == 0) & (n > 0), -jnp.inf, x) for x, held, n in seen]
            dtype = jnp.float32 if self._rows_are_split else op.out_dtype
            values = [(x + bad).astype(dtype) for x, bad in zip(values, self._flags, strict=True)]
            received = self._send_to_examples(values)
            places = self._send_to_examples(self._by_kind(winners[0])) if winners else {}

        # Runs that are alike are put together at once, which keeps the program short.
        alike: dict[Any, list[int]] = {}
        for i, each in enumerate(self._runs):
            alike.setdefault((each.kind, each.shards, each.block[1:]), []).append(i)
        parts: list[Any] = [None] * len(self._runs)
        for numbers in alike.values():
            runs = [self._runs[i] for i in numbers]
            joined = runs[0]._replace(features=[f for each in runs for f in each.features])
            counts = [len(each.features) for each in runs]
            results = (
                jax.lax.split(x, counts) for x in self._combine(op, joined, received, places)
            )
            for i, *own in zip(numbers, *results, strict=True):
                parts[i] = own
        output, *winners = (batch.join(each, self._blocks) for each in zip(*parts, strict=True))
        return [status, output, *(x.ravel() for x in winners)]

    def _combine(
        self, op: _ops.Lookup, each: _Run, values: _Received, places: _Received
    ) -> list[jax.Array]:
        """The output and any winners of some features, from those of their shards."""
        shards, dim = self._shards(each, values, op.out_dtype), each.block[2]
        pooling = op.reading.pooling
        if shards.shape[2] > _FEW_SHARDS:
            best = shards.max(2) if pooling == "max" else shards.sum(2)
        else:
            combine = jnp.maximum if pooling == "max" else jnp.add
            best = functools.reduce(combine, jnp.unstack(shards, axis=2))
        results = [_side_by_side(best, dim).astype(op.out_dtype)]
        if op.winners:
            place = self._shards(each, places, _ops.INT32)
            wins = ((shards == best[:, :, None]) | jnp.isnan(shards)) & (place >= 0)
            first = jnp.where(wins, place, np.iinfo(np.int32).max).min(2)
            results.append(_side_by_side(jnp.where(wins.any(2), first, -1), dim))
        return results

    def _send_to_examples(self, values: Sequence[jax.Array]) -> _Received:
        """For each kind, `[devices * slots, this device's examples, width]`."""
        axes = self._batch.layout.axes
        return {
            kind: x if kind.stays else jax.lax.all_to_all(x, axes, 1, 0, tiled=True)
            for kind, x in zip(self._slots, values, strict=True)
        }

    def _shards(self, each: _Run, received: _Received, dtype: np.dtype) -> jax.Array:
        """A run's values, as `[features, column shards, row shards, examples, width]`."""
        count, (_, size, dim) = len(each.features), each.block
        if each.kind is None:
            return jnp.zeros((count, 1, 1, share(size, self._batch.layout.devices), dim), dtype)
        slots, tables = self._slots[each.kind], self._batch.reading.feature_tables
        devices = np.stack([self._holders[tables[f]] for f in each.features])
        slot = (slots[devices] == np.reshape(each.features, (-1, 1, 1, 1))).argmax(-1)
        return _take(received[each.kind], devices * slots.shape[1] + slot)

    def terms(self, term: Term, for_update: bool) -> list[Term]:
        """This device's part of a gradient term, whose values are this device's examples."""
        if self.empty:
            return []
        values = self._send_to_shards(term.cotangent, for_update and term.winners is None)
        values = self._means(values) if self._divides else values
        flat, winners = self.reading.per_feature, None
        if term.winners is not None:
            winners = from_blocks(self._send_to_shards(term.winners, False), flat).ravel()
        cotangent = from_blocks(values, flat)
        return [Term.of(self.reading, self.bags, cotangent, winners, term.after)]

    def _send_to_shards(self, values: jax.Array, poison: bool) -> list[jax.Array]:
        layout = self._batch.layout
        tables, sent = self._batch.reading.feature_tables, []
        parts = self._batch.cut(values, self._blocks)
        for kind, slots in self._slots.items():
            # Each feature's column shards, one after another, and which one each device takes.
            blocks, count = [], 0
            index = np.zeros((layout.devices, len(tables)), np.int64)
            for each, part in zip(self._runs, parts, strict=True):
                if each.kind != kind:
                    continue
                columns = each.shards[0]
                part = spread_faults(part) if poison and columns > 1 else part
                part = pad_to(part, 2, columns * kind.width)
                part = part.reshape(-1, kind.examples, columns, kind.width).swapaxes(1, 2)
                blocks.append(part.reshape(-1, kind.examples, kind.width))
                for f in each.features:
                    shelf = layout.shelves[layout.homes[tables[f]].shelf]
                    index[:, f] = count + layout.index(shelf.column_axes)
                    count += columns
            index = np.take_along_axis(index, slots, axis=1) * (slots >= 0)
            outgoing = _take(jnp.concatenate(blocks), index[0] if kind.stays else index.ravel())
            if not kind.stays:
                outgoing = jax.lax.all_to_all(outgoing, layout.axes, 0, 1, tiled=True)
            sent.append(outgoing)
        return sent

    def to_positions(self, values: Sequence[jax.Array]) -> jax.Array:
        """A value for each id of each of `terms`, put where the batch has it; 0 elsewhere."""
        size = self._batch.reading.capacity
        if self.empty:
            return jnp.zeros(size, jnp.float32)
        places = jnp.where(self._held, self._sources, size)
        return jnp.zeros(size, jnp.float32).at[places].set(values[0], mode="drop")


def spread_faults(cotangent: jax.Array) -> jax.Array:
    """Rows that an update must refuse, made NaN throughout, so that all column shards do."""
    squares = jnp.sum(jnp.square(cotangent.astype(jnp.float32)), axis=-1, keepdims=True)
    return jnp.where(jnp.isfinite(squares), cotangent, jnp.nan)


def _take(array: jax.Array, index: np.ndarray) -> jax.Array:
    """`array[index]`, as a slice if it is one."""
    first = int(index.flat[0])
    if np.array_equal(index.ravel(), first + np.arange(index.size)):
        return array[first : first + index.size].reshape(*index.shape, *array.shape[1:])
    return array.at[index.astype(np.int32)].get(mode="promise_in_bounds")


def _side_by_side(shards: jax.Array, dim: int) -> jax.Array:
    """`[features, column shards, examples, width]` as `[features, examples, dim]`."""
    features, columns, examples, width = shards.shape
    return shards.swapaxes(1, 2).reshape(features, examples, columns * width)[:, :, :dim]
