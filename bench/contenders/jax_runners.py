"""Turns a JAX function into a `Runner`."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench.harness import Runner
from bench.machine import best_seconds
from bench.options import Options, sample_rows
from bench.workloads import REPEATS, Workload

_MOSTLY_DISPATCH_SECONDS = 50e-6


def make_tables(workload: Workload, how: Options) -> list[jax.Array]:
    # The copy gives the table a buffer of XLA's own, as a model's would have.
    return [jnp.copy(jnp.asarray(workload.table(t), how.dtype)) for t in range(workload.tables)]


def _first_rows(output: Any) -> np.ndarray:
    return np.asarray(output[:256], np.float32)


def lookup_runner(function: Callable[..., Any], tables: Any, batches: Sequence[Any]) -> Runner:
    """For `function(tables, batch) -> output`."""
    compiled = jax.jit(function)
    return Runner(
        lambda i: compiled(tables, batches[i % len(batches)]).block_until_ready(),
        _first_rows,
    )


def _stacked(batches: Sequence[Any]) -> Any:
    turns = [batches[i % len(batches)] for i in range(REPEATS)]
    return jax.tree.map(lambda *leaves: jax.device_put(np.stack(leaves)), *turns)


def repeated_runner(function: Callable[..., Any], tables: Any, batches: Sequence[Any]) -> Runner:
    """Like `lookup_runner`, with `REPEATS` lookups inside one compiled call.

    Each turn of the loop reads its own slice of an argument and writes its own slice of the
    result, so XLA can neither hoist, merge nor drop one.
    """
    loop = lookup_runner(
        lambda tables, stacked: jax.lax.map(lambda batch: function(tables, batch), stacked),
        tables,
        [_stacked(batches)],
    )
    return Runner(loop.call, lambda outputs: _first_rows(np.asarray(outputs)[0]), repeats=REPEATS)


def is_mostly_dispatch(runner: Runner) -> bool:
    calls = itertools.count()
    return best_seconds(lambda: runner.call(next(calls))) < _MOSTLY_DISPATCH_SECONDS


def serving_runner(function: Callable[..., Any], tables: Any, batches: Sequence[Any]) -> Runner:
    """`lookup_runner`, or `repeated_runner` for a call so short that it is mostly dispatch."""
    single = lookup_runner(function, tables, batches)
    return repeated_runner(function, tables, batches) if is_mostly_dispatch(single) else single


def _scanned(step: Callable[..., Any]) -> Callable[..., Any]:
    def steps(tables: Any, state: Any, stacked: Any, cotangent: jax.Array) -> Any:
        def turn(last: Any, batch: Any) -> Any:
            return step(*last[1:], batch, cotangent), ()

        return jax.lax.scan(turn, (jnp.zeros_like(cotangent), tables, state), stacked)[0]

    return steps


def step_runner(
    step: Callable[..., Any],
    init: Callable[[list[jax.Array]], Any],
    batches: Sequence[Any],
    workload: Workload,
    how: Options,
    tables: list[jax.Array] | None = None,
) -> Runner:
    """For `step(tables, state, batch, cotangent) -> output, tables, state`."""
    arrays = make_tables(workload, how) if tables is None else tables
    state = init(arrays)
    cotangent = jnp.asarray(workload.cotangent(), how.dtype)
    if how.scanned:
        step, batches = _scanned(step), [_stacked(batches)]
    compiled = jax.jit(step, donate_argnums=(0, 1))

    def call(i: int) -> None:
        nonlocal arrays, state
        output, arrays, state = compiled(arrays, state, batches[i % len(batches)], cotangent)
        jax.block_until_ready((output, *arrays[-1:]))

    return Runner(
        call,
        lambda _: np.asarray(arrays[-1][sample_rows(workload)], np.float32),
        repeats=REPEATS if how.scanned else 1,
    )


def gradient_runner(
    function: Callable[..., Any], batches: Sequence[Any], workload: Workload, how: Options
) -> Runner:
    """For the output and dense gradient of `function(tables, batch)`."""
    tables = make_tables(workload, how)
    cotangent = jnp.asarray(workload.cotangent(), how.dtype)

    @jax.jit
    def both(tables: Any, batch: Any, cotangent: jax.Array) -> Any:
        output, pullback = jax.vjp(lambda tables: function(tables, batch), tables)
        return output, pullback(cotangent)[0]

    return Runner(
        lambda i: jax.block_until_ready(both(tables, batches[i % len(batches)], cotangent)),
        lambda result: np.asarray(result[1][-1][sample_rows(workload)], np.float32),
    )
