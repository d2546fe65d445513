"""Sweeps one table's lookup over the grid of FBGEMM's EmbeddingSpMDMNBitBenchmark.

GB/s counts each id's row with its header, and not the output; the effective figure rounds a row up
to whole cache lines. Every result is checked against NumPy.
"""

import functools
import itertools

import numpy as np
from absl import app, flags

from bench import list_flags, seeded, spec
from bench.harness import OURS
from bench.report import Report, Row, run_program
from bench.serving import Serving
from bench.workloads import REPEATS, Batch

_AXES = {
    "bits": list_flags.choices("bits", "4,2", "Of an element.", ["8", "4", "2"]),
    "dim": list_flags.define("dims", "32,64,128,256", "Of the table.", list_flags.count),
    "ids": list_flags.choices("id_dtypes", "int64,int32", "Of the ids and offsets."),
    "weights": list_flags.choices("weights", "unweighted,weighted", "Whether ids have weights."),
    "cache": list_flags.choices("caches", "warm,flushed", "Whether the rows are in cache."),
    "output": list_flags.choices("output_dtypes", ",".join(seeded.FLOATS), "Of the output."),
}
_ROWS = flags.DEFINE_integer("rows", 4_000_000, "Of the table.", 1, 2**31 - 1)
_BATCH = flags.DEFINE_integer("batch_size", 10, "Bags a lookup.", lower_bound=1)
_FLUSH = flags.DEFINE_integer(
    "flush_mb", 256, "Memory to read for a flush: several times the last cache.", lower_bound=1
)
flags.FLAGS.set_default("seconds", 0.25)
_LONGEST_BAG = 201
_CACHE_LINE = 64


@functools.cache
def _batches(width: str, weighted: bool, flushed: bool) -> list[Batch]:
    """A warm case repeats one batch. A flushed one has new ids for each repeat after the flush."""
    rng = np.random.default_rng(1)
    lengths = rng.integers(1, _LONGEST_BAG + 1, _BATCH.value)
    ids = [
        np.concatenate([spec.uniform_bag(rng, _ROWS.value, length) for length in lengths])
        for _ in range(REPEATS if flushed else 1)
    ]
    return [Batch.of(rng, own, lengths, weighted, width) for own in ids]


def _effective(row: Row) -> str:
    return f"{row.facts['effective_bytes'] / row.seconds / 1e9:.1f}"


def main(_: list[str]) -> None:
    report = Report(
        f"n-bit lookup: {_BATCH.value} bags of 1 to {_LONGEST_BAG} ids from {_ROWS.value} rows",
        {OURS: "bench.contenders.ours:sweep"},
        keep_workers=True,
        unit="us",
        width=48,
        columns={"effective GB/s": _effective},
    )
    platform = report.machine.platform
    if platform != "cpu" and "flushed" in _AXES["cache"].value:
        raise app.UsageError("--caches: only the CPU's can be flushed; pass --caches=warm")
    for point in itertools.product(*(axis.value for axis in _AXES.values())):
        bits, dim, width, weights, cache, output = point
        table, flushed = seeded.Table(f"int{bits}", _ROWS.value, dim), cache == "flushed"
        batches = _batches(width, weights == "weighted", flushed)
        case = Serving(platform, (table,), batches, _BATCH.value, "sum", output)
        ids = len(batches[0].ids)
        report.run(
            f"int{bits} {dim:>4} {width} {weights:<10} {cache:<7} {output}",
            (case, flushed * _FLUSH.value << 20),
            ids * table.row_bytes,
            case.tolerance,
            case.expected(),
            effective_bytes=ids * -(-table.row_bytes // _CACHE_LINE) * _CACHE_LINE,
            **dict(zip(_AXES, point, strict=True)) | {"bits": int(bits)},
        )
    report.finish()


if __name__ == "__main__":
    run_program(main)
