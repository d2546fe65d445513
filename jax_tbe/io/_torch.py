"""Tensors and KeyedJaggedTensors of PyTorch, which is never imported here."""

from collections.abc import Mapping
from typing import Any

import jax

from jax_tbe._bags import Bags
from jax_tbe._checks import describe
from jax_tbe._convert import as_array, as_indices, is_tensor, to_device
from jax_tbe._keys import as_keys


def from_torch(tensors: Any) -> Any:
    """Copies a torch tensor into a JAX array with the same dtype and bits.

    Args:
      tensors: a tensor on any device, with or without a gradient; or dicts, lists and tuples of
        them, such as a `state_dict()` or FBGEMM's `split_embedding_weights()`.
    """
    return _copy("tensors", tensors)


def _copy(name: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _copy(f"{name}[{key!r}]", item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        copies = [_copy(f"{name}[{i}]", item) for i, item in enumerate(value)]
        return copies if isinstance(value, list) else tuple(copies)
    if value is None:
        return None
    if not is_tensor(value):
        raise TypeError(f"{name}: expected a torch tensor, got {describe(value)}")
    array = as_array(name, value)
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        if array.dtype.kind not in "iu":
            raise TypeError(
                f"{name}: expected at most 32 bits with x64 off, got {describe(array)}, which "
                "would be rounded. Convert it with .float()"
            )
        array = as_indices(name, array, hint="Turn x64 on to keep 64-bit integers")
    return to_device(array)


def from_keyed_jagged(kjt: Any, *, keys: bool = False, capacity: int | None = None) -> Bags:
    """`Bags` from TorchRec's `KeyedJaggedTensor`, with its features in the order of `kjt.keys()`.

    Args:
      kjt: its weights, if any, and each feature's own batch size come along.
      keys: its values are 64-bit keys for a store.
      capacity: as for `Bags.from_lengths`.
    """
    if not all(hasattr(kjt, name) for name in ("values", "lengths", "stride_per_key")):
        raise TypeError(f"kjt: expected a KeyedJaggedTensor, got {describe(kjt)}")
    values = as_array("kjt.values()", kjt.values())
    return Bags.from_lengths(
        as_keys("kjt.values()", values) if keys else values,
        kjt.lengths(),
        kjt.weights_or_none(),
        batch_size=kjt.stride_per_key(),
        capacity=capacity,
    )
