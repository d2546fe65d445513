"""Inserts, reads and rewrites rows under random keys, in each engine, in a process of its own.

Writing phases end with a sync, which is timed. Every row that is read is checked.
"""

import json
import os
import pathlib
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from absl import app

from bench import harness
from bench.contenders.engines import DIM, ENGINES, Engine
from bench.harness import OURS

BATCH = 16384
PHASES = ("insert", "read, warm", "read and rewrite", "read, cold")
_COLD_SHARE = 30  # Reading more of the rows would warm the page cache.


def keys_of(numbers: np.ndarray) -> np.ndarray:
    """Distinct keys that look random."""
    x = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return (x ^ (x >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)


def forget_pages(directory: str) -> None:
    """Drops a directory's files from the system's page cache."""
    for path in filter(pathlib.Path.is_file, pathlib.Path(directory).rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _measure(name: str, directory: str, rows: int) -> dict[str, float] | str:
    try:
        engine: Engine = ENGINES[name](directory)
    except ModuleNotFoundError as error:
        return f"{error.name} is not installed"
    rng = np.random.default_rng(0)
    fresh = engine.pack(rng.random((BATCH, DIM + 1), np.float32))
    marks = (np.arange(rows) % 1000).astype(np.float32)  # What each row's first element holds.

    def insert(numbers: np.ndarray) -> None:
        block = [part[: len(numbers)] for part in fresh]
        block[0][:, 0] = marks[numbers]
        engine.put(keys_of(numbers), block)

    def read(numbers: np.ndarray) -> list[np.ndarray]:
        block = engine.get(keys_of(numbers))
        np.testing.assert_array_equal(block[0][:, 0], marks[numbers])
        return block

    def rewrite(numbers: np.ndarray) -> None:
        block = read(numbers)
        block[0][:, 0] += 1
        marks[numbers] += 1
        engine.put(keys_of(numbers), block)

    def rate(phase: Callable[[np.ndarray], Any], numbers: np.ndarray) -> float:
        start = time.perf_counter()
        for first in range(0, len(numbers), BATCH):
            phase(numbers[first : first + BATCH])
        if phase is not read:
            engine.sync()
        return len(numbers) / (time.perf_counter() - start)

    rates = [
        rate(insert, np.arange(rows)),
        rate(read, rng.permutation(rows)[: rows // 3]),
        rate(rewrite, rng.permutation(rows)),
    ]
    engine.close()
    forget_pages(directory)
    engine = ENGINES[name](directory)
    rates.append(rate(read, rng.permutation(rows)[: rows // _COLD_SHARE]))
    engine.close()
    return dict(zip(PHASES, rates, strict=True))


def _disk(directory: str, rows: int) -> dict[str, float] | str:
    """Sequential writes, and random reads with 64 in flight, in rows a second."""
    if not shutil.which("fio"):
        return "fio is not installed"
    row_bytes = 4 * (DIM + 1)

    def fio(*options: str) -> Any:
        size = max(rows * row_bytes, 1 << 20)
        common = ["--name=rows", f"--size={size}", "--direct=1", "--ioengine=libaio"]
        command = ["fio", *common, "--output-format=json", *options]
        result = subprocess.run(command, cwd=directory, check=True, capture_output=True)
        return json.loads(result.stdout)["jobs"][0]

    written = fio("--rw=write", "--bs=1m", "--iodepth=8", "--end_fsync=1")["write"]["bw_bytes"]
    reads = fio("--rw=randread", "--bs=4k", "--iodepth=64", "--runtime=2")["read"]["iops"]
    return {PHASES[0]: written / row_bytes, PHASES[3]: reads}


def compare(directory: str, rows: int, peers: Sequence[str] | None) -> dict[str, Any]:
    known = [*ENGINES, "disk"][1:]
    if unknown := set(peers or ()) - set(known):
        raise app.UsageError(f"--peers: expected some of {known}, got {sorted(unknown)}")
    print(f"Thousands of rows a second: {rows:,} of {4 * (DIM + 1)} bytes, {BATCH} a call\n")
    print(" " * 10, *(f"{phase:>18}" for phase in PHASES))
    results: dict[str, Any] = {}
    for name in (OURS, *(known if peers is None else peers)):
        own = os.path.join(directory, name)
        os.mkdir(own)
        with harness.worker() as worker:
            arguments = (_disk, own, rows) if name == "disk" else (_measure, name, own, rows)
            results[name] = rates = worker.submit(*arguments).result()
        shutil.rmtree(own)
        if isinstance(rates, str):
            print(f"{name:<10} {rates}")
            continue
        ours = results[OURS]
        cells = (
            f"{rates[p] / 1e3:,.0f}" + f" ({ours[p] / rates[p]:.2f}x)" * (name != OURS)
            if p in rates
            else "-"
            for p in PHASES
        )
        print(f"{name:<10}", *(f"{cell:>18}" for cell in cells), flush=True)
    return results
