"""Seeded inputs, and comparisons with the oracle."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_tbe as tbe
from tests import oracle

ROOT = Path(__file__).parent.parent
DTYPES = ("float32", "bfloat16", "float16")
FORMATS = ("int8", "int4", "int2", "fp8")
POOLINGS = ("sum", "mean", "max", "none")
# Each name with settings that make every term of its formula matter.
_ADAM = {"b1": 0.8, "b2": 0.95, "eps": 1e-2, "weight_decay": 0.1}
OPTIMIZERS = [
    ("sgd", {}),
    ("adagrad", {"eps": 1e-2}),
    ("rowwise_adagrad", {"eps": 1e-2}),
    ("rowwise_adagrad", {"weight_decay": 0.2, "weight_decay_mode": "l2"}),
    ("rowwise_adagrad", {"weight_decay": 0.2, "max_norm": 2.0}),
    ("adam", _ADAM),
    ("partial_rowwise_adam", _ADAM),
    ("lamb", _ADAM),
    ("partial_rowwise_lamb", _ADAM),
    ("lars", {"weight_decay": 0.1, "trust_coefficient": 0.5, "momentum": 0.7}),
    ("ftrl", {"l1": 0.5, "l2": 0.3, "beta": 0.2}),
]
OPTIMIZER_NAMES = list(dict(OPTIMIZERS))


@dataclasses.dataclass
class Case:
    tables: list
    feature_tables: tuple
    sizes: tuple
    ids: np.ndarray
    offsets: np.ndarray
    weights: np.ndarray | None
    pooling: str

    @property
    def bags(self):
        return tbe.Bags(self.ids, self.offsets, self.weights, batch_size=self.sizes)

    @property
    def arrays(self):
        return [jnp.array(table) for table in self.tables]

    @property
    def options(self):
        return {"feature_tables": self.feature_tables, "pooling": self.pooling}

    def join(self, blocks):
        """The oracle's blocks in the form that the library uses."""
        return np.concatenate(blocks, 1) if len(set(map(len, blocks))) == 1 else tuple(blocks)

    def cotangents(self, seed=0, dtype="float32"):
        rng = np.random.default_rng(seed)
        return [rng.normal(size=x.shape).astype(jnp.dtype(dtype)) for x in oracle.lookup(self)]

    def sparse_grad(self, cotangents):
        return tbe.sparse_vjp(self.arrays, self.bags, **self.options)[1](self.join(cotangents))


def make(
    seed=0,
    *,
    dims=(5, 16),
    rows=23,
    dtypes=("float32",),
    feature_tables=None,
    batch=6,
    longest=5,
    pooling="sum",
    weighted=False,
    padding=0.15,
    capacity=None,
    id_dtype=np.int32,
):
    """Ragged bags with empty ones, repeated ids, padding, and rubbish past the last offset."""
    rng = np.random.default_rng(seed)
    dims = (dims[0],) * len(dims) if pooling == "none" else dims
    tables = [
        rng.normal(size=(rows + t, dim)).astype(jnp.dtype(dtypes[t % len(dtypes)]))
        for t, dim in enumerate(dims)
    ]
    feature_tables = feature_tables or tuple(range(len(dims)))
    sizes = batch if isinstance(batch, tuple) else (batch,) * len(feature_tables)
    lengths = rng.integers(0, longest + 1, sum(sizes))
    limits = np.repeat(np.repeat([len(tables[t]) for t in feature_tables], sizes), lengths)
    ids = np.where(rng.random(len(limits)) < padding, -1, rng.integers(0, limits))
    tail = 3 if capacity is None else capacity - len(ids)
    ids = np.concatenate([ids, rng.integers(-(2**31), 2**31, tail)]).astype(id_dtype)
    weights = None
    if weighted:
        weights = rng.normal(size=len(ids)).astype(np.float32)
        weights[(ids == -1) | (np.arange(len(ids)) >= len(limits))] = np.nan
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(id_dtype)
    return Case(tables, feature_tables, sizes, ids, offsets, weights, pooling)


def random_case(seed):
    """Every choice at random, for property tests."""
    rng = np.random.default_rng([seed, 1])
    tables, features = rng.integers(1, 5), rng.integers(1, 6)
    pooling = POOLINGS[seed % 4]
    sizes = rng.integers(0, 9, features) if rng.random() < 0.3 else [rng.integers(1, 20)] * features
    return make(
        seed,
        dims=tuple(rng.choice([1, 2, 3, 4, 7, 8, 12, 16, 31, 64, 100, 128, 260], tables).tolist()),
        rows=int(rng.choice([1, 4, 50, 3000])),
        dtypes=tuple(rng.choice(DTYPES, tables).tolist()),
        feature_tables=tuple(rng.integers(0, tables, features).tolist()),
        batch=tuple(map(int, sizes)),
        longest=int(rng.choice([1, 4, 40])),
        pooling=pooling,
        weighted=pooling != "max" and rng.random() < 0.5,
        padding=rng.choice([0, 0.3]),
    )


def assert_close(actual, expected, dtype=None, slack=1):
    """Equal within float32 summation error, and the rounding of the result's own dtype."""
    actual, expected = jax.tree.leaves(actual), jax.tree.leaves(expected)
    for found, wanted in zip(actual, expected, strict=True):
        assert np.shape(found) == np.shape(wanted)
        wanted = oracle.f64(wanted)
        np.testing.assert_allclose(
            oracle.f64(found),
            wanted,
            rtol=slack * max(float(jnp.finfo(dtype or found.dtype).eps) / 2, 1e-5),
            atol=slack * 3e-6 * max(np.abs(wanted).max(initial=0), 1),
            equal_nan=False,
        )


def assert_same_bits(actual, expected):
    for found, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        found, wanted = np.asarray(found), np.asarray(wanted)
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        assert found.tobytes() == wanted.tobytes()


def train_step(optimizer, **options):
    """A jitted step on donated tables, with the output's gradient given."""

    def step(tables, state, bags, cotangent):
        _, pullback = tbe.sparse_vjp(tables, bags, **options)
        return optimizer.apply(pullback(cotangent), state, tables)

    return jax.jit(step, donate_argnums=(0, 1))


def run_python(*arguments, check=True, **environment):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0 or not check, result.stdout + result.stderr
    return result
