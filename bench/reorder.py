"""Times ad reordering beside FBGEMM, plain JAX and memcpy, on one thread and on all."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterator
from typing import Any

from absl import app, flags

from bench import list_flags, machine
from bench.harness import OURS
from bench.reorder_cases import Ads, Case, Jagged, joined
from bench.report import Report, run_program

_MEMCPY = "bench.contenders.reorder_memcpy:copy"
CONTENDERS = {
    OURS: "bench.contenders.reorder_ours:ads",
    "fbgemm": "bench.contenders.reorder_fbgemm:ads",
    "jax": "bench.contenders.reorder_jax:ads",
    "memcpy": _MEMCPY,
}
JAGGED_CONTENDERS = {
    OURS: "bench.contenders.reorder_ours:jagged",
    "jax": "bench.contenders.reorder_jax:jagged",
    "memcpy": _MEMCPY,
}

_THREADS = list_flags.choices("threads", "one,all", "The cores that each contender may use.")
_SHAPES = list_flags.choices(
    "shapes", "even,skewed", "Requests are alike, or one has 90% of the ads."
)
_REQUESTS = flags.DEFINE_integer("requests", 256, "In a batch.", lower_bound=1)
_FEATURES = flags.DEFINE_integer("features", 20, "Of a request.", lower_bound=1)
_ADS = flags.DEFINE_integer("ads", 100, "In a request, on average.", lower_bound=1)
_BAG = flags.DEFINE_integer("bag", 2, "Ids in a bag.", lower_bound=1)
_RAGGED = flags.DEFINE_bool("ragged", False, "Bags hold from 0 to twice --bag ids.")
_DTYPE = flags.DEFINE_enum("dtype", "int64", ["int32", "int64"], "Of the ids.")
_JAGGED = flags.DEFINE_bool(
    "jagged", False, "Time jagged_to_padded, padded_to_jagged and Bags.select instead."
)
_BATCH = flags.DEFINE_integer("batch", 2048, "With --jagged: bags in a feature.", lower_bound=1)
_WIDTH = flags.DEFINE_integer("width", 50, "With --jagged: the longest bag.", lower_bound=1)
_DIM = flags.DEFINE_integer("dim", 64, "With --jagged: floats in a row.", lower_bound=1)


def ad_counts(shape: str, requests: int, ads: int) -> tuple[int, ...]:
    """The ads of each request, `requests * ads` in all."""
    counts = [ads if shape == "even" else ads // 10] * requests
    counts[requests // 2] += requests * ads - sum(counts)
    return tuple(counts)


def _cases(platform: str, threads: int) -> Iterator[tuple[str, Case]]:
    features, dtype = _FEATURES.value, _DTYPE.value
    if _JAGGED.value:
        sizes = features, _BATCH.value, _WIDTH.value, _DIM.value
        for operation in ("to_padded", "to_jagged", "select"):
            yield operation, Jagged(operation, platform, threads, *sizes, dtype)
        return
    for shape, operation, broadcast in itertools.product(
        _SHAPES.value, ("lengths", "indices"), (False, True)
    ):
        layout = ad_counts(shape, _REQUESTS.value, _ADS.value), features, _BAG.value, _RAGGED.value
        name = f"{shape} {operation}{' broadcast' * broadcast}"
        yield name, Ads(operation, platform, threads, *layout, broadcast, dtype)


@contextlib.contextmanager
def _one_core() -> Iterator[None]:
    """Processes started inside inherit the core, and so size their thread pools to it."""
    if not hasattr(os, "sched_setaffinity"):
        raise app.UsageError("--threads: this system cannot pin a process; use --threads all")
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def main(_: list[str]) -> None:
    title = "jagged operations" if _JAGGED.value else "ad reordering"
    contenders = JAGGED_CONTENDERS if _JAGGED.value else CONTENDERS
    by_threads: dict[str, Any] = {}
    for threads in _THREADS.value:
        with _one_core() if threads == "one" else contextlib.nullcontext():
            heading = f"{title}, {_DTYPE.value} ids, {threads} thread{'s' * (threads == 'all')}"
            report = Report(heading, contenders, keep_workers=True, width=26)
            for name, case in _cases(report.machine.platform, machine.core_count()):
                # A copy does the counting, so that its cached arrays are not sent to the workers.
                local = dataclasses.replace(case)
                report.run(name, (case,), local.moved_bytes(), 0, joined(local.results(0)))
            by_threads[threads] = [dataclasses.asdict(row) for row in report.rows]
            report.finish(rows_by_threads=by_threads)
        print()


if __name__ == "__main__":
    run_program(main)
