"""What the float benchmarks ask of each contender."""

import dataclasses

import numpy as np
from absl import flags

from bench import workloads

LEARNING_RATE = 0.05
EPS = 1e-4

WORKLOADS = flags.DEFINE_list("workloads", ["main"], "Workloads or suites; see bench/workloads.py.")
DTYPE = flags.DEFINE_enum("dtype", "float32", ["float32", "bfloat16", "float16"], "Of the tables.")
POOLING = flags.DEFINE_enum("pooling", "sum", ["sum", "mean", "max"], "Of pooled workloads.")


@dataclasses.dataclass(frozen=True)
class Options:
    platform: str
    dtype: str
    pooling: str
    optimizer: str = ""

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def tolerance(self) -> float:
        return 1e-3 if self.dtype == "float32" else 5e-2


def from_flags(platform: str, workload: workloads.Workload, optimizer: str = "") -> Options:
    return Options(platform, DTYPE.value, POOLING.value if workload.pooled else "none", optimizer)


def sample_rows(workload: workloads.Workload) -> np.ndarray:
    """Rows of the last table that the first batch reads."""
    return workload.batches[0].feature(workload.tables - 1, workload.batch).ids[:256]
