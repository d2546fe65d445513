"""What the quantized benchmarks ask of each contender, and the answer worked out in NumPy."""

import dataclasses

import numpy as np

from bench import seeded
from bench.harness import OURS
from bench.workloads import Batch

CONTENDERS = {
    OURS: "bench.contenders.ours:serve",
    "fbgemm": "bench.contenders.fbgemm:serve",
    "torch": "bench.contenders.torch_loop:serve",
    "jax": "bench.contenders.plain_jax:serve",
}
_CHECKED_ROWS = 256  # Of the output.


@dataclasses.dataclass(frozen=True)
class Serving:
    platform: str
    stored: tuple[seeded.Table, ...]
    batches: list[Batch] = dataclasses.field(repr=False)
    batch: int
    pooling: str
    out_dtype: str

    @property
    def tables(self) -> int:
        return len(self.stored)

    @property
    def rows(self) -> int:
        return max(table.rows for table in self.stored)

    @property
    def pooled(self) -> bool:
        return self.pooling != "none"

    @property
    def tolerance(self) -> float:
        return {"float32": 1e-4, "float16": 2e-3, "bfloat16": 1e-2}[self.out_dtype]

    def expected(self) -> np.ndarray:
        """The first rows of the first batch's output."""
        parts = []
        for t, table in enumerate(self.stored):
            ids, offsets, weights = self.batches[0].feature(t, self.batch)
            offsets = offsets[: _CHECKED_ROWS + 1]
            rows = table.decode(ids[: offsets[-1]])
            if weights is not None:
                rows *= weights[: offsets[-1], None]
            if self.pooled:
                pool, bags = getattr(np, self.pooling), np.split(rows, offsets[1:-1])
                rows = np.stack([pool(x, axis=0) if len(x) else np.zeros(table.dim) for x in bags])
            parts.append(rows)
        return np.concatenate(parts, axis=int(self.pooled))[:_CHECKED_ROWS]
