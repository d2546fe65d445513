"""Trains a DLRM (Naumov et al., 2019) in Flax, to predict clicks on Criteo-format data.

The 26 tables are updated sparsely and in place, and the dense layers by Optax. With --checkpoints,
a run that was stopped goes on from its last checkpoint, and ends with the same bits.
"""

import argparse
import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import criteo
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jax_tbe as tbe
import jax_tbe.nnx as tnx
from jax_tbe.checkpoint import Checkpoints

TABLE_RATE, TABLE_EPS = 0.05, 1e-3
SPARSE = tbe.optim.adagrad(learning_rate=TABLE_RATE, eps=TABLE_EPS)
DENSE = optax.adam(learning_rate=2e-3)
TABLE_INIT = jax.nn.initializers.normal(0.02)


class Batch(NamedTuple):
    counts: Any  # [batch, 13]
    ids: Any  # [26, batch]
    clicked: Any  # [batch]


def mlp(sizes: list[int], rngs: nnx.Rngs) -> nnx.Sequential:
    linears = [nnx.Linear(a, b, rngs=rngs) for a, b in itertools.pairwise(sizes)]
    return nnx.Sequential(*[layer for linear in linears for layer in (linear, nnx.relu)])


def embeddings(rows: int, dim: int, rngs: nnx.Rngs) -> tnx.Embeddings:
    table = tnx.Table(rows, dim, init=TABLE_INIT)
    return tnx.Embeddings(dict.fromkeys(criteo.CATEGORIES, table), rngs=rngs)


class DLRM(nnx.Module):
    def __init__(self, embed: Callable[[Any], Any], dim: int, rngs: nnx.Rngs) -> None:
        vectors = len(criteo.CATEGORIES) + 1
        self.embed = embed
        self.bottom = mlp([len(criteo.COUNTS), 64, dim], rngs)
        self.top = mlp([dim + vectors * (vectors - 1) // 2, 128, 64], rngs)
        self.output = nnx.Linear(64, 1, rngs=rngs)

    def __call__(self, batch: Batch) -> jax.Array:
        """The logit of a click."""
        dense = self.bottom(batch.counts)
        pooled = self.embed(dict(zip(criteo.CATEGORIES, batch.ids, strict=True)))
        vectors = jnp.concatenate([*pooled.values(), dense], axis=1)
        vectors = vectors.reshape(len(dense), len(pooled) + 1, -1)
        products = jnp.einsum("bid,bjd->bij", vectors, vectors).reshape(len(dense), -1)
        pairs = products[:, np.flatnonzero(np.tri(vectors.shape[1], k=-1))]
        return self.output(self.top(jnp.concatenate([dense, pairs], axis=1)))[:, 0]


def loss_of(model: DLRM, batch: Batch) -> jax.Array:
    return optax.sigmoid_binary_cross_entropy(model(batch), batch.clicked).mean()


def train_step(model: DLRM, optimizer: tnx.Optimizer, batch: Batch) -> jax.Array:
    loss, grads = tnx.value_and_grad(loss_of)(model, batch)
    optimizer.update(model, grads)
    return loss


def batch_of(data: criteo.Clicks, examples: np.ndarray) -> Batch:
    return Batch(data.counts[examples], data.ids[examples].T, data.clicked[examples])


def auc(scores: np.ndarray, clicked: np.ndarray) -> float:
    """The chance that a click scores above an example with none."""
    others = np.sort(scores[clicked == 0])
    below = sum(np.searchsorted(others, scores[clicked == 1], side) for side in ("left", "right"))
    return float(np.mean(below) / 2 / len(others))


def train(data: criteo.Clicks, examples: int, args: argparse.Namespace) -> DLRM:
    """Trains on the first `examples` of `data`."""
    rngs = nnx.Rngs(args.seed)
    model = DLRM(embeddings(args.rows, args.dim, rngs), args.dim, rngs)
    optimizer, start = tnx.Optimizer(model, DENSE, SPARSE), 0
    checkpoints = Checkpoints(args.checkpoints) if args.checkpoints else None
    if checkpoints:
        (model, optimizer), start = checkpoints.resume((model, optimizer), donate=True)
        print(f"resuming after step {start}" if start else "no checkpoint yet", flush=True)
    step = tnx.jit_step(train_step, model, optimizer)
    order = np.random.default_rng(args.seed).permutation(examples)
    last, losses = args.steps or -(-examples // args.batch), []
    for number in range(start + 1, last + 1):
        # A step's examples depend only on its number, so resuming needs no other state.
        places = np.arange((number - 1) * args.batch, number * args.batch)
        losses.append(step(batch_of(data, order[places % examples])))
        if number % args.every == 0 or number == last:
            tbe.check()
            if checkpoints:
                checkpoints.save(number, (model, optimizer))
            print(f"step {number}: loss {np.mean(jax.device_get(losses)):.4f}", flush=True)
            losses.clear()
    return model


def at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) < 2**31 - 1:
            raise argparse.ArgumentTypeError(f"expected a whole number from {least}, got {text!r}")
        return int(text)

    return number


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, default = parser.add_argument, " (default: %(default)s)"
    add("--data", type=Path, help="a Criteo file, which may be .gz (default: generate)")
    add("--examples", type=at_least(10), help="to use (default: all, or generate 500,000)")
    add("--rows", type=at_least(2), default=100_000, help="of each table" + default)
    add("--dim", type=at_least(1), default=16, help="of each table" + default)
    add("--batch", type=at_least(1), default=512, help="examples a step" + default)
    add("--steps", type=at_least(1), help="in all, resumed ones included (default: one epoch)")
    add("--checkpoints", type=Path, help="a directory to save to and resume from")
    add("--every", type=at_least(1), default=200, help="steps between checkpoints" + default)
    add("--seed", type=at_least(0), default=0, help="of the model and the order" + default)
    args = parser.parse_args()
    try:
        if args.data:
            data = criteo.read(args.data, args.rows, args.examples)
        else:
            data = criteo.generate(args.rows, args.examples or 500_000, args.seed)
        total = len(data.clicked)
        held_out = np.arange(total - total // 10, total)  # Criteo's files are in order of time.
        if len(np.unique(data.clicked[held_out])) < 2:
            raise criteo.DataError(
                f"expected both labels in the last tenth of the {total} examples, which is held out"
            )
        print(f"{total:,} examples, {data.clicked.mean():.1%} clicked")
        model = train(data, total - len(held_out), args)
    except (criteo.DataError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    predict = nnx.jit(DLRM.__call__)
    batches = np.split(held_out, range(8192, len(held_out), 8192))
    scores = np.concatenate([predict(model, batch_of(data, batch)) for batch in batches])
    print(f"held-out AUC {auc(scores, data.clicked[held_out]):.4f}")


if __name__ == "__main__":
    main()
