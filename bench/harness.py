"""Times contenders beside each other.

Each runs in its own process, since one library's idle threads spin and would slow the next. They
take turns in short rounds, so that all see the same changes in the machine's load.
"""

import concurrent.futures
import contextlib
import dataclasses
import importlib
import itertools
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

OURS = "jax_tbe"
_WARM_UP_CALLS = 8
_ROUNDS = 5
_SETTLE_SECONDS = 0.1  # For the last contender's threads to stop spinning.
_BEST_SETTINGS = {"THP_MEM_ALLOC_ENABLE": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


class Refused(Exception):
    """The contender does not support this case."""


@dataclasses.dataclass
class Runner:
    """A contender, set up for one case."""

    call: Callable[[int], Any]  # Runs batch number i, and returns when it is done.
    sample: Callable[[Any], np.ndarray]  # From the first call's result, numbers to compare.


@dataclasses.dataclass
class Timing:
    seconds: float | None = None  # The median.
    absent: str | None = None  # Or why there is none.


_runner: Runner  # The one of this worker process.
_calls = itertools.count()


def _start(factory: str, case: tuple[Any, ...]) -> np.ndarray | str:
    global _runner
    module, function = factory.split(":")
    try:
        _runner = getattr(importlib.import_module(module), function)(*case)
    except ModuleNotFoundError as error:
        return f"{error.name} is not installed"
    except Refused as error:
        return f"refused: {error}"
    sample = _runner.sample(_runner.call(next(_calls)))
    for _ in range(_WARM_UP_CALLS):
        _runner.call(next(_calls))
    return sample


def _round(seconds: float) -> list[float]:
    _runner.call(next(_calls))  # Wakes the threads and refills the caches.
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        _runner.call(next(_calls))
        times.append(time.perf_counter() - start)
    return times


@contextlib.contextmanager
def worker() -> Iterator[concurrent.futures.Executor]:
    """A fresh process."""
    for name, value in _BEST_SETTINGS.items():
        os.environ.setdefault(name, value)
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


def compare(
    contenders: Mapping[str, str], case: tuple[Any, ...], seconds: float, tolerance: float
) -> dict[str, Timing]:
    """Checks that the contenders agree, then times each for about `seconds`.

    Args:
      contenders: name to "module:function"; the function makes a Runner from `case`. Ours first.
      case: that function's arguments.
      seconds: the time for each contender.
      tolerance: the largest difference from our result, as a share of its largest value.
    """
    timings, workers, samples = {}, {}, {}
    with contextlib.ExitStack() as stack:
        for name, factory in contenders.items():
            pool = stack.enter_context(worker())
            sample = pool.submit(_start, factory, case).result()
            if isinstance(sample, str):
                if name == OURS:
                    raise RuntimeError(sample)
                timings[name] = Timing(absent=sample)
                continue
            workers[name], samples[name] = pool, sample
            scale = float(np.abs(samples[OURS]).max(initial=0))
            np.testing.assert_allclose(
                sample, samples[OURS], 0, tolerance * scale, equal_nan=False,
                err_msg=f"{name} and {OURS} disagree on {case}",
            )  # fmt: skip
        times: dict[str, list[float]] = {name: [] for name in workers}
        for _, (name, pool) in itertools.product(range(_ROUNDS), workers.items()):
            time.sleep(_SETTLE_SECONDS)
            times[name] += pool.submit(_round, seconds / _ROUNDS).result()
    timings |= {name: Timing(statistics.median(values)) for name, values in times.items()}
    return {name: timings[name] for name in contenders}
