"""Turns what users pass as ids, offsets and weights into arrays, without changing any value."""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_tbe._checks import AnyArray, describe, host_array, is_real, unsigned_lists
from jax_tbe._keys import Keys

_TOO_WIDE = "Keys for a store go through `jax_tbe.ssd.keys`, and a hash map's ids need x64"
_ALIGNMENT = 64  # XLA on the CPU takes over a buffer that is aligned so, and copies any other.
_WORTH_ALIGNING = 1 << 16


def as_array(name: str, values: Any) -> AnyArray:
    """JAX arrays as they are; anything else through NumPy, which keeps all 64 bits."""
    if isinstance(values, jax.Array):
        return values
    if isinstance(values, Keys):
        raise TypeError(f"{name}: expected plain numbers or flat keys, got {values}")
    if is_tensor(values):
        return _from_tensor(name, values)
    if (plain := unsigned_lists([values])) is not None and plain.max() < 2**63:
        return plain.view(np.int64)
    array = host_array(name, values)
    if array.dtype == object and array.ndim == 0 and not isinstance(values, int):
        raise TypeError(f"{name}: expected an array or a list, got {describe(values)}")
    if isinstance(values, list | tuple) and _has_rounded(values, array):
        raise TypeError(
            f"{name}: expected integers of at most 64 bits and of one type, got a list that NumPy "
            "rounds to floats. Keys for a store go through `jax_tbe.ssd.keys`"
        )
    return array


def _has_rounded(values: Any, array: np.ndarray) -> bool:
    """NumPy makes floats of a list that mixes signed integers with unsigned 64-bit ones."""
    if array.dtype != np.float64 or not (np.abs(array) > 2**24).any():
        return False
    return all(isinstance(x, int | np.integer) for x in np.array(values, object).flat)


def is_tensor(value: Any) -> bool:
    """Whether it is torch's. Whoever has a tensor has already imported torch."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _from_tensor(name: str, tensor: Any) -> np.ndarray:
    torch = sys.modules["torch"]
    if tensor.is_quantized:
        raise TypeError(
            f"{name}: expected a plain tensor, got one of {tensor.dtype}. Pass its rows, packed by "
            "torch.ops.quantized.embedding_bag_byte_prepack, to jax_tbe.io.from_fused_rows"
        )
    if tensor.dtype == torch.bfloat16:  # Which NumPy does not know.
        return tensor.detach().view(torch.int16).numpy(force=True).view(jnp.bfloat16)
    return tensor.numpy(force=True)


def as_integers(name: str, values: Any) -> AnyArray:
    array = as_array(name, values)
    if array.size == 0 and array.dtype.kind not in "iu":  # An empty list is like any other list.
        return array.astype(int)
    if array.dtype.kind not in "iu":
        raise TypeError(f"{name}: expected integers of at most 64 bits, got {describe(array)}")
    return array


def as_indices(name: str, values: Any, used: int | None = None, hint: str = _TOO_WIDE) -> AnyArray:
    """int32, or int64 if the values come that wide and x64 is on.

    A host value that does not fit is an error, unless it lies past the first `used`.
    """
    array = as_integers(name, values)
    if array.dtype == np.int32:
        return array
    if np.can_cast(array.dtype, np.int32):
        return array.astype(np.int32)
    dtype = jax.dtypes.canonicalize_dtype(np.int64)
    if np.can_cast(array.dtype, dtype):
        return array if array.dtype == dtype else array.astype(dtype)
    if isinstance(array, jax.Array):
        # The largest value is out of range for every table that `expect_whole_ids` passes.
        return jnp.minimum(array, np.asarray(np.iinfo(dtype).max, array.dtype)).astype(dtype)
    narrowed = array.astype(dtype)
    if (changed := (narrowed != array).ravel()[:used]).any():
        position = int(changed.argmax())
        raise ValueError(
            f"{name}: expected values that fit {dtype}, got {array.flat[position]} at position "
            f"{position}. {hint}"
        )
    return narrowed


def as_weights(name: str, values: Any, shape: tuple[int, ...]) -> AnyArray:
    array = as_array(name, values)
    if not (is_real(array.dtype) or array.dtype == np.bool_):
        raise TypeError(f"{name}: expected real numbers, got {describe(array)}")
    if array.shape != shape:
        raise ValueError(f"{name}: expected the ids' shape, {list(shape)}, got {describe(array)}")
    return array if array.dtype == np.float32 else array.astype(np.float32)


def namespace(*arrays: AnyArray | None) -> Any:
    """jax.numpy if any array is JAX's, else NumPy, which need not compile for each new shape."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`range(start, start + length)` for each, one after another."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def to_device(values: AnyArray) -> jax.Array:
    """A copy, which keeps a later write to the user's array away from a kernel that reads it."""
    if isinstance(values, jax.Array):
        return values
    if values.nbytes < _WORTH_ALIGNING:
        return jax.device_put(np.array(values))
    room = np.empty(values.nbytes + _ALIGNMENT, np.uint8)
    copy = np.ndarray(values.shape, values.dtype, room, -room.ctypes.data % _ALIGNMENT)
    copy[...] = values
    return jax.device_put(copy)
