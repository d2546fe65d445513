"""Times the whole training step of examples/dlrm.py beside the same model on `nnx.Embed`.

Both start from the same tables and use Adagrad for them. Both steps are compiled by `jit_step`, so
both are in place and have the same Python around them.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from absl import flags
from flax import nnx

import jax_tbe.nnx as tnx
from bench.harness import OURS, Runner
from bench.report import Report, run_program
from bench.workloads import BATCHES

sys.path.append(str(Path(__file__).parent.parent / "examples"))

import criteo
import dlrm


class Embeds(nnx.Module):
    def __init__(self, tables: dict[str, Any]) -> None:
        def embed(table: Any) -> nnx.Embed:
            rows, dim = table.shape
            return nnx.Embed(rows, dim, embedding_init=lambda *_: table, rngs=nnx.Rngs(0))

        self.embeds = nnx.Dict({name: embed(table) for name, table in tables.items()})

    def __call__(self, ids: dict[str, jax.Array]) -> dict[str, jax.Array]:
        return {name: self.embeds[name](own) for name, own in ids.items()}


def _model(rows: int, dim: int) -> Any:
    rngs = nnx.Rngs(0)
    return dlrm.DLRM(dlrm.embeddings(rows, dim, rngs), dim, rngs)


def _runner(rows: int, batch: int, step: Callable[[dlrm.Batch], jax.Array]) -> Runner:
    data = criteo.generate(rows, BATCHES * batch, seed=0)
    parts = np.arange(BATCHES * batch).reshape(BATCHES, batch)
    batches = jax.device_put([dlrm.batch_of(data, part) for part in parts])
    # The sample is a second step's loss, which shows that the first one trained alike.
    return Runner(
        lambda i: step(batches[i % BATCHES]).block_until_ready(),
        lambda _: np.asarray(step(batches[0])),
    )


def ours(rows: int, dim: int, batch: int) -> Runner:
    model = _model(rows, dim)
    optimizer = tnx.Optimizer(model, dlrm.DENSE, dlrm.SPARSE)
    return _runner(rows, batch, tnx.jit_step(dlrm.train_step, model, optimizer))


def embed(rows: int, dim: int, batch: int) -> Runner:
    def step(model: Any, tables: Any, layers: Any, batch: dlrm.Batch) -> jax.Array:
        loss, grads = nnx.value_and_grad(dlrm.loss_of)(model, batch)
        tables.update(model, grads)
        layers.update(model, grads)
        return loss

    model, is_table = _model(rows, dim), nnx.PathContains("embedding")
    model.embed = Embeds(model.embed.by_name())
    # Optax has its eps under the root.
    adagrad = optax.adagrad(dlrm.TABLE_RATE, 0.0, eps=dlrm.TABLE_EPS**2)
    tables = nnx.Optimizer(model, adagrad, wrt=is_table)
    layers = nnx.Optimizer(model, dlrm.DENSE, wrt=nnx.Not(is_table))
    return _runner(rows, batch, tnx.jit_step(step, model, tables, layers))


def main(all_rows: list[int], dim: int, batch: int) -> None:
    contenders = {OURS: "bench.flax_dlrm:ours", "nnx.Embed": "bench.flax_dlrm:embed"}
    report = Report(f"DLRM step, dim {dim}, batch {batch}", contenders, keep_workers=True)
    for rows in all_rows:
        moved = len(criteo.CATEGORIES) * batch * dim * 4 * 7  # If every id is distinct.
        report.run(f"26 x {rows:,} rows", (rows, dim, batch), moved, 1e-2)
    report.finish()


if __name__ == "__main__":
    ROWS = flags.DEFINE_multi_integer("rows", [1000, 100_000, 1_000_000], "Of each table.", 2)
    DIM = flags.DEFINE_integer("dim", 16, "Of each table.", 1)
    BATCH = flags.DEFINE_integer("batch", 512, "Examples a step.", 1)
    run_program(lambda _: main(ROWS.value, DIM.value, BATCH.value))
