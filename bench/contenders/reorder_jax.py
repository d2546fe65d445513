"""Reordering and the jagged operations in plain `jax.numpy`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench.contenders.jax_runners import is_mostly_dispatch
from bench.harness import Runner
from bench.reorder_cases import BATCHES, Ads, Jagged, joined
from bench.workloads import REPEATS


def runner(function: Callable[..., Any], case: Ads | Jagged) -> Runner:
    """For `function(*case.arguments(batch))`, which returns an array or a tuple of them."""
    jax.config.update("jax_enable_x64", case.dtype == "int64")
    batches = [jax.tree.map(jnp.copy, case.arguments(batch)) for batch in range(BATCHES)]
    compiled = jax.jit(function)
    single = Runner(lambda i: _wait(compiled(*batches[i % BATCHES])), _sample)
    if not is_mostly_dispatch(single):
        return single

    @jax.jit
    def repeated(batches: list[Any]) -> Any:
        """Each turn takes the next batch in place and overwrites the result. The last takes 0."""
        turns = [functools.partial(function, *batch) for batch in batches]
        return jax.lax.fori_loop(
            1, REPEATS, lambda i, _: jax.lax.switch((REPEATS - 1 - i) % BATCHES, turns), turns[0]()
        )

    return Runner(lambda _: _wait(repeated(batches)), _sample, repeats=REPEATS)


def _wait(results: Any) -> Any:
    """Microseconds quicker than `jax.block_until_ready`."""
    for array in results if isinstance(results, tuple) else (results,):
        array.block_until_ready()
    return results


def _sample(results: Any) -> np.ndarray:
    return joined(tuple(jax.tree.leaves(results)))


def _runs(starts: jax.Array, offsets: jax.Array, size: int) -> jax.Array:
    """Positions that count up from `starts[i]` between `offsets[i]` and `offsets[i + 1]`."""
    shifts = jnp.repeat(starts - offsets[:-1], jnp.diff(offsets), total_repeat_length=size)
    return shifts + jnp.arange(size, dtype=jnp.int32)


def ads(case: Ads) -> Runner:
    features = jnp.arange(case.features, dtype=jnp.int32)[:, None]

    def lengths(values: jax.Array, batch_offsets: jax.Array) -> jax.Array:
        counts = jnp.diff(batch_offsets)
        if case.broadcast:
            by_feature = values.reshape(-1, case.features).T
            return jnp.repeat(by_feature, counts, 1, total_repeat_length=case.num_ads).ravel()
        first = _runs(batch_offsets[:-1] * case.features, batch_offsets, case.num_ads)
        strides = jnp.repeat(counts, counts, total_repeat_length=case.num_ads)
        return values[first + features * strides].ravel()

    def indices(
        offsets: jax.Array, values: jax.Array, reordered: jax.Array, batch_offsets: jax.Array
    ) -> jax.Array:
        if case.broadcast:
            return values[_runs(lengths(offsets[:-1], batch_offsets), reordered, case.size)]
        # A request's ids for one feature move as one run.
        first = batch_offsets[:-1]
        starts = offsets[first * case.features + features * jnp.diff(batch_offsets)]
        targets = jnp.append(reordered[features * case.num_ads + first], reordered[-1])
        return values[_runs(starts.ravel(), targets, case.size)]

    return runner(lengths if case.operation == "lengths" else indices, case)


def jagged(case: Jagged) -> Runner:
    def to_padded(rows: jax.Array, offsets: jax.Array) -> jax.Array:
        positions = offsets[:-1, None] + jnp.arange(case.width, dtype=jnp.int32)
        positions = jnp.where(positions < offsets[1:, None], positions, len(rows))
        return rows.at[positions].get(mode="fill", fill_value=0)

    def to_jagged(padded: jax.Array, offsets: jax.Array) -> jax.Array:
        starts = jnp.arange(case.batch, dtype=jnp.int32) * case.width
        return padded.reshape(-1, case.dim)[_runs(starts, offsets, case.size)]

    def select(ids: jax.Array, offsets: jax.Array) -> tuple[jax.Array, jax.Array]:
        chosen = jnp.array(case.chosen)
        lengths = jnp.diff(offsets).reshape(-1, case.batch)[chosen].ravel()
        selected = jnp.cumulative_sum(lengths, dtype=jnp.int32, include_initial=True)
        positions = _runs(offsets[chosen * case.batch], selected[:: case.batch], case.size)
        return ids[positions], selected

    functions = {"to_padded": to_padded, "to_jagged": to_jagged, "select": select}
    return runner(functions[case.operation], case)
