"""The flags of the float benchmarks."""

from absl import flags

from bench import workloads
from bench.options import Options

WORKLOADS = workloads.define_flag()
DTYPE = flags.DEFINE_enum("dtype", "float32", ["float32", "bfloat16", "float16"], "Of the tables.")
POOLING = flags.DEFINE_enum("pooling", "sum", ["sum", "mean", "max"], "Of pooled workloads.")


def from_flags(platform: str, workload: workloads.Workload, optimizer: str = "") -> Options:
    return Options(platform, DTYPE.value, POOLING.value if workload.pooled else "none", optimizer)
