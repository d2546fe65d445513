"""Flattens nested lists and padded arrays into the ids and lengths that `Bags` holds."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_tbe import _checks
from jax_tbe._checks import MAX_COUNT, AnyArray, describe, is_traced
from jax_tbe._convert import as_array, as_indices, as_weights, namespace
from jax_tbe._faults import spoil_if
from jax_tbe._keys import Keys, as_keys

PADDING_ID = -1


class Flat(NamedTuple):
    """The parts of a `Bags`."""

    ids: AnyArray
    offsets: AnyArray
    weights: AnyArray | None
    batch_size: tuple[int, ...]


def offsets_of(lengths: AnyArray, capacity: int) -> AnyArray:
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


def flatten_lists(name: str, features: Any, keys: bool) -> tuple[tuple[int, ...], list[int], Any]:
    """Each feature's batch size, each bag's length, and all the values."""
    try:
        bags = list(itertools.chain.from_iterable(features))
        sizes, lengths = tuple(map(len, features)), list(map(len, bags))
    except TypeError:
        raise TypeError(
            f"{name}: expected lists nested as [feature][example][id], got {describe(features)}"
        ) from None
    _checks.integer(f"len({name})", len(sizes), 1, _checks.MAX_TABLES)
    return sizes, lengths, join_bags(name, bags, keys)


def join_bags(name: str, bags: Sequence[Any], keys: bool) -> Keys | list[Any]:
    """All the bags' values: as `Keys` if they come so or `keys` is set."""
    if Keys in set(map(type, bags)):
        if not keys:
            expect_one_kind(name, [bag for bag in bags if len(bag)])
        words = [as_keys(name, bag).words for bag in bags]
        return Keys(namespace(*words).concatenate(words))
    values = list(itertools.chain.from_iterable(bags))
    return as_keys(name, values) if keys or (values and isinstance(values[0], Keys)) else values


def expect_one_kind(name: str, parts: Sequence[Any]) -> None:
    if len({isinstance(part, Keys) for part in parts}) > 1:
        raise TypeError(f"{name}: expected only keys or only integer ids, got a mixture")


def flatten_padded(
    features: Any, weights: Any, lengths: Any, mask: Any, capacity: int | None
) -> Flat:
    """See `Bags.from_padded`. Only keys, which are packed, are brought to `capacity` here."""
    single = not isinstance(features, list | tuple)
    count = 1 if single else _checks.integer("len(features)", len(features), 1, _checks.MAX_TABLES)

    def each(name: str, values: Any) -> Sequence[Any]:
        if values is None or single:
            return [values] * count
        if not _checks.is_sequence(values) or len(values) != count:
            raise ValueError(
                f"{name}: expected one entry for each of {count} features, got {describe(values)}"
            )
        return values

    features = each("features", features)
    expect_one_kind("features", features)
    keyed = isinstance(features[0], Keys)
    blocks, masks, weight_blocks, bad = [], [], [], False
    inputs = zip(
        features, each("weights", weights), each("lengths", lengths), each("mask", mask),
        strict=True,
    )  # fmt: skip
    for f, (values, weight, own_lengths, own_mask) in enumerate(inputs):
        name = f"features[{f}]"
        values = values if keyed else as_array(name, values)
        if values.ndim not in (1, 2):
            raise ValueError(f"{name}: expected [batch] or [batch, width], got {describe(values)}")
        block: Any = values[:, None] if values.ndim == 1 else values
        used, bad_lengths = _used(f, values.shape, own_lengths, own_mask)
        bad |= bad_lengths
        if isinstance(values, Keys) and values.spoilt is not None:
            bad |= values.spoilt.any()
        if keyed and used is None and values.ndim == 2:
            raise ValueError(
                f"{name}: expected `lengths` or a `mask` with padded keys, got neither. Every "
                "value is a valid key, -1 too"
            )
        blocks.append(block.words if keyed else _with_padding(name, block, used))
        masks.append(np.ones(block.shape, bool) if keyed and used is None else used)
        if weights is not None:
            weight = np.ones(values.shape, np.float32) if weight is None else weight
            weight_blocks.append(as_weights(f"weights[{f}]", weight, values.shape))

    sizes = tuple(len(block) for block in blocks)
    ids = _concatenate(blocks)
    joined_weights = _concatenate(weight_blocks) if weight_blocks else None
    if keyed:
        ids, offsets, joined_weights = _pack(ids.reshape(-1, 2), joined_weights, masks, capacity)
    else:
        offsets = offsets_of(np.repeat([block.shape[1] for block in blocks], sizes), len(ids))
    if is_traced(bad) or bad:
        offsets = spoil_if(jnp.asarray(bad), offsets)
    return Flat(ids, offsets, joined_weights, sizes)


def _used(feature: int, shape: tuple[int, ...], lengths: Any, mask: Any) -> tuple[Any, Any]:
    """Which of one feature's [batch, width] places are real, or None; and if a length is bad."""
    batch, width = (*shape, 1)[:2]
    used, any_bad = None, False
    if lengths is not None:
        lengths = as_indices(f"lengths[{feature}]", lengths)
        if lengths.shape != (batch,):
            raise ValueError(f"lengths[{feature}]: expected [{batch}], got {describe(lengths)}")
        bad = (lengths < 0) | (lengths > width)
        if not is_traced(bad) and bad.any():
            raise ValueError(f"lengths[{feature}]: expected 0 to {width}, got {lengths[bad][0]}")
        used, any_bad = np.arange(width, dtype=lengths.dtype)[None, :] < lengths[:, None], bad.any()
    if mask is not None:
        mask = as_array(f"mask[{feature}]", mask)
        if mask.shape != shape or mask.dtype != bool:
            raise ValueError(f"mask[{feature}]: expected bool{list(shape)}, got {describe(mask)}")
        mask = mask.reshape(batch, width)
        used = mask if used is None else used & mask
    return used, any_bad


def _with_padding(name: str, block: AnyArray, used: AnyArray | None) -> AnyArray:
    if used is None:
        return as_indices(name, block)
    if not isinstance(used, jax.Array):
        block = namespace(block).where(used, block, 0) if block.dtype.kind in "iu" else block
    block = as_indices(name, block)
    return namespace(block, used).where(used, block, PADDING_ID)


def _pack(
    words: AnyArray, weights: AnyArray | None, masks: list[AnyArray], capacity: int | None
) -> tuple[AnyArray, AnyArray, AnyArray | None]:
    """(words, offsets, weights) with the real keys at the front: no key can stand for padding."""
    size = len(words) if capacity is None else _checks.integer("capacity", capacity, 0, MAX_COUNT)
    used = _concatenate(masks)
    lengths = _concatenate([mask.sum(axis=1, dtype=np.int32) for mask in masks])
    if not is_traced(lengths) and (total := int(lengths.sum())) > size:
        raise ValueError(f"capacity: expected at least the {total} real keys, got {size}")

    def pack(values: AnyArray) -> AnyArray:
        shape = (size, *values.shape[1:])
        if namespace(used, values) is np:
            packed, real = np.zeros(shape, values.dtype), np.compress(used, values, axis=0)
            packed[: len(real)] = real
            return packed
        places = jnp.where(used, jnp.cumsum(used, dtype=jnp.int32) - 1, size)
        return jnp.zeros(shape, values.dtype).at[places].set(values, mode="drop")

    return pack(words), offsets_of(lengths, size), None if weights is None else pack(weights)


@jax.jit
def join_features(parts: Sequence[tuple[Any, ...]]) -> tuple[Any, Any, Any]:
    """(ids, offsets, weights) of several such, with each one's ids over the last one's tail."""
    all_ids, all_offsets, all_weights = zip(*parts, strict=True)
    size, dtype = sum(map(len, all_ids)), np.result_type(*(x.dtype for x in all_offsets))
    ids = jnp.zeros((size, *all_ids[0].shape[1:]), np.result_type(*(x.dtype for x in all_ids)))
    weights = None if all(x is None for x in all_weights) else jnp.ones(size, jnp.float32)
    offsets, start, bad = [jnp.zeros(1, dtype)], jnp.zeros((), dtype), jnp.asarray(False)
    for own_ids, own_offsets, own_weights in parts:
        ids = jax.lax.dynamic_update_slice_in_dim(ids, own_ids.astype(ids.dtype), start, 0)
        if weights is not None:
            own = jnp.ones(len(own_ids), jnp.float32) if own_weights is None else own_weights
            weights = jax.lax.dynamic_update_slice_in_dim(weights, own, start, 0)
        bad |= (own_offsets[0] != 0) | (own_offsets[-1] > len(own_ids))
        offsets.append(own_offsets[1:].astype(dtype) + start)
        start += own_offsets[-1].astype(dtype)
    return ids, spoil_if(bad, jnp.concatenate(offsets)), weights


def _concatenate(blocks: list[AnyArray]) -> AnyArray:
    dtype = np.result_type(*(block.dtype for block in blocks))
    return namespace(*blocks).concatenate([block.reshape(-1).astype(dtype) for block in blocks])
