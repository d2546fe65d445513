"""Trains a table twenty times the size of its cache, and reports memory, disk and reopening."""

import functools
import pathlib
import re
import time
from collections.abc import Iterable

import numpy as np

from bench.ssd_engines import forget_pages, keys_of

DIM, BATCH, BAG = 64, 4096, 16
_SKEW = 1.05


def _resident(field: str) -> int:
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0])


def run(directory: str, rows: int) -> dict[str, float]:
    import jax

    import jax_tbe as tbe

    cache = rows * 4 * (DIM + 1) // 20
    optimizer = tbe.optim.rowwise_adagrad(0.05)
    reopen = functools.partial(
        tbe.ssd.Store, directory, [tbe.ssd.Table(DIM)], optimizer=optimizer, cache_bytes=cache
    )
    size, rng = BATCH * BAG, np.random.default_rng(0)
    offsets = np.arange(0, size + 1, BAG)
    results: dict[str, float] = {}

    def note(name: str, value: float) -> None:
        results[name] = value
        print(f"{name:<52}{value:>16,.{0 if value > 100 else 2}f}", flush=True)

    def train(store: tbe.ssd.Store, name: str, batches: Iterable[np.ndarray]) -> None:
        @jax.jit
        def step(bags: tbe.Bags) -> jax.Array:
            pooled, pullback = store.sparse_vjp(bags)
            store.apply(pullback(pooled - 1))
            return pooled[0, 0]

        start, before = time.perf_counter(), store.stats()
        steps, running = 0, jax.numpy.zeros(())
        for numbers in batches:
            bags = tbe.Bags(tbe.ssd.keys(keys_of(numbers)), offsets, batch_size=BATCH)
            store.prefetch(bags)
            running.block_until_ready()
            steps, running = steps + 1, step(bags)
        store.commit()
        note(
            f"{name}: thousands of ids a second", steps * size / (time.perf_counter() - start) / 1e3
        )
        work = tbe.ssd.Stats(*np.subtract(store.stats(), before))
        note(f"{name}: hit rate", work.hit_rate)

    def skewed(steps: int) -> Iterable[np.ndarray]:
        return (rng.zipf(_SKEW, size) % rows for _ in range(steps))

    with reopen() as store:
        train(store, "first step, with compiling", [np.arange(size) % rows])
        baseline = _resident("VmRSS")
        steps = range(0, rows, size)
        train(store, "new keys", (np.arange(first, first + size) % rows for first in steps))
        train(store, f"Zipf {_SKEW}", skewed(len(steps)))
        store.compact()
        stats = store.stats()
    note("rows", stats.rows)
    note("cache, MB", cache / 1e6)
    note("memory after the first step, MB", baseline / 1e6)
    note("peak memory, MB", _resident("VmHWM") / 1e6)
    note("peak beyond those two, bytes a key", (_resident("VmHWM") - baseline - cache) / rows)
    note("index, bytes a key", stats.index_bytes / rows)
    data = rows * 4 * (DIM + 1)
    note("weights and state, MB", data / 1e6)
    disk = sum(path.stat().st_size for path in pathlib.Path(directory).iterdir())
    note("disk over weights and state", disk / data)
    forget_pages(directory)
    start = time.perf_counter()
    with reopen() as store:
        note("seconds to reopen, page cache dropped", time.perf_counter() - start)
        train(store, f"Zipf {_SKEW}, page cache dropped", skewed(len(steps) // 30 + 1))
    return results
