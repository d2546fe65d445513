"""`take` and `segment_sum`, with sparse updates written by hand."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bench import seeded
from bench.contenders import jax_runners
from bench.harness import Refused, Runner
from bench.options import EPS, LEARNING_RATE, Options
from bench.serving import Serving
from bench.workloads import Workload


class Feature(NamedTuple):
    ids: jax.Array
    bags: jax.Array  # Each id's bag. Padding points past the last.
    weights: jax.Array | None


def features_of(workload: Workload | Serving, pooling: str) -> list[list[Feature]]:
    if pooling not in ("sum", "none"):
        raise Refused("only sum pooling is written out here")
    split = [
        [b.feature(t, workload.batch) for t in range(workload.tables)] for b in workload.batches
    ]
    widths = np.max([[len(feature.ids) for feature in batch] for batch in split], axis=0)

    def pad(values: np.ndarray, width: int, fill: int) -> jax.Array:
        return jnp.asarray(np.pad(values, (0, width - len(values)), constant_values=fill))

    return [
        [
            Feature(
                pad(ids, width, workload.rows),
                pad(np.repeat(np.arange(workload.batch), np.diff(offsets)), width, workload.batch),
                None if weights is None else pad(weights, width, 0),
            )
            for (ids, offsets, weights), width in zip(batch, widths, strict=True)
        ]
        for batch in split
    ]


def pool(
    workload: Workload | Serving, dtype: str, rows: list[jax.Array], features: list[Feature]
) -> jax.Array:
    if not workload.pooled:
        return jnp.concatenate(rows).astype(dtype)
    sums = [
        jax.ops.segment_sum(
            x if f.weights is None else x * f.weights[:, None], f.bags, workload.batch, True
        )
        for x, f in zip(rows, features, strict=True)
    ]
    return jnp.concatenate(sums, axis=1).astype(dtype)


def _take(tables: list[jax.Array], features: list[Feature]) -> list[jax.Array]:
    pairs = zip(tables, features, strict=True)
    return [jnp.take(table, f.ids, axis=0, mode="clip").astype(jnp.float32) for table, f in pairs]


def _lookup(workload: Workload, how: Options, tables: Any, features: list[Feature]) -> jax.Array:
    return pool(workload, how.dtype, _take(tables, features), features)


def lookup(workload: Workload, how: Options) -> Runner:
    function, batches = (
        functools.partial(_lookup, workload, how),
        features_of(workload, how.pooling),
    )
    return jax_runners.lookup_runner(function, jax_runners.make_tables(workload, how), batches)


def dense_gradient(workload: Workload, how: Options) -> Runner:
    function = functools.partial(_lookup, workload, how)
    return jax_runners.gradient_runner(function, features_of(workload, how.pooling), workload, how)


def _update(
    optimizer: str, table: jax.Array, slots: Any, count: jax.Array, ids: jax.Array, grad: jax.Array
) -> tuple[jax.Array, Any]:
    if optimizer != "sgd":  # The others are not linear, so they need each row's summed gradient.
        ids, places = jnp.unique(ids, return_inverse=True, size=len(ids), fill_value=len(table))
        grad = jax.ops.segment_sum(grad, places, len(ids))
    rows = [slot[ids] for slot in slots]
    if optimizer == "adam":
        rows = [0.9 * rows[0] + 0.1 * grad, 0.999 * rows[1] + 0.001 * grad**2]
        grad = rows[0] / (1 - 0.9**count) / (jnp.sqrt(rows[1] / (1 - 0.999**count)) + EPS)
    elif optimizer != "sgd":
        rows = [rows[0] + (grad**2 if optimizer == "adagrad" else (grad**2).mean(1, keepdims=True))]
        grad = grad / (jnp.sqrt(rows[0]) + EPS)
    slots = [slot.at[ids].set(row, mode="drop") for slot, row in zip(slots, rows, strict=True)]
    return table.at[ids].add((-LEARNING_RATE * grad).astype(table.dtype), mode="drop"), slots


def step(workload: Workload, how: Options) -> Runner:
    dim = workload.dim
    widths = {"sgd": [], "adagrad": [dim], "rowwise_adagrad": [1], "adam": [dim, dim]}[
        how.optimizer
    ]

    def init(tables: list[jax.Array]) -> Any:
        return jnp.int32(0), [[jnp.zeros((workload.rows, w)) for w in widths] for _ in tables]

    def one_step(tables: Any, state: Any, features: list[Feature], cotangent: jax.Array) -> Any:
        count = state[0] + 1
        output, pullback = jax.vjp(
            lambda rows: pool(workload, how.dtype, rows, features), _take(tables, features)
        )
        # As in a model, the gradient depends on the lookup. Otherwise XLA copies the tables.
        grads = pullback(cotangent + 0 * output)[0]
        updated = [
            _update(how.optimizer, table, slots, count, feature.ids, grad)
            for table, slots, feature, grad in zip(tables, state[1], features, grads, strict=True)
        ]
        return output, [table for table, _ in updated], (count, [slots for _, slots in updated])

    return jax_runners.step_runner(
        one_step, init, features_of(workload, how.pooling), workload, how
    )


def _decode(table: seeded.Table, arrays: list[jax.Array], ids: jax.Array) -> jax.Array:
    codes, scale, bias = (jnp.take(array, ids, axis=0, mode="clip") for array in arrays)
    if table.format in seeded.INTEGERS and table.bits < 8:
        shifts = np.arange(0, 8, table.bits, dtype=np.uint8)[None, None]
        codes = (codes[:, :, None] >> shifts & 2**table.bits - 1).reshape(len(ids), -1)
    values = codes[:, : table.dim].astype(jnp.float32)
    if table.format in seeded.QUANTIZED:
        values *= scale.astype(jnp.float32)
    return values + bias.astype(jnp.float32) if table.format in seeded.INTEGERS else values


def serve(case: Serving) -> Runner:
    def function(tables: list[list[jax.Array]], features: list[Feature]) -> jax.Array:
        rows = [_decode(t, x, f.ids) for t, x, f in zip(case.stored, tables, features, strict=True)]
        return pool(case, case.out_dtype, rows, features)

    batches = features_of(case, case.pooling)
    tables = [[jnp.copy(table.tile(part)) for part in table.block] for table in case.stored]
    return jax_runners.serving_runner(function, tables, batches)
