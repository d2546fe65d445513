"""The limit for an operation that only moves data: a copy of its result into a reused buffer."""

import concurrent.futures

import numpy as np

from bench.harness import Refused, Runner
from bench.machine import best_seconds
from bench.reorder_cases import BATCHES, Case, joined


def copy(case: Case) -> Runner:
    Refused.unless((case.platform == "cpu", "only the CPU's is compared"))
    results = [case.results(batch) for batch in range(BATCHES)]
    sources = [joined(tuple(array.view(np.uint8) for array in arrays)) for arrays in results]
    target = np.empty_like(sources[0])
    pool = concurrent.futures.ThreadPoolExecutor(case.threads)

    def on(threads: int) -> Runner:
        parts = [
            list(zip(np.array_split(target, threads), np.array_split(source, threads), strict=True))
            for source in sources
        ]

        def call(i: int) -> None:
            mine, *others = parts[i % BATCHES]
            pending = [pool.submit(np.copyto, *part) for part in others]
            np.copyto(*mine)
            for future in pending:
                future.result()

        return Runner(call, sample)

    def sample(_: None) -> np.ndarray:
        pieces = np.split(target, np.cumsum([array.nbytes for array in results[0]])[:-1])
        return joined(tuple(p.view(a.dtype) for p, a in zip(pieces, results[0], strict=True)))

    # Waking Python's threads can cost more than a small copy, and would lower the limit.
    runners = [on(threads) for threads in {1, case.threads}]
    return min(runners, key=lambda runner: best_seconds(lambda: runner.call(0)))
