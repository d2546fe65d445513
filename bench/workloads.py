"""The benchmarks' inputs. Every process makes the same ones from a seed, with NumPy alone."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
from absl import flags

BATCHES = 4  # Timed calls rotate through these, so that no call finds its own rows cached.
REPEATS = 32  # The lookups inside one compiled call, where a single one is mostly dispatch.


class Batch(NamedTuple):
    """Feature-major CSR, with one feature a table."""

    ids: np.ndarray
    offsets: np.ndarray
    weights: np.ndarray | None

    @classmethod
    def of(
        cls,
        rng: np.random.Generator,
        ids: np.ndarray,
        lengths: np.ndarray,
        weighted: bool,
        width: str = "int32",
    ) -> "Batch":
        weights = rng.uniform(0.5, 1.5, len(ids)).astype(np.float32) if weighted else None
        return cls(ids.astype(width), np.append(0, np.cumsum(lengths)).astype(width), weights)

    def feature(self, index: int, size: int) -> "Batch":
        offsets = self.offsets[index * size : (index + 1) * size + 1]
        own = slice(offsets[0], offsets[-1])
        weights = None if self.weights is None else self.weights[own]
        return Batch(self.ids[own], offsets - offsets[0], weights)


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    tables: int
    rows: int
    dim: int
    batch: int
    bag: int
    alpha: float = 0.0  # Of the Zipf distribution; 0 is uniform.
    bounded: bool = False  # Zipf's law over the rows alone. By default its tail wraps round.
    ragged: bool = False  # Lengths are geometric with mean `bag`, so some bags are empty.
    weighted: bool = False
    hot: bool = False  # One id is in every bag.
    pooled: bool = True

    def table(self, index: int) -> np.ndarray:
        """Distinct float32 rows. An outer product is much quicker to make than pure noise."""
        rng = np.random.default_rng([0, index])
        rows = rng.uniform(-1, 1, (self.rows, 1)).astype(np.float32)
        return rows * rng.uniform(-1, 1, self.dim).astype(np.float32)

    def _ranks(self, rng: np.random.Generator, count: int) -> np.ndarray:
        if self.bounded:
            odds = np.arange(1, self.rows + 1) ** -self.alpha
            return rng.choice(self.rows, count, p=odds / odds.sum())
        if self.alpha:
            return rng.zipf(self.alpha, count) - 1
        return rng.integers(self.rows, size=count)

    @functools.cached_property
    def batches(self) -> list[Batch]:
        rng = np.random.default_rng(1)
        labels = rng.permutation(self.rows)
        bags = self.tables * self.batch
        lengths = (
            rng.geometric(1 / (self.bag + 1), bags) - 1 if self.ragged else np.full(bags, self.bag)
        )
        batches = []
        for _ in range(BATCHES):
            shuffled, ranks = rng.permutation(lengths), self._ranks(rng, lengths.sum())
            batch = Batch.of(rng, labels[ranks % self.rows], shuffled, self.weighted)
            if self.hot:
                batch.ids[batch.offsets[:-1]] = labels[0]
            batches.append(batch)
        return batches

    @property
    def output_shape(self) -> tuple[int, int]:
        if self.pooled:
            return self.batch, self.tables * self.dim
        return len(self.batches[0].ids), self.dim

    def cotangent(self) -> np.ndarray:
        return np.random.default_rng(2).random(self.output_shape, np.float32) - np.float32(0.25)

    def distinct_rows(self) -> int:
        """In the first batch."""
        features = (self.batches[0].feature(t, self.batch) for t in range(self.tables))
        return sum(len(np.unique(feature.ids)) for feature in features)

    def least_bytes(self, row_bytes: int, output_passes: int, output_itemsize: int = 4) -> int:
        """What any implementation must move: the ids, each distinct row once, and the output."""
        batch = self.batches[0]
        inputs = sum(array.nbytes for array in batch if array is not None)
        output = int(np.prod(self.output_shape)) * output_itemsize
        return inputs + self.distinct_rows() * row_bytes + output_passes * output


SUITES = {
    "main": [
        Workload("uniform", 8, 500_000, 128, 2048, 20),
        Workload("skewed", 8, 500_000, 128, 2048, 20, alpha=1.15),
        Workload("one-hot", 26, 200_000, 32, 4096, 1, alpha=1.05),
        Workload("small", 8, 10_000, 64, 32, 10),
    ],
    "wide": [
        Workload("dim-1", 8, 2_000_000, 1, 4096, 10, alpha=1.05),
        Workload("dim-12", 8, 1_000_000, 12, 4096, 10),
        Workload("dim-100", 8, 300_000, 100, 1024, 15, alpha=1.1),
        Workload("dim-1000", 4, 50_000, 1000, 512, 10),
        Workload("many-tables", 400, 10_000, 16, 256, 3, alpha=1.05),
        Workload("one-table", 1, 8_000_000, 64, 8192, 30),
        Workload("ragged", 16, 200_000, 48, 2048, 4, alpha=1.1, ragged=True),
        Workload("weighted", 8, 300_000, 64, 2048, 12, weighted=True),
        Workload("hot-row", 2, 1_000_000, 64, 32768, 3, hot=True),
    ],
    "gpu": [
        Workload(
            "unpooled", 10, 1_600_000, 128, 104_857, 1, alpha=1.05, bounded=True, pooled=False
        ),
        Workload("pooled", 10, 1_600_000, 128, 8192, 20, alpha=1.05),
        Workload("pooled-uniform", 10, 1_600_000, 128, 8192, 20),
        Workload("pooled-narrow", 100, 500_000, 16, 8192, 4, alpha=1.05, ragged=True),
    ],
}


def define_flag() -> Any:
    return flags.DEFINE_list("workloads", ["main"], "Workloads or suites; see bench/workloads.py.")


def select(names: list[str]) -> list[Workload]:
    """Workloads by their own names or their suites'."""
    known = SUITES | {workload.name: [workload] for suite in SUITES.values() for workload in suite}
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"--workloads: expected some of {', '.join(known)}, got {unknown[0]}")
    return [workload for name in names for workload in known[name]]
