"""Tables with their own rows, dims and bag sizes: the requests for them, and the bytes moved."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bench.workloads import BATCHES, Batch

_STEEPEST = 1e12  # Already always the first ranks; more could overflow.


class TableSpec(NamedTuple):
    rows: int
    dim: int
    bag: int

    @property
    def crowded(self) -> bool:
        """Whether a bag of distinct ids would hold most of the table, and so have little skew."""
        return self.rows < 2 * self.bag


def moved_bytes(
    specs: Sequence[TableSpec], batch: int, bits: int, output_itemsize: int, pooled: bool
) -> int:
    """The elements read and written. As in FBGEMM's benchmark, headers and ids are not counted."""
    read = sum(batch * spec.bag * spec.dim for spec in specs)
    written = sum(batch * spec.dim for spec in specs) if pooled else read
    return read * bits // 8 + written * output_itemsize


def uniform_bag(rng: np.random.Generator, rows: int, length: int) -> np.ndarray:
    """The ids are distinct if the table has enough."""
    return rng.choice(rows, length, replace=length > rows)


def _zipf_ranks(rng: np.random.Generator, spec: TableSpec, alpha: float, bags: int) -> np.ndarray:
    """Draws without replacement, as a race: rank k arrives at the rate k ** -alpha.

    A bag is the first ranks to arrive. Each of the `bag` likeliest has a clock of its own, so a
    bag always fills, with no retries. The others share one clock, and a repeat does not count.
    Times are logarithms, since steep rates underflow.
    """
    log_rates = -min(alpha, _STEEPEST) * np.log(np.arange(1, spec.rows + 1))
    head, tail = log_rates[: spec.bag], log_rates[spec.bag :]
    shares = np.cumsum(np.exp(tail - tail[0]))
    shape = bags, 2 * spec.bag + 8
    ranks = spec.bag + np.searchsorted(shares, rng.random(shape) * shares[-1])
    times = np.log(rng.exponential(size=shape).cumsum(axis=1) / shares[-1]) - tail[0]
    order = np.argsort(ranks, axis=1, kind="stable")
    ranks, times = np.take_along_axis(ranks, order, 1), np.take_along_axis(times, order, 1)
    times[np.diff(ranks, prepend=-1) == 0] = np.inf

    ranks = np.hstack([np.tile(np.arange(spec.bag), (bags, 1)), ranks])
    times = np.hstack([np.log(rng.exponential(size=(bags, spec.bag))) - head, times])
    return np.take_along_axis(ranks, np.argsort(times, axis=1)[:, : spec.bag], 1)


def draw(rng: np.random.Generator, spec: TableSpec, alpha: float, bags: int) -> np.ndarray:
    """`[bags, spec.bag]` ids: Zipf for alpha over 1, unless the table is crowded; else uniform."""
    if alpha <= 1 or spec.crowded:
        return np.stack([uniform_bag(rng, spec.rows, spec.bag) for _ in range(bags)])
    return rng.permutation(spec.rows)[_zipf_ranks(rng, spec, alpha, bags)]


def requests(specs: Sequence[TableSpec], batch: int, alpha: float, weighted: bool) -> list[Batch]:
    rng = np.random.default_rng(1)
    ids = np.hstack([draw(rng, s, alpha, BATCHES * batch).reshape(BATCHES, -1) for s in specs])
    lengths = np.repeat([spec.bag for spec in specs], batch)
    return [Batch.of(rng, own, lengths, weighted) for own in ids]
