"""train_recommender.py's `--store`: the same model, on raw ids, with its tables on disk."""

import itertools
import math
import os
import zlib
from pathlib import Path
from typing import Any

import jax
import movielens
import numpy as np
import optax
from recommender import BATCH, DENSE, DIM, SPARSE, epochs_of, init_layers, loss_of
from tqdm import tqdm

import jax_tbe as tbe

TABLES = [tbe.ssd.Table(DIM, init_scale=0.035)] * 3  # Users, items, genres.


class OtherRunError(Exception):
    """The directory was trained on other data."""


def make_bags(data: movielens.Ratings, examples: np.ndarray) -> tbe.Bags:
    items = data.items[examples]
    genres = data.genres[items]
    raw = data.user_ids[data.users[examples]], data.item_ids[items], genres
    # Every 64-bit value is a key, so padding needs lengths.
    lengths = [None, None, np.sum(genres >= 0, axis=1)]
    return tbe.Bags.from_padded([tbe.ssd.keys(ids) for ids in raw], lengths=lengths)


def commit(store: tbe.ssd.Store, dense: Any, run: int) -> None:
    """The dense state goes first, so whichever commit a crash leaves has its file."""
    path = store.path / f"dense-{store.step}.npz"
    with path.open("wb") as file:
        np.savez(file, *jax.tree.leaves(dense), run=run)
        file.flush()
        os.fsync(file.fileno())
    store.commit()
    for old in set(store.path.glob("dense-*.npz")) - {path}:
        old.unlink()


def resume(store: tbe.ssd.Store, like: Any, run: int) -> Any:
    with np.load(store.path / f"dense-{store.step}.npz") as saved:
        if saved["run"] != run:
            raise OtherRunError(f"--store: {store.path} was trained on other ratings")
        print(f"resuming at step {store.step}")
        tree: Any = jax.tree.structure(like)
        return tree.unflatten(saved[f"arr_{i}"] for i in range(tree.num_leaves))


def train(
    path: Path, data: movielens.Ratings, examples: np.ndarray, epochs: int, seed: int
) -> tuple[dict[str, jax.Array], list[tbe.PrunedTable]]:
    """Commits after each epoch. Returns the dense layers, and the tables as a server takes them."""
    with tbe.ssd.Store(path, TABLES, optimizer=SPARSE, seed=seed) as store:

        @jax.jit
        def step(dense: Any, bags: tbe.Bags, liked: jax.Array) -> tuple[Any, jax.Array]:
            layers, state = dense
            pooled, pullback = store.sparse_vjp(bags, pooling="mean")
            loss, (d_layers, d_pooled) = jax.value_and_grad(loss_of, (0, 1))(layers, pooled, liked)
            store.apply(pullback(d_pooled))
            updates, state = DENSE.update(d_layers, state)
            return (optax.apply_updates(layers, updates), state), loss

        layers = init_layers(seed)
        dense = layers, DENSE.init(layers)
        run = zlib.crc32(data.liked.tobytes())
        if store.step:
            dense = resume(store, dense, run)
        steps = math.ceil(len(examples) / BATCH)
        done = store.step // steps
        total = max(epochs, done) * steps
        with tqdm(total=total, initial=store.step, unit="step", desc="training") as progress:
            for batches in itertools.islice(epochs_of(examples, epochs, seed), done, None):
                losses = []
                for batch in batches:
                    liked = data.liked[batch].astype(np.float32)
                    dense, loss = step(dense, make_bags(data, batch), liked)
                    losses.append(loss)
                    progress.update()
                commit(store, dense, run)
                progress.set_postfix(loss=f"{np.mean(jax.device_get(losses)):.4f}")
        print(f"{store.stats().rows:,} rows in {store.path}")
        return dense[0], [view.to_table() for view in store.view()]
