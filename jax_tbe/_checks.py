"""Trace-time checks of arguments. Each error names the argument, what it needs and what it got."""

import array
import collections
import operator
import os
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jax_tbe._native import cpu

AnyArray: TypeAlias = jax.Array | np.ndarray

FLOAT_DTYPES = (np.dtype(jnp.float32), np.dtype(jnp.bfloat16), np.dtype(jnp.float16))
MAX_COUNT: int = cpu.MAX_COUNT
MAX_DIM: int = cpu.MAX_DIM
MAX_TABLES: int = cpu.MAX_TABLES


def describe(value: Any) -> str:
    """A short account of a value, for an error message."""
    if isinstance(value, jax.Array | np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    text = repr(value)
    return text if len(text) <= 60 else f"a {type(value).__name__}"


def is_traced(*values: Any) -> bool:
    return any(isinstance(value, jax.core.Tracer) for value in values)


def is_compiling() -> bool:
    """Whether `jit`, `eval_shape` or the like is tracing the caller."""
    return is_traced(jax.lax.neg(np.int32(0)))


def index(value: Any) -> int | None:
    """`value` as a Python int, or None if it is not an integer."""
    try:
        return None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        return None


def integer(name: str, value: Any, low: int, high: int) -> int:
    """`value` as a Python int in [low, high]."""
    if (number := index(value)) is None:
        raise TypeError(f"{name}: expected a static integer, got {describe(value)}")
    if not low <= number <= high:
        raise ValueError(f"{name}: expected {low} to {high}, got {number}")
    return number


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def integers(name: str, values: Any, low: int, high: int) -> tuple[int, ...]:
    """A sequence of Python ints in [low, high], one a table or feature."""
    if not is_sequence(values):
        raise TypeError(f"{name}: expected a sequence of integers, got {describe(values)}")
    integer(f"len({name})", len(values), 1, MAX_TABLES)
    return tuple(integer(f"{name}[{i}]", value, low, high) for i, value in enumerate(values))


def host_array(name: str, values: Any) -> np.ndarray:
    """`np.asarray`, which would drop a mask, and names no argument in its error."""
    if isinstance(values, np.ndarray) and hasattr(values, "mask") and values.mask.any():
        raise TypeError(
            f"{name}: expected a plain array, got one with masked values. Use its `filled`, or "
            "give Bags.from_padded its `data`, and `mask=~array.mask`"
        )
    try:
        return np.asarray(values)
    except ValueError:
        raise ValueError(f"{name}: expected a rectangular array, got {describe(values)}") from None


def unsigned_lists(parts: Sequence[Any]) -> np.ndarray | None:
    """`parts` joined, if all are flat lists of integers that uint64 holds. NumPy is slower."""
    first = next((part for part in parts if not isinstance(part, list) or part), None)
    if not isinstance(first, list) or type(first[0]) is not int:
        return None
    values = array.array("Q")
    try:
        collections.deque(map(values.fromlist, parts), maxlen=0)
    except (TypeError, OverflowError):
        return None
    return np.frombuffer(values, np.uint64)


def one_of(name: str, value: Any, known: Collection[str]) -> None:
    if not isinstance(value, str) or value not in known:
        raise ValueError(f"{name}: expected one of {list(known)}, got {describe(value)}")


def path(name: str, value: Any) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text:
        raise TypeError(f"{name}: expected a path, got {describe(value)}")
    return os.path.expanduser(text)


def float_dtype(name: str, dtype: Any) -> np.dtype:
    try:
        found = np.dtype(dtype)
    except TypeError:
        found = dtype
    if not isinstance(found, np.dtype) or found not in FLOAT_DTYPES:
        raise TypeError(f"{name}: expected float32, bfloat16 or float16, got {found}")
    return found


def table_list(tables: Any) -> Sequence[Any]:
    if not isinstance(tables, list | tuple):
        raise TypeError(
            f"tables: expected a list or tuple of [rows, dim] arrays, got {describe(tables)}"
        )
    integer("len(tables)", len(tables), 1, MAX_TABLES)
    return tables


def table_shape(name: str, table: Any) -> tuple[int, int]:
    """(rows, dim), once `table` is seen to be a float matrix."""
    if not isinstance(table, jax.Array | np.ndarray) or table.ndim != 2:
        serving = hasattr(table, "validate") and hasattr(table, "shape")
        hint = ". Quantized and pruned tables are for serving, and have no gradient" * serving
        raise TypeError(f"{name}: expected a [rows, dim] float array, got {describe(table)}{hint}")
    if table.dtype not in FLOAT_DTYPES and jax.dtypes.canonicalize_dtype(table.dtype) != np.float32:
        float_dtype(name, table.dtype)
    rows, dim = table.shape
    if rows > MAX_COUNT or not 1 <= dim <= MAX_DIM:
        raise ValueError(
            f"{name}: expected at most {MAX_COUNT} rows and a dim from 1 to {MAX_DIM}, "
            f"got {describe(table)}"
        )
    return rows, dim


def table_shapes(tables: Sequence[AnyArray]) -> tuple[tuple[int, int], ...]:
    return tuple(table_shape(f"tables[{t}]", table) for t, table in enumerate(table_list(tables)))


def is_real(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer)


def real(
    name: str, value: Any, expected: str = "", valid: Callable[[Any], Any] = lambda _: True
) -> float | jax.Array:
    """A real scalar for which `valid` holds, as a Python float.

    A traced one stays traced, and becomes NaN if it is not valid, which an update then reports.
    """
    is_array = isinstance(value, jax.Array | np.ndarray | np.generic)
    if not (
        value.shape == () and is_real(value.dtype) if is_array else isinstance(value, int | float)
    ):
        raise TypeError(f"{name}: expected a real scalar, got {describe(value)}")
    if is_traced(value):
        value = value.astype(jnp.float32)
        return jnp.where(valid(value), value, jnp.nan)
    if not valid(float(value)):
        raise ValueError(f"{name}: expected {expected}, got {value}")
    return float(value)


def reciprocal(name: str, value: Any) -> float | jax.Array:
    return 1 / real(name, value, "a number other than 0", lambda x: x != 0)


def non_negative(name: str, value: Any) -> float | jax.Array:
    largest = float(np.finfo(np.float32).max)
    return real(name, value, "a finite number, at least 0", lambda x: (x >= 0) & (x <= largest))
