"""Times the SSD store: beside RocksDB, LMDB and the disk, beside tables in memory, and at scale."""

import json
import pathlib
import tempfile

from absl import app, flags

from bench import harness, ssd_engines, ssd_large, workloads
from bench.harness import OURS
from bench.options import Options
from bench.report import Report, run_program

_PART = flags.DEFINE_enum(
    "part",
    "engine",
    ["engine", "step", "large"],
    "engine: inserts, reads and rewrites. step: a cached training step. large: training on a "
    "table twenty times the cache.",
)
_DIRECTORY = flags.DEFINE_string("directory", ".", "On the disk to measure. It is left as it was.")
_ROWS = flags.DEFINE_integer(
    "rows", None, "By default 3M for engine, and 30M for large.", lower_bound=1000
)
_TOUCH = flags.DEFINE_bool(
    "touch_memory",
    True,
    "For engine: hands every engine memory that has just been used. Without that, on a virtual "
    "machine whose host takes free memory back, the first engine pays the host for each new page "
    "and the next inherits those pages.",
)
_SCAN = flags.DEFINE_bool("scan", False, "For step: many steps in each compiled call.")
_WORKLOADS = workloads.define_flag()


def _step(directory: str) -> None:
    contenders = {OURS: "bench.contenders.store:step", "in-memory": "bench.contenders.ours:step"}
    report = Report("store lookup + rowwise_adagrad, with every row cached", contenders)
    for workload in workloads.select(_WORKLOADS.value):
        pooling = "sum" if workload.pooled else "none"
        how = Options(
            report.machine.platform, "float32", pooling, "rowwise_adagrad", directory, _SCAN.value
        )
        moved = workload.least_bytes(3 * 4 * workload.dim + 8, 2)
        report.run(workload.name, (workload, how), moved, how.tolerance)
    report.finish()


def main(_: list[str]) -> None:
    if not pathlib.Path(_DIRECTORY.value).is_dir():
        raise app.UsageError(f"--directory: expected a directory, got {_DIRECTORY.value!r}")
    with tempfile.TemporaryDirectory(prefix="bench-ssd-", dir=_DIRECTORY.value) as directory:
        if _PART.value == "step":
            return _step(directory)
        if _PART.value == "engine":
            rows = _ROWS.value or 3_000_000
            results = ssd_engines.compare(directory, rows, flags.FLAGS.peers, _TOUCH.value)
        else:
            with harness.worker() as worker:
                results = worker.submit(
                    ssd_large.run, directory, _ROWS.value or 30_000_000
                ).result()
    if flags.FLAGS.json:
        pathlib.Path(flags.FLAGS.json).write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    run_program(main)
