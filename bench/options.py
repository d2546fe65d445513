"""What the float benchmarks ask of each contender."""

import dataclasses

import numpy as np

from bench import workloads

LEARNING_RATE = 0.05
EPS = 1e-4


@dataclasses.dataclass(frozen=True)
class Options:
    platform: str
    dtype: str
    pooling: str
    optimizer: str = ""
    directory: str = ""  # For a contender that writes files.
    scanned: bool = False  # Whether JAX's contenders take many steps in one compiled call.

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def tolerance(self) -> float:
        return 1e-3 if self.dtype == "float32" else 5e-2


def sample_rows(workload: workloads.Workload) -> np.ndarray:
    """Rows of the last table that the first batch reads."""
    return workload.batches[0].feature(workload.tables - 1, workload.batch).ids[:256]
