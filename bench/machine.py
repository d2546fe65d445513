"""What the benchmarks run on, and how fast its memory is."""

import concurrent.futures
import dataclasses
import importlib.metadata
import os
import platform
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from bench import harness


@dataclasses.dataclass
class Machine:
    platform: str  # "cpu" or "gpu": where JAX runs, and so where the peers must.
    description: str
    bandwidth: float  # Bytes a second.
    versions: dict[str, str]


def measure(kept: harness.Workers | None = None) -> Machine:
    with harness.Workers() as fresh:
        return (kept or fresh).of(harness.OURS).submit(here).result()


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def streamer(size: int) -> Callable[[], Any]:
    """A function that has every core read its share of `size` bytes, and so empties the caches."""
    parts = np.array_split(np.ones(size // 4, np.int32), core_count())
    threads = concurrent.futures.ThreadPoolExecutor(len(parts))
    return lambda: list(threads.map(np.max, parts))


def best_seconds(call: Callable[[], Any]) -> float:
    times = []
    for _ in range(8):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def here() -> Machine:
    """As `measure`, in this process, which JAX then starts in."""
    import jax

    from jax_tbe._native import cpu

    wanted = ("jax", "torch", "fbgemm-gpu-cpu", "fbgemm_gpu_cpu")
    versions = {d.name: d.version for d in importlib.metadata.distributions() if d.name in wanted}
    device = jax.devices()[0]
    if device.platform == "cpu":
        size = 1 << 30  # Far larger than cache.
        description = f"{core_count()} {platform.machine()} cores, {cpu.INSTRUCTION_SET}"
        return Machine("cpu", description, size / best_seconds(streamer(size)), versions)
    array, add = jax.numpy.ones(1 << 30), jax.jit(lambda x: x + 1)
    seconds = best_seconds(lambda: add(array).block_until_ready())
    return Machine("gpu", device.device_kind, 2 * array.nbytes / seconds, versions)
