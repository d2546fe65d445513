"""jax_tbe, through its public calls and with its defaults."""

import functools
from typing import Any

import jax
import numpy as np

import jax_tbe as tbe
from bench import machine, seeded
from bench.contenders import jax_runners
from bench.harness import Runner
from bench.options import EPS, LEARNING_RATE, Options
from bench.serving import Serving
from bench.workloads import Workload


def _bags(workload: Workload | Serving) -> list[tbe.Bags]:
    return [tbe.Bags(*batch, batch_size=workload.batch) for batch in workload.batches]


def _arguments(how: Options) -> dict[str, Any]:
    return {"pooling": how.pooling, "out_dtype": how.dtype}


def lookup(workload: Workload, how: Options) -> Runner:
    function = functools.partial(tbe.lookup, **_arguments(how))
    return jax_runners.lookup_runner(
        function, jax_runners.make_tables(workload, how), _bags(workload)
    )


def dense_gradient(workload: Workload, how: Options) -> Runner:
    function = functools.partial(tbe.lookup, **_arguments(how))
    return jax_runners.gradient_runner(function, _bags(workload), workload, how)


def step(workload: Workload, how: Options) -> Runner:
    settings = {} if how.optimizer == "sgd" else {"eps": EPS}
    optimizer = getattr(tbe.optim, how.optimizer)(LEARNING_RATE, **settings)

    def one_step(tables: Any, state: Any, bags: tbe.Bags, cotangent: jax.Array) -> Any:
        output, pullback = tbe.sparse_vjp(tables, bags, **_arguments(how))
        return output, *optimizer.apply(pullback(cotangent), state, tables)

    return jax_runners.step_runner(one_step, optimizer.init, _bags(workload), workload, how)


@functools.lru_cache(1)  # Neighbouring cases of a sweep share their tables.
def _serving_tables(tables: tuple[seeded.Table, ...]) -> list[Any]:
    def make(table: seeded.Table) -> Any:
        if table.format not in seeded.QUANTIZED:
            return jax.numpy.copy(table.tile(table.block.codes))
        padding = np.zeros((len(table.block.codes), -table.code_bytes % 4), np.uint8)
        data = table.tile(table.block.codes.view(np.uint8), padding, table.header())
        return tbe.QuantizedTable(data, table.format, table.dim)  # type: ignore[arg-type]

    return [make(table) for table in tables]


def _serving_parts(case: Serving) -> tuple[Any, list[Any], list[tbe.Bags]]:
    arguments: dict[str, Any] = {"pooling": case.pooling, "out_dtype": case.out_dtype}
    return functools.partial(tbe.lookup, **arguments), _serving_tables(case.stored), _bags(case)


def serve(case: Serving) -> Runner:
    return jax_runners.serving_runner(*_serving_parts(case))


_flusher = functools.cache(machine.streamer)


def sweep(case: Serving, flush_bytes: int) -> Runner:
    """Always repeats inside one call, since a flush makes the dispatch slower still."""
    width = case.batches[0].ids.dtype
    jax.config.update("jax_enable_x64", bool(width == np.int64))
    function, tables, bags = _serving_parts(case)
    assert bags[0].ids.dtype == width
    runner = jax_runners.repeated_runner(function, tables, bags)
    if flush_bytes:
        runner.before = _flusher(flush_bytes)
    return runner


def quantize(table: seeded.Table, platform: str) -> Runner:
    values = jax.numpy.copy(table.floats())
    compiled = jax.jit(tbe.quantize, static_argnums=1)
    padding = table.code_bytes + np.arange(-table.code_bytes % 4)
    return Runner(
        lambda _: compiled(values, table.format).data.block_until_ready(),
        lambda data: seeded.checksums(np.delete(np.asarray(data), padding, axis=1)),
    )
