"""Times a training step of the Flax module beside the same step on the functional API.

The dense model is one small hidden layer, so that any cost of the module shows. "nnx.jit" is the
module's step compiled by `nnx.jit` with donation, in place of `jit_step`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jax_tbe as tbe
import jax_tbe.nnx as tnx
from bench import workloads
from bench.harness import OURS, Runner
from bench.report import Report, run_program
from bench.workloads import Workload

SPARSE, DENSE = tbe.optim.rowwise_adagrad(0.01, eps=0.1), optax.adam(1e-3)


class Model(nnx.Module):
    def __init__(self, workload: Workload) -> None:
        self.embed = tnx.Embeddings({f"t{t}": workload.table(t) for t in range(workload.tables)})
        self.hidden = nnx.Linear(workload.tables * workload.dim, 8, rngs=nnx.Rngs(0))


def _loss(kernel: Any, bias: Any, pooled: jax.Array) -> jax.Array:
    return jnp.mean(jnp.tanh(pooled @ kernel + bias) ** 2)


def _model_step(model: Model, optimizer: tnx.Optimizer, bags: tbe.Bags) -> jax.Array:
    def loss(model: Any) -> jax.Array:
        pooled = jnp.concatenate(list(model.embed(bags).values()), axis=1)
        return _loss(model.hidden.kernel[...], model.hidden.bias[...], pooled)

    value, grads = tnx.value_and_grad(loss)(model)
    optimizer.update(model, grads)
    return value


def _runner(workload: Workload, step: Callable[[tbe.Bags], jax.Array]) -> Runner:
    bags = [tbe.Bags(*batch, batch_size=workload.batch) for batch in workload.batches]
    # The sample is a second step's loss, which shows that the first one trained alike.
    return Runner(
        lambda i: step(bags[i % len(bags)]).block_until_ready(), lambda _: np.asarray(step(bags[0]))
    )


def module(workload: Workload) -> Runner:
    model = Model(workload)
    return _runner(workload, tnx.jit_step(_model_step, model, tnx.Optimizer(model, DENSE, SPARSE)))


def nnx_jit(workload: Workload) -> Runner:
    model, step = Model(workload), nnx.jit(_model_step, donate_argnums=(0, 1))
    return _runner(workload, functools.partial(step, model, tnx.Optimizer(model, DENSE, SPARSE)))


def functional(workload: Workload) -> Runner:
    model: Any = Model(workload)
    tables, layer = (
        model.embed.tables.get_value(),
        (model.hidden.kernel[...], model.hidden.bias[...]),
    )
    carry = tables, SPARSE.init(tables), layer, DENSE.init(layer)

    @functools.partial(jax.jit, donate_argnums=0)
    def compiled(carry: Any, bags: tbe.Bags) -> Any:
        tables, state, layer, dense_state = carry
        pooled, pullback = tbe.sparse_vjp(tables, bags)
        value, (*d_layer, d_pooled) = jax.value_and_grad(_loss, (0, 1, 2))(*layer, pooled)
        tables, state = SPARSE.apply(pullback(d_pooled), state, tables)
        updates, dense_state = DENSE.update(tuple(d_layer), dense_state)
        return (tables, state, optax.apply_updates(layer, updates), dense_state), value

    def step(bags: tbe.Bags) -> jax.Array:
        nonlocal carry
        carry, value = compiled(carry, bags)
        return value

    return _runner(workload, step)


def main(names: list[str]) -> None:
    functions = {OURS: "module", "functional": "functional", "nnx.jit": "nnx_jit"}
    contenders = {name: f"bench.flax_step:{function}" for name, function in functions.items()}
    report = Report("Flax training step, rowwise_adagrad", contenders, keep_workers=True)
    for workload in workloads.select(names):
        moved = workload.least_bytes(12 * workload.dim + 8, 2)
        report.run(workload.name, (workload,), moved, 1e-3)
    report.finish()


if __name__ == "__main__":
    chosen = workloads.define_flag()
    run_program(lambda _: main(chosen.value))
