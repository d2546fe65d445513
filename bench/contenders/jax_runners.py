"""Turns a JAX function into a `Runner`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench.harness import Runner
from bench.options import Options, sample_rows
from bench.workloads import Workload


def make_tables(workload: Workload, how: Options) -> list[jax.Array]:
    # The copy gives the table a buffer of XLA's own, as a model's would have.
    return [jnp.copy(jnp.asarray(workload.table(t), how.dtype)) for t in range(workload.tables)]


def lookup_runner(function: Callable[..., Any], tables: Any, batches: Sequence[Any]) -> Runner:
    """For `function(tables, batch) -> output`."""
    compiled = jax.jit(function)
    return Runner(
        lambda i: compiled(tables, batches[i % len(batches)]).block_until_ready(),
        lambda output: np.asarray(output[:256], np.float32),
    )


def step_runner(
    step: Callable[..., Any],
    init: Callable[[list[jax.Array]], Any],
    batches: Sequence[Any],
    workload: Workload,
    how: Options,
) -> Runner:
    """For `step(tables, state, batch, cotangent) -> output, tables, state`."""
    tables = make_tables(workload, how)
    state = init(tables)
    cotangent = jnp.asarray(workload.cotangent(), how.dtype)
    compiled = jax.jit(step, donate_argnums=(0, 1))

    def call(i: int) -> None:
        nonlocal tables, state
        output, tables, state = compiled(tables, state, batches[i % len(batches)], cotangent)
        jax.block_until_ready((output, tables[-1]))

    return Runner(call, lambda _: np.asarray(tables[-1][sample_rows(workload)], np.float32))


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
