"""Shared by the tests of the SSD store."""

import jax
import numpy as np

import jax_tbe as tbe

ODD_KEYS = np.array([0, 2**64 - 1, 2**63, 5, 2**32 + 5, 2**63 + 5], np.uint64)


def one_hot(keys):
    """One feature, with a bag for each key."""
    return tbe.Bags(tbe.ssd.keys(keys), np.arange(len(keys) + 1), batch_size=len(keys))


def train(store, keys, gradient=1.0, table=0):
    """An eager step in which each key's gradient is `gradient` in every column."""
    output, pullback = store.sparse_vjp(one_hot(keys), feature_tables=[table])
    store.apply(pullback(np.full(output.shape, gradient, np.float32)))


def jitted(store, **options):
    """A step from (bags, the output's gradient), which returns nothing."""
    return jax.jit(lambda bags, d: store.apply(store.sparse_vjp(bags, **options)[1](d)))


def contents(store):
    """Everything that a store holds, as plain values."""
    tables = []
    for view in store.view():
        columns = [np.asarray(x) for x in (view.weights, *view.state.values())]
        rows = zip(view.ids.tolist(), view.seen.tolist(), view.last_step.tolist(), strict=True)
        tables.append(
            {
                key: (*facts, *(c[i].tobytes() for c in columns))
                for i, (key, *facts) in enumerate(rows)
            }
        )
    return store.step, tables


def files(path):
    return {str(p.relative_to(path)): p.read_bytes() for p in path.rglob("*") if p.is_file()}


def random_keys(seed, count):
    return np.random.default_rng(seed).integers(0, 2**64, count, np.uint64)
