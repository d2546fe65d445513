"""`Bags`: a batch of id lists for each feature."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jax_tbe import _checks
from jax_tbe._checks import MAX_COUNT, AnyArray, describe, is_traced
from jax_tbe._convert import as_array, as_indices, as_weights, namespace, to_device
from jax_tbe._faults import spoil_if

PADDING_ID = -1


@jax.tree_util.register_pytree_with_keys_class
class Bags:
    """The ids to look up: one bag for each feature and example. A pytree.

    Bags are stored feature by feature. With batch size `B`, the bag of feature `f` and example
    `b` is `ids[offsets[f * B + b]:offsets[f * B + b + 1]]`. Ids past `offsets[-1]` are ignored,
    and the id -1 is padding. The `from_*` constructors work the offsets out for you.

    Args:
      ids: `[capacity]` integers.
      offsets: `[bags + 1]` integers that start at 0 and never fall.
      weights: `[capacity]` numbers that multiply each id's row, or None.
      batch_size: the bags in a feature; one static number, or one for each feature.
    """

    ids: jax.Array
    offsets: jax.Array
    weights: jax.Array | None
    batch_size: int | tuple[int, ...]

    def __init__(
        self,
        ids: ArrayLike,
        offsets: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        batch_size: int | Sequence[int],
    ) -> None:
        self.batch_size = _static_batch_size(batch_size)
        offsets = as_indices("offsets", offsets)
        known_end = offsets.ndim == 1 and offsets.size > 0 and not is_traced(offsets)
        used = None
        if known_end and not isinstance(ids, jax.Array):
            used = max(int(np.asarray(offsets)[-1]), 0)
        ids = as_indices("ids", ids, used)
        self.ids, self.offsets = to_device(ids), to_device(offsets)
        self.weights = (
            None if weights is None else to_device(as_weights("weights", weights, ids.shape))
        )
        self.validate()
        # One number where that says it all, so that equal bags have equal tree structures.
        sizes = self.batch_sizes
        if len(set(sizes)) == 1 and (sizes[0] > 0 or len(sizes) == 1):
            self.batch_size = sizes[0]

    @classmethod
    def from_lengths(
        cls,
        ids: ArrayLike,
        lengths: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        batch_size: int | Sequence[int] | None = None,
        capacity: int | None = None,
    ) -> Bags:
        """Bags from their concatenated ids and their lengths. Works under `jit`.

        Args:
          ids: every bag's ids, feature by feature.
          lengths: `[features, batch]`; or flat, which is one feature unless `batch_size` is given.
          weights: one for each id, or None.
          batch_size: as for `Bags`. Needed only for flat lengths of several features.
          capacity: pads `ids` to this length, so that ragged batches all have one shape.
        """
        ids, lengths = as_array("ids", ids), as_indices("lengths", lengths)
        if ids.ndim != 1:
            raise ValueError(f"ids: expected a 1-D array, got {describe(ids)}")
        if lengths.ndim not in (1, 2):
            raise ValueError(
                f"lengths: expected [features, batch] or a flat array, got {describe(lengths)}"
            )
        if lengths.ndim == 2:
            sizes = (lengths.shape[1],) * lengths.shape[0]
            if batch_size is not None and _static_batch_size(batch_size) not in (sizes, *sizes[:1]):
                raise ValueError(
                    f"batch_size: expected {lengths.shape[1]} for lengths of "
                    f"{describe(lengths)}, got {batch_size}"
                )
            batch_size = sizes
        elif batch_size is None:
            batch_size = (lengths.shape[0],)
        offsets = _offsets_of(lengths.reshape(-1), len(ids))
        return cls._padded(ids, offsets, weights, batch_size, capacity)

    @classmethod
    def from_lists(
        cls,
        features: Sequence[Sequence[Sequence[int]]],
        weights: Sequence[Sequence[Sequence[float]]] | None = None,
        *,
        capacity: int | None = None,
    ) -> Bags:
        """Bags from nested lists, where `features[f][b]` is a list of ids.

        Args:
          features: for each feature, for each example, its ids.
          weights: nested like `features`, or None.
          capacity: as for `from_lengths`.
        """
        sizes, lengths, ids = _flatten_lists("features", features)
        flat_weights = None
        if weights is not None:
            weight_sizes, weight_lengths, flat_weights = _flatten_lists("weights", weights)
            if (weight_sizes, weight_lengths) != (sizes, lengths):
                raise ValueError(
                    f"weights: expected the nesting of features, with bag lengths "
                    f"{np.array(lengths)}, got {np.array(weight_lengths)}"
                )
        return cls.from_lengths(ids, lengths, flat_weights, batch_size=sizes, capacity=capacity)

    @classmethod
    def from_padded(
        cls,
        features: Sequence[ArrayLike] | AnyArray,
        weights: Sequence[ArrayLike | None] | AnyArray | None = None,
        *,
        lengths: Sequence[ArrayLike | None] | AnyArray | None = None,
        capacity: int | None = None,
    ) -> Bags:
        """Bags from rectangular arrays padded with -1. Works under `jit`.

        The padding keeps its place, so an unpooled lookup reshapes to `[batch, width, dim]`.

        Args:
          features: a list with a `[batch, width]` array for each feature, or `[batch]` for one
            id an example. An array in place of the list is a single feature.
          weights: shaped like `features`. None for a feature stands for ones.
          lengths: a `[batch]` array or None for each feature. Ids past a bag's length become
            padding, whatever they hold.
          capacity: as for `from_lengths`.
        """
        single = not isinstance(features, list | tuple)
        count = (
            1 if single else _checks.integer("len(features)", len(features), 1, _checks.MAX_TABLES)
        )

        def each(name: str, values: Any) -> Sequence[Any]:
            if values is None or single:
                return [values] * count
            if not _checks.is_sequence(values) or len(values) != count:
                raise ValueError(
                    f"{name}: expected one entry for each of {count} features, "
                    f"got {describe(values)}"
                )
            return values

        blocks, weight_blocks, bad = [], [], False
        inputs = zip(
            each("features", features), each("weights", weights), each("lengths", lengths),
            strict=True,
        )  # fmt: skip
        for f, (values, weight, length) in enumerate(inputs):
            values = as_array(f"features[{f}]", values)
            block, bad_lengths = _padded_block(f, values, length)
            blocks.append(block)
            bad |= bad_lengths
            weight = np.ones(values.shape, np.float32) if weight is None else weight
            if weights is not None:
                weight_blocks.append(as_weights(f"weights[{f}]", weight, values.shape))
        sizes = tuple(len(block) for block in blocks)
        widths = np.repeat([block.shape[1] for block in blocks], sizes)
        ids = _concatenate(blocks)
        joined_weights = _concatenate(weight_blocks) if weight_blocks else None
        offsets = _offsets_of(widths, len(ids))
        if is_traced(bad):
            offsets = spoil_if(jnp.asarray(bad), offsets)
        return cls._padded(ids, offsets, joined_weights, sizes, capacity)

    @classmethod
    def _padded(
        cls,
        ids: AnyArray,
        offsets: AnyArray,
        weights: ArrayLike | None,
        batch_size: int | Sequence[int],
        capacity: int | None,
    ) -> Bags:
        if capacity is not None:
            room = _checks.integer("capacity", capacity, 0, MAX_COUNT) - len(ids)
            if room < 0:
                raise ValueError(
                    f"capacity: expected at least len(ids) = {len(ids)}, got {capacity}"
                )
            if weights is not None:
                weights = as_weights("weights", weights, ids.shape)
                weights = namespace(weights).pad(weights, (0, room))
            ids = as_indices("ids", ids, None if is_traced(offsets) else int(offsets[-1]))
            ids = namespace(ids).pad(ids, (0, room), constant_values=PADDING_ID)
        return cls(ids, offsets, weights, batch_size=batch_size)

    @property
    def batch_sizes(self) -> tuple[int, ...]:
        """The batch size of each feature."""
        if isinstance(self.batch_size, tuple):
            return self.batch_size
        features = (self.offsets.shape[-1] - 1) // self.batch_size if self.batch_size else 1
        return (self.batch_size,) * features

    @property
    def lengths(self) -> jax.Array:
        """Each bag's length, padding included, flat and feature by feature."""
        return jnp.diff(self.offsets)

    def with_weights(self, weights: ArrayLike | None) -> Bags:
        """The same bags with other per-id weights."""
        return Bags(self.ids, self.offsets, weights, batch_size=self.batch_size)

    def split(self, capacity: int | None = None) -> list[Bags]:
        """One `Bags` for each feature.

        Args:
          capacity: of each. By default each holds just its own ids or, when traced, has this
            one's capacity.
        """
        bounds = itertools.pairwise(itertools.accumulate(self.batch_sizes, initial=0))
        parts = []
        if not is_traced(self.ids, self.offsets, self.weights):
            host, (ids, weights) = self._host_offsets(), jax.device_get((self.ids, self.weights))
            for first, end in bounds:
                own = slice(host[first], host[end])
                offsets = host[first : end + 1] - host[first]
                own_weights = None if weights is None else weights[own]
                parts.append(self._padded(ids[own], offsets, own_weights, end - first, capacity))
            return parts
        size = _checks.integer(
            "capacity", len(self.ids) if capacity is None else capacity, 0, MAX_COUNT
        )
        padded = jax.tree.map(lambda x: jnp.pad(x, (0, size)), (self.ids, self.weights))
        bad = (self.offsets[0] != 0) | (self.offsets[-1] > len(self.ids)) | (self.lengths < 0).any()
        for first, end in bounds:
            start = self.offsets[first]
            take = functools.partial(
                jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=size
            )
            ids, weights = jax.tree.map(take, padded)
            offsets = spoil_if(bad, self.offsets[first : end + 1] - start)
            parts.append(Bags(ids, offsets, weights, batch_size=end - first))
        return parts

    def to_lists(self) -> list[list[list[int]]]:
        """The ids as `from_lists` takes them, without padding."""
        ids = np.asarray(self.ids).tolist()
        bags = (
            [i for i in ids[begin:end] if i != PADDING_ID]
            for begin, end in itertools.pairwise(self._host_offsets().tolist())
        )
        return [list(itertools.islice(bags, size)) for size in self.batch_sizes]

    def validate(self) -> None:
        """Raises unless the shapes and dtypes fit together. The kernels check the values."""
        for name, array in (("ids", self.ids), ("offsets", self.offsets)):
            if array.ndim != 1 or array.dtype not in (np.int32, np.int64):
                raise ValueError(f"{name}: expected a 1-D integer array, got {describe(array)}")
            if len(array) > MAX_COUNT:
                raise ValueError(f"{name}: expected at most {MAX_COUNT}, got {len(array)}")
        if len(self.offsets) != sum(self.batch_sizes) + 1 or not self.batch_sizes:
            raise ValueError(
                f"offsets: expected one for each bag and one more (features * batch_size + 1, with "
                f"batch_size={self.batch_size}), got {len(self.offsets)}"
            )
        weights = self.weights
        if weights is not None and (weights.shape != self.ids.shape or weights.dtype != np.float32):
            raise ValueError(f"weights: expected float32[{len(self.ids)}], got {describe(weights)}")

    def _host_offsets(self) -> np.ndarray:
        offsets = np.asarray(self.offsets)
        if offsets[0] != 0 or offsets[-1] > len(self.ids) or (offsets[1:] < offsets[:-1]).any():
            raise ValueError(
                "offsets: expected them to start at 0, never fall, and end at or below "
                f"len(ids) = {len(self.ids)}, got {offsets}"
            )
        return offsets

    def __repr__(self) -> str:
        return (
            f"Bags(ids={describe(self.ids)}, offsets={describe(self.offsets)}, "
            f"weights={describe(self.weights)}, batch_size={self.batch_size})"
        )

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        names = ("ids", "offsets", "weights")
        return [(jax.tree_util.GetAttrKey(n), getattr(self, n)) for n in names], self.batch_size

    def tree_flatten(self) -> tuple[tuple[Any, ...], Any]:
        return (self.ids, self.offsets, self.weights), self.batch_size

    @classmethod
    def tree_unflatten(cls, batch_size: Any, leaves: Sequence[Any]) -> Bags:
        bags = object.__new__(cls)
        bags.ids, bags.offsets, bags.weights = leaves
        bags.batch_size = batch_size
        return bags


def _static_batch_size(batch_size: Any) -> int | tuple[int, ...]:
    if not _checks.is_sequence(batch_size):
        return _checks.integer("batch_size", batch_size, 0, MAX_COUNT)
    return _checks.integers("batch_size", batch_size, 0, MAX_COUNT)


def _offsets_of(lengths: AnyArray, capacity: int) -> AnyArray:
    if is_traced(lengths):
        traced = jnp.cumulative_sum(lengths, include_initial=True)
        return spoil_if((traced > capacity).any(), traced)
    lengths = np.asarray(lengths)
    bad = (lengths < 0) | (lengths > capacity)
    if bad.any():
        position = int(np.argmax(bad))
        raise ValueError(
            f"lengths: expected 0 to len(ids) = {capacity}, got {lengths[position]} at position "
            f"{position}"
        )
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    if offsets[-1] > capacity:
        raise ValueError(
            f"lengths: expected a sum of at most len(ids) = {capacity}, got {offsets[-1]}"
        )
    return offsets.astype(np.int32)


def _flatten_lists(name: str, features: Any) -> tuple[tuple[int, ...], list[int], list[Any]]:
    """Each feature's batch size, each bag's length, and all the values."""
    try:
        bags = list(itertools.chain.from_iterable(features))
        sizes, lengths = tuple(map(len, features)), list(map(len, bags))
    except TypeError:
        raise TypeError(
            f"{name}: expected lists nested as [feature][example][id], got {describe(features)}"
        ) from None
    _checks.integer(f"len({name})", len(sizes), 1, _checks.MAX_TABLES)
    return sizes, lengths, list(itertools.chain.from_iterable(bags))


def _padded_block(feature: int, values: AnyArray, lengths: Any) -> tuple[AnyArray, Any]:
    """One feature's ids as [batch, width] with -1 past each length, and whether a length is bad."""
    name = f"features[{feature}]"
    if values.ndim not in (1, 2):
        raise ValueError(f"{name}: expected [batch] or [batch, width], got {describe(values)}")
    block = values[:, None] if values.ndim == 1 else values
    if lengths is None:
        return as_indices(name, block), False
    lengths = as_indices(f"lengths[{feature}]", lengths)
    batch, width = block.shape
    if lengths.shape != (batch,):
        raise ValueError(f"lengths[{feature}]: expected [{batch}], got {describe(lengths)}")
    bad = (lengths < 0) | (lengths > width)
    if not is_traced(bad) and bad.any():
        raise ValueError(f"lengths[{feature}]: expected 0 to {width}, got {lengths[bad][0]}")
    used = np.arange(width, dtype=lengths.dtype)[None, :] < lengths[:, None]
    if not isinstance(used, jax.Array):
        block = namespace(block).where(used, block, 0) if block.dtype.kind in "iu" else block
    block = as_indices(name, block)
    return namespace(block, used).where(used, block, PADDING_ID), bad.any()


def _concatenate(blocks: list[AnyArray]) -> AnyArray:
    dtype = np.result_type(*(block.dtype for block in blocks))
    return namespace(*blocks).concatenate([block.reshape(-1).astype(dtype) for block in blocks])
