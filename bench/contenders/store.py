"""jax_tbe's SSD store, with the rows and batches of the in-memory benchmarks."""

import tempfile
import warnings
from typing import Any

import jax
import numpy as np

import jax_tbe as tbe
from bench.contenders import jax_runners
from bench.harness import Runner
from bench.options import EPS, LEARNING_RATE, Options, sample_rows
from bench.ssd_engines import keys_of
from bench.workloads import Workload


def step(workload: Workload, how: Options) -> Runner:
    store = tbe.ssd.Store(
        tempfile.mkdtemp(dir=how.directory),
        [tbe.ssd.Table(workload.dim)] * workload.tables,
        optimizer=tbe.optim.rowwise_adagrad(LEARNING_RATE, eps=EPS),
        cache_bytes=1 << 40,
    )
    warnings.filterwarnings("ignore", "the store at .* was not closed")  # It is thrown away.
    every = keys_of(np.arange(workload.rows))
    for t in range(workload.tables):
        store.write(every, workload.table(t), table=t)
        for part in np.array_split(every, len(every) // 50_000 + 1):  # Fills the cache.
            bags = tbe.Bags(tbe.ssd.keys(part), [0, len(part)], batch_size=1)
            store.lookup(bags, feature_tables=[t])
    store.commit()
    batches = [
        tbe.Bags(tbe.ssd.keys(keys_of(ids)), offsets, weights, batch_size=workload.batch)
        for ids, offsets, weights in workload.batches
    ]
    options: Any = {"pooling": how.pooling}

    # An output is ready only when its whole program has run, the update included.
    def one_step(tables: Any, state: Any, bags: tbe.Bags, cotangent: jax.Array) -> Any:
        output, pullback = store.sparse_vjp(bags, **options)
        store.apply(pullback(cotangent))
        return output, tables, state

    runner = jax_runners.step_runner(one_step, tuple, batches, workload, how, tables=[])
    rows = keys_of(sample_rows(workload))
    runner.sample = lambda _: store.read(rows, workload.tables - 1).weights
    return runner
