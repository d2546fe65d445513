"""Joins the bags of all `vmap` lanes into one batch."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_tbe import _checks
from jax_tbe._bags import PADDING_ID
from jax_tbe._faults import spoil_if
from jax_tbe._reading import Reading, Shapes


class Merged:
    """Bags ordered [lane][feature][example], moved to [feature][lane][example]."""

    def __init__(self, reading: Reading, bags: Sequence[Any], axes: Sequence[int | None]) -> None:
        pairs = list(zip(bags, axes, strict=True))
        self.lanes = lanes = next(x.shape[axis] for x, axis in pairs if axis is not None)
        ids, offsets, *weights = (
            jnp.broadcast_to(x, (lanes, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
            for x, axis in pairs
        )
        shape = ids.shape[:2]  # Keys have one more axis.
        capacity = _checks.integer("ids under vmap", shape[0] * shape[1], 0, _checks.MAX_COUNT)
        sizes = np.array(reading.batch_sizes)
        self.reading = dataclasses.replace(
            reading, capacity=capacity, batch_sizes=tuple((sizes * lanes).tolist())
        )
        first_bags = np.concatenate([[0], np.cumsum(sizes)])

        lengths = jnp.diff(offsets)
        lengths = jnp.concatenate([x.ravel() for x in jnp.split(lengths, first_bags[1:-1], axis=1)])
        merged_offsets = jnp.cumulative_sum(lengths, dtype=lengths.dtype, include_initial=True)
        bad = (offsets[:, 0] != 0).any() | (offsets > reading.capacity).any() | (lengths < 0).any()
        merged_offsets = spoil_if(bad, merged_offsets)

        # Each (lane, feature) run of ids moves as a whole. The unused tails fall off the end.
        bounds = offsets[:, first_bags]
        starts = merged_offsets[lanes * first_bags[:-1] + np.arange(lanes)[:, None] * sizes]
        shifts = jnp.pad(starts - bounds[:, :-1], ((0, 0), (0, 1)))
        positions = jnp.broadcast_to(jnp.arange(reading.capacity, dtype=offsets.dtype), shape)
        runs = jax.vmap(lambda b, p: jnp.searchsorted(b, p, side="right"))(bounds[:, 1:], positions)
        moved = positions + jnp.take_along_axis(shifts, runs, axis=1)
        self._places = jnp.where(runs < len(sizes), moved, capacity)

        def move(values: jax.Array, fill: int) -> jax.Array:
            empty = jnp.full((capacity, *values.shape[2:]), fill, values.dtype)
            return empty.at[self._places].set(values, mode="drop")

        ids = move(ids, PADDING_ID if ids.ndim == 2 else 0)
        self.operands = [ids, merged_offsets, *(move(w, 0) for w in weights)]

    def split(self, shapes: Shapes, result: jax.Array) -> jax.Array:
        """Reorders a result of the merged lookup so that its elements go lane by lane."""
        sharding: Any = jax.typeof(result).sharding
        if any(sharding.spec):  # Explicit axes cannot say how the lanes would be split.
            sharding = sharding if _checks.is_traced(result) else result.sharding
            result = jax.reshard(result, sharding.update(spec=jax.sharding.PartitionSpec()))
        if self.reading.pooling == "none":
            return result.at[self._places].get(mode="fill", fill_value=0)
        if not self.reading.per_feature or self.lanes == 0:
            return result
        blocks = self.reading.unflatten(shapes, result)
        return jnp.concatenate([x.reshape(self.lanes, x.size // self.lanes) for x in blocks], 1)
