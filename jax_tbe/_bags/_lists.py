"""Reads the ids of `Bags` from nested lists."""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_tbe import _checks
from jax_tbe._bags._flat import Flat, flatten_lengths
from jax_tbe._checks import AnyArray, describe
from jax_tbe._convert import as_array, is_tensor, namespace
from jax_tbe._keys import Keys, as_keys, unpack


def flatten_lists(features: Any, weights: Any, keys: bool) -> Flat:
    """See `Bags.from_lists`."""
    sizes, lengths, ids = _read("features", features, keys)
    if weights is not None:
        weight_sizes, weight_lengths, weights = _read("weights", weights, False)
        if weight_sizes != sizes or not np.array_equal(weight_lengths, lengths):
            raise ValueError(
                f"weights: expected the nesting of features, with bag lengths {lengths}, got "
                f"{weight_lengths}"
            )
    return flatten_lengths(ids, lengths, weights, sizes)


def _read(name: str, features: Any, keys: bool) -> tuple[tuple[int, ...], np.ndarray, Any]:
    """Each feature's batch size, each bag's length, and all the values."""
    refusal = f"{name}: expected lists nested as [feature][example][id], got "
    try:
        count, sizes, bags = len(features), tuple(map(len, features)), chain(features)
        lengths = lengths_of(bags)
    except TypeError:
        raise TypeError(refusal + describe(features)) from None
    _checks.integer(f"len({name})", count, 1, _checks.MAX_TABLES)
    if (values := join_bags(name, bags, keys)).ndim != 1:
        raise TypeError(refusal + "one level more")
    return sizes, lengths, values


def lengths_of(bags: Sequence[Any]) -> np.ndarray:
    return np.fromiter(map(len, bags), np.int32, len(bags))


def join_bags(name: str, bags: Sequence[Any], keys: bool) -> Keys | AnyArray:
    """All the bags' values: as `Keys` if they come so or `keys` is set."""
    if (plain := _checks.unsigned_lists(bags)) is not None:
        return as_keys(name, plain) if keys else plain
    kinds = set(map(type, bags))
    if wrong := [kind for kind in kinds if issubclass(kind, str | bytes | bytearray | dict)]:
        raise TypeError(
            f"{name}: expected each bag to be a list of numbers, got a {wrong[0].__name__}"
        )
    if Keys in kinds:
        if not keys:
            expect_one_kind(name, [bag for bag in bags if len(bag)])
        return _join_keys([as_keys(name, bag) for bag in bags])
    if kinds - {list, tuple, np.ndarray} and any(map(is_tensor, bags)):
        return join_bags(name, [as_array(name, x) if is_tensor(x) else x for x in bags], keys)
    values = namespace(bags[0]).concatenate(bags) if _are_like_arrays(bags, kinds) else chain(bags)
    if keys or (isinstance(values, list) and values and isinstance(values[0], Keys)):
        return as_keys(name, values)
    return as_array(name, values)


def expect_one_kind(name: str, parts: Sequence[Any]) -> None:
    if len({isinstance(part, Keys) for part in parts}) > 1:
        raise TypeError(f"{name}: expected only keys or only integer ids, got a mixture")


def _are_like_arrays(bags: Sequence[Any], kinds: set[type]) -> bool:
    """Whether joining them as arrays converts no value. It is faster than walking them."""
    if kinds != {np.ndarray} and not (bags and all(isinstance(bag, jax.Array) for bag in bags)):
        return False
    return all(len(set(map(operator.attrgetter(name), bags))) == 1 for name in ("dtype", "ndim"))


def _join_keys(parts: Sequence[Keys]) -> Keys:
    words, flags = zip(*map(unpack, parts), strict=True)
    known = [flag for flag in flags if flag is not None]
    joined = namespace(*words).concatenate(words)
    return Keys(joined, jnp.stack(known).any() if known else None)


def chain(parts: Any) -> list[Any]:
    joined: list[Any] = []
    for part in parts:  # Faster than itertools.chain, for short lists.
        joined.extend(part)
    return joined
