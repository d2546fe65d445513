"""Trains a small recommender: sparse embedding tables under jax_tbe, dense layers under Optax.

It predicts whether a user rates a film 4 or more, from the user, the film and the film's genres.
"""

import argparse
import functools
import math
import sys
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import movielens
import numpy as np
import optax
import pandas as pd
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tqdm import tqdm

import jax_tbe as tbe
from jax_tbe import sharding

DIM = 32  # Of each table. Column 0 is a bias.
HIDDEN = 64
BATCH = 512
MOST_DEVICES = 64  # Each virtual device takes a thread.
PENALTY = 0.04  # On the squared norm of the rows that an example reads.

# A large eps keeps a film with one or two ratings from taking full-sized steps.
SPARSE = tbe.optim.adagrad(learning_rate=0.2, eps=4 / BATCH)
DENSE = optax.adam(learning_rate=1e-4)


class Model(NamedTuple):
    tables: Any  # Users, items, genres: a list, or ShardedTables.
    layers: dict[str, jax.Array]


def init_model(data: movielens.Ratings, seed: int) -> Model:
    *keys, layer_key = jax.random.split(jax.random.key(seed), 4)
    rows = [max(int(ids.max()), 0) + 1 for ids in (data.users, data.items, data.genres)]
    tables = [0.02 * jax.random.normal(k, (n, DIM)) for k, n in zip(keys, rows, strict=True)]
    layers = {
        "hidden": jax.random.normal(layer_key, (3 * DIM, HIDDEN)) / math.sqrt(3 * DIM),
        "output": jnp.zeros(HIDDEN),
        "bias": jnp.zeros(()),
    }
    return Model(tables, layers)


def shard(model: Model, data: movielens.Ratings, mesh: Mesh) -> Model:
    """Spreads the tables and replicates the layers. The lookup then splits the batch by itself."""
    lengths = [1, 1, float(np.mean(np.sum(data.genres >= 0, axis=1)))]
    plan = sharding.plan(
        model.tables, mesh, batch_size=BATCH, bag_lengths=lengths, optimizer=SPARSE
    )
    print(plan)
    layers = jax.device_put(model.layers, NamedSharding(mesh, PartitionSpec()))
    return Model(plan.place(model.tables), layers)


def make_bags(data: movielens.Ratings, examples: np.ndarray) -> tbe.Bags:
    items = data.items[examples]
    return tbe.Bags.from_padded([data.users[examples], items, data.genres[items]])


def score(layers: dict[str, jax.Array], pooled: jax.Array) -> jax.Array:
    """Logits, from the lookup's [batch, 3 * DIM] output."""
    user, item, genres = jnp.split(pooled, 3, axis=1)
    film = item + genres
    match = user[:, 0] + film[:, 0] + jnp.sum(user[:, 1:] * film[:, 1:], axis=1)
    return match + jax.nn.relu(pooled @ layers["hidden"]) @ layers["output"] + layers["bias"]


def loss_of(layers: dict[str, jax.Array], pooled: jax.Array, liked: jax.Array) -> jax.Array:
    errors = optax.sigmoid_binary_cross_entropy(score(layers, pooled), liked)
    factors = pooled.reshape(-1, 3, DIM)[:, :, 1:]
    return jnp.mean(errors + PENALTY * jnp.sum(factors**2, axis=(1, 2)))


# Donating the model and the state lets the tables be updated in place.
@functools.partial(jax.jit, donate_argnums=(0, 1))
def step(
    model: Model, state: Any, bags: tbe.Bags, liked: jax.Array
) -> tuple[Model, Any, jax.Array]:
    pooled, pullback = tbe.sparse_vjp(model.tables, bags, pooling="mean")
    loss, (d_layers, d_pooled) = jax.value_and_grad(loss_of, (0, 1))(model.layers, pooled, liked)
    tables, sparse_state = SPARSE.apply(pullback(d_pooled), state[0], model.tables)
    updates, dense_state = DENSE.update(d_layers, state[1])
    layers = optax.apply_updates(model.layers, updates)
    return Model(tables, layers), (sparse_state, dense_state), loss


@jax.jit
def predict(model: Model, bags: tbe.Bags) -> jax.Array:
    return score(model.layers, tbe.lookup(model.tables, bags, pooling="mean"))


def train(
    model: Model, data: movielens.Ratings, examples: np.ndarray, epochs: int, seed: int
) -> Model:
    state = SPARSE.init(model.tables), DENSE.init(model.layers)
    rng = np.random.default_rng([seed, 1])
    steps = math.ceil(len(examples) / BATCH)
    with tqdm(total=epochs * steps, unit="step", desc="training") as progress:
        for _ in range(epochs):
            losses = []
            # The last batch is filled from the first, so that all have one shape.
            for batch in np.resize(rng.permutation(examples), (steps, BATCH)):
                liked = data.liked[batch].astype(np.float32)
                model, state, loss = step(model, state, make_bags(data, batch), liked)
                if isinstance(model.tables, sharding.ShardedTables):
                    # Virtual CPU devices deadlock if dispatch runs far ahead of them.
                    jax.block_until_ready((model, loss))
                losses.append(loss)
                progress.update()
            tbe.check()
            progress.set_postfix(loss=f"{np.mean(jax.device_get(losses)):.4f}")
    return model


def auc(model: Model, data: movielens.Ratings, examples: np.ndarray) -> float:
    """The chance that a liked film scores above one that is not."""
    batches = np.array_split(examples, math.ceil(len(examples) / 65536))
    scores = np.concatenate([predict(model, make_bags(data, batch)) for batch in batches])
    liked = data.liked[examples]
    ranks = pd.Series(scores).rank().to_numpy()
    return float((ranks[liked].mean() - (liked.sum() + 1) / 2) / (~liked).sum())


def quantize(tables: Any, format: Any) -> Any:
    if isinstance(tables, sharding.ShardedTables):
        return tables.quantize(format)
    return [tbe.quantize(table, format) for table in tables]


def report(name: str, model: Model, result: float) -> None:
    size = sum(array.nbytes for array in jax.tree.leaves(model.tables))
    print(f"{name} tables: {size:,} bytes, held-out AUC {result:.4f}")


def natural(text: str) -> int:
    if not text.isdigit() or int(text) >= 2**31:
        raise argparse.ArgumentTypeError(f"expected a whole number under 2**31, got {text!r}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ratings", type=Path, help="a MovieLens ratings.csv (default: generate)")
    parser.add_argument("--epochs", type=natural, default=8, help="default: %(default)s")
    parser.add_argument("--seed", type=natural, default=0, help="default: %(default)s")
    parser.add_argument(
        "--quantize", choices=["int8", "int4", "int2", "fp8"], help="then serve from such tables"
    )
    parser.add_argument(
        "--devices", type=natural, default=1, help="shard over this many (virtual ones on a CPU)"
    )
    args = parser.parse_args()
    if not 1 <= args.devices <= MOST_DEVICES:
        parser.error(f"argument --devices: expected 1 to {MOST_DEVICES}, got {args.devices}")
    jax.config.update("jax_num_cpu_devices", args.devices)
    if args.devices > jax.device_count():
        parser.error(f"argument --devices: expected at most the {jax.device_count()} that JAX sees")
    try:
        data = movielens.read(args.ratings) if args.ratings else movielens.generate(args.seed)
    except movielens.DataError as error:
        sys.exit(f"error: {error}")

    order = np.random.default_rng([args.seed, 0]).permutation(len(data.liked))
    held_out, examples = np.split(order, [len(order) // 10])
    if len(np.unique(data.liked[held_out])) < 2:
        sys.exit(
            "error: expected the held-out tenth to have ratings both under 4 and from 4 up, got "
            f"{data.liked[held_out].sum()} from 4 up among its {len(held_out)}"
        )
    print(f"{len(order):,} ratings, {data.users.max() + 1:,} users, {len(data.genres):,} films")
    model = init_model(data, args.seed)
    if args.devices > 1:
        model = shard(model, data, Mesh(jax.devices()[: args.devices], "devices"))
    model = train(model, data, examples, args.epochs, args.seed)
    result = auc(model, data, held_out)
    if args.quantize:
        report("float32", model, result)
        model = model._replace(tables=quantize(model.tables, args.quantize))
        result = auc(model, data, held_out)
        report(args.quantize, model, result)
    print(f"held-out AUC {result:.4f}")


if __name__ == "__main__":
    main()
