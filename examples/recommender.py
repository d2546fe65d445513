"""The recommender of train_recommender.py, apart from where its tables live."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd

import jax_tbe as tbe

DIM = 32  # Of each table. Column 0 is a bias.
HIDDEN = 64
BATCH = 512
PENALTY = 0.04  # On the squared norm of the rows that an example reads.

# A large eps keeps a film with one or two ratings from taking full-sized steps.
SPARSE = tbe.optim.adagrad(learning_rate=0.2, eps=4 / BATCH)
DENSE = optax.adam(learning_rate=1e-4)


def init_layers(seed: int) -> dict[str, jax.Array]:
    layer_key = jax.random.split(jax.random.key(seed), 4)[3]
    return {
        "hidden": jax.random.normal(layer_key, (3 * DIM, HIDDEN)) / math.sqrt(3 * DIM),
        "output": jnp.zeros(HIDDEN),
        "bias": jnp.zeros(()),
    }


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


def epochs_of(examples: np.ndarray, epochs: int, seed: int) -> Iterator[np.ndarray]:
    """Each epoch's `[steps, BATCH]` examples. The last batch is filled from the first."""
    rng, steps = np.random.default_rng([seed, 1]), math.ceil(len(examples) / BATCH)
    return (np.resize(rng.permutation(examples), (steps, BATCH)) for _ in range(epochs))


def auc(predict: Callable[[np.ndarray], Any], examples: np.ndarray, liked: np.ndarray) -> float:
    """The chance that a liked film scores above one that is not."""
    batches = np.array_split(examples, math.ceil(len(examples) / 65536))
    ranks = pd.Series(np.concatenate([predict(batch) for batch in batches])).rank().to_numpy()
    liked = liked[examples]
    return float((ranks[liked].mean() - (liked.sum() + 1) / 2) / (~liked).sum())
