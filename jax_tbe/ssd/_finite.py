"""Keeps NaN and infinity out of rows that come from the host, and out of the steps on them."""

from typing import NoReturn

import numpy as np

from jax_tbe._faults import BadValueError


def finite_as(
    name: str, rows: np.ndarray, dtype: np.dtype, keys: np.ndarray, squares: bool = False
) -> np.ndarray:
    """The rows of `keys` as a contiguous array of a float `dtype`, in which they must be finite."""

    def refuse(expected: str, good: np.ndarray) -> NoReturn:
        place = np.unravel_index(np.argmin(good), good.shape)
        raise BadValueError(
            f"{name}: expected {expected}, got {rows[place]} for key {keys[place[0]]}"
        )

    with np.errstate(over="ignore", invalid="ignore"):
        stored = np.ascontiguousarray(rows, dtype)
    # Infinity and NaN have the highest bit patterns of each sign. `np.isfinite` would take ten
    # times as long on 16-bit floats.
    for kind, infinity in ("i", np.inf), ("u", -np.inf):
        bits = f"{kind}{stored.itemsize}"
        if stored.view(bits).max(initial=0) >= np.array(infinity, dtype).view(bits):
            refuse(f"finite values that {dtype} holds", np.isfinite(stored))
    if squares and stored.min(initial=0) < 0:
        refuse("squares, which are at least 0", stored >= 0)
    return stored
