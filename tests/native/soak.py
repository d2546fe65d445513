"""Takes many small steps, and fails if resident memory grows. Linux only.

Usage: python -m tests.native.soak [STEPS]
"""

import itertools
import resource
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_tbe as tbe
from tests import cases, stores

ROWS, DIM = 5000, 16
OPTIMIZER = tbe.optim.adam(0.01)
MOST_GROWTH = 2 << 20  # At 100,000 steps, a leak of one smallest heap block a step is more.


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def batches():
    """Ids and a cotangent. They come round again, so a store's keys stop growing."""
    rng = np.random.default_rng(0)
    return [
        (rng.integers(0, ROWS, 32), rng.normal(size=(32, DIM)).astype("f4")) for _ in range(200)
    ]


def array_steps():
    step, tables = cases.train_step(OPTIMIZER), [jnp.zeros((ROWS, DIM))]
    state = OPTIMIZER.init(tables)
    for ids, cotangent in itertools.cycle([(tbe.Bags.from_padded(i), d) for i, d in batches()]):
        tables, state = jax.block_until_ready(step(tables, state, ids, cotangent))
        yield


def store_steps():
    """The cache holds a tenth of the rows, so steps read, write and reclaim files."""
    tables = [tbe.ssd.Table(DIM)]
    with (
        tempfile.TemporaryDirectory() as path,
        tbe.ssd.Store(path, tables, optimizer=OPTIMIZER, cache_bytes=100_000) as store,
    ):
        step = stores.jitted(store)
        data = [(stores.one_hot(ids), cotangent) for ids, cotangent in batches()]
        for count, batch in enumerate(itertools.cycle(data)):
            step(*batch)
            jax.effects_barrier()
            if count % 1000 == 0:
                store.commit()
            yield


def main(steps=100_000):
    for run in (array_steps, store_steps):
        start, sizes = time.monotonic(), []
        for count, _ in zip(range(1, steps + 1), run(), strict=False):
            if count % (steps // 10) == 0:
                sizes.append(resident_bytes())
        tbe.check()
        shown = " ".join(f"{size / 2**20:.1f}" for size in sizes)
        print(f"{run.__name__}: MiB after each tenth: {shown} ({time.monotonic() - start:.0f} s)")
        if sizes[-1] - sizes[1] > MOST_GROWTH:
            sys.exit("Resident memory grew.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
