"""The limits in docs/lookup.md: calls work up to them, and are refused past them when traced."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_tbe as tbe
from tests import cases

pytestmark = pytest.mark.host_only

MOST_TABLES, MOST_DIM, MOST_COUNT = 65_535, 2**20, 2**31 - 2


def trace(*, tables=1, features=1, rows=3, dim=2, ids=4, batch=1, terms=1):
    """Traces a step on arrays that are only shapes."""

    def step(table, ids, offsets):
        bags = tbe.Bags(ids, offsets, batch_size=batch)
        output, pullback = tbe.sparse_vjp([table] * tables, bags, feature_tables=[0] * features)
        grad = pullback(output)
        return sum([grad] * (terms - 1), grad).norm()

    return jax.eval_shape(
        step,
        jax.ShapeDtypeStruct((rows, dim), jnp.float32),
        jax.ShapeDtypeStruct((ids,), jnp.int32),
        jax.ShapeDtypeStruct((features * batch + 1,), jnp.int32),
    )


@pytest.mark.parametrize(
    ("name", "most", "others", "message"),
    [
        ("tables", MOST_TABLES, {}, r"len\(tables\): expected 1 to 65535, got 65536"),
        ("features", MOST_TABLES, {}, r"features of bags: expected 0 to 65535, got 65536"),
        ("rows", MOST_COUNT, {}, r"tables\[0\]: expected at most 2147483646 rows"),
        ("dim", MOST_DIM, {}, r"tables\[0\]: .* a dim from 1 to 1048576"),
        ("ids", MOST_COUNT, {}, "ids: expected at most 2147483646, got 2147483647"),
        ("ids", MOST_COUNT // 2, {"terms": 2}, "ids of a SparseGrad: expected 0 to 2147483646"),
        ("batch", MOST_COUNT - 1, {}, "offsets: expected at most 2147483646"),
    ],
)
def test_the_limit_is_traced_and_one_more_is_refused(name, most, others, message):
    assert trace(**{name: most}, **others).shape == ()
    with pytest.raises(ValueError, match=message):
        trace(**{name: most + 1}, **others)


@pytest.mark.parametrize("pooling", cases.POOLINGS)
def test_the_widest_rows(pooling):
    table = np.random.default_rng(0).integers(0, 256, (3, MOST_DIM)).astype(np.float32)
    bags = tbe.Bags.from_lists([[[2], [0]]])
    cases.assert_same_bits(tbe.lookup([table], bags, pooling=pooling), table[[2, 0]])
    small = tbe.quantize(table, "int8")
    cases.assert_same_bits(tbe.lookup([small], bags, pooling=pooling), table[[2, 0]])
    optimizer, tables = tbe.optim.sgd(1.0), [jnp.array(table)]
    step = cases.train_step(optimizer, pooling=pooling)
    (trained,), _ = step(tables, optimizer.init(tables), bags, table[[2, 0]])
    cases.assert_same_bits(trained, table * np.float32([[0], [1], [0]]))


def test_the_widest_rows_in_a_store(tmp_path):
    tables, optimizer = [tbe.ssd.Table(MOST_DIM, init_scale=0)], tbe.optim.sgd(1.0)
    bags = tbe.Bags(tbe.ssd.keys(np.uint64([5, 9])), [0, 1, 2], batch_size=2)
    rows = np.random.default_rng(0).random((2, MOST_DIM), np.float32)
    with tbe.ssd.Store(tmp_path, tables, optimizer=optimizer, cache_bytes=1 << 20) as store:
        store.apply(store.sparse_vjp(bags)[1](-rows))
        store.commit()
        cases.assert_same_bits(store.lookup(bags), rows)


def test_the_most_features():
    table = np.arange(MOST_TABLES, dtype=np.float32)[:, None]
    bags = tbe.Bags(np.arange(MOST_TABLES), np.arange(MOST_TABLES + 1), batch_size=1)
    output, pullback = tbe.sparse_vjp([table], bags, feature_tables=[0] * MOST_TABLES)
    cases.assert_same_bits(output, table.T)
    optimizer = tbe.optim.sgd(2.0)
    (trained,), _ = optimizer.apply(pullback(output), optimizer.init([table]), [table])
    cases.assert_same_bits(trained, 0 - table)


def test_a_thousand_tables():
    values = np.arange(1000 * 2 * 3, dtype=np.float32).reshape(1000, 2, 3)
    bags = tbe.Bags(np.ones(1000, np.int32), np.arange(1001), batch_size=1)
    optimizer, tables = tbe.optim.sgd(1.0), jax.device_put(list(values))
    output = tbe.lookup(tables, bags)
    cases.assert_same_bits(output, values[:, 1].reshape(1, -1))
    tables, _ = cases.train_step(optimizer)(tables, optimizer.init(tables), bags, output)
    cases.assert_same_bits(np.stack(tables), values * np.float32([[1], [0]]))
