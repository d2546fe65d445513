"""Sharded tables give one device's results."""

import dataclasses
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_tbe as tbe
from jax_tbe import sharding
from tests import cases, oracle
from tests.cases import OPTIMIZERS, assert_close, assert_same_bits
from tests.sharded.common import (
    MODES,
    SPLITS,
    expected_step,
    make_mesh,
    on_host,
    put,
    shard,
    with_rows,
)

ADAGRAD = "rowwise_adagrad", {"learning_rate": 0.3, "eps": 1e-2}
DECAYED = "rowwise_adagrad", ADAGRAD[1] | {"weight_decay": 0.2}  # Column shards need whole rows.
ADAM = "adam", {"learning_rate": 0.3, "eps": 1e-2}


def optimizer_of(rule):
    return getattr(tbe.optim, rule[0])(**rule[1])


def check_training(case, tables, rule, **options):
    """The output, the norm, the weights' gradient, and one step."""
    optimizer, weighted = optimizer_of(rule), case.weights is not None
    cotangents = case.cotangents()
    join = tuple if options.get("per_feature") else case.join

    def step(tables, state, bags, cotangent):
        output, pullback = tbe.sparse_vjp(
            tables, bags, weights_grad=weighted, **case.options, **options
        )
        grad, d_weights = pullback(cotangent) if weighted else (pullback(cotangent), None)
        return output, grad.norm(), d_weights, optimizer.apply(grad, state, tables)

    output, norm, d_weights, after = jax.jit(step, donate_argnums=(0, 1))(
        tables, optimizer.init(tables), case.bags, join(cotangents)
    )
    grads, _, expected_weights = oracle.gradients(case, cotangents)
    assert_close(output, join(oracle.lookup(case)))
    assert_close(norm, np.sqrt(sum((grad**2).sum() for grad in grads)))
    assert_close(d_weights, expected_weights if weighted else None)
    tables, state = on_host(*after)
    zeros = jax.tree.map(np.zeros_like, state.slots)
    expected = expected_step(case, cotangents, [rule] * len(tables), zeros)
    assert_close(list(zip(tables, state.slots, strict=True)), expected, slack=3)
    assert state.count == 1


@pytest.mark.parametrize(
    ("pooling", "mode"),
    [
        *((p, "plan") for p in ("mean", "max", "none")),
        ("max", "auto"),
        ("none", "auto"),
        ("mean", "explicit"),
    ],
)
def test_every_pooling(pooling, mode):
    case = cases.make(
        dims=(8, 12, 4, 8),
        feature_tables=(0, 1, 2, 3, 0),
        batch=16,
        pooling=pooling,
        weighted=pooling != "max",
        capacity=256,
    )
    case = case if mode == "plan" else with_rows(case, 32)
    if pooling == "max":  # Ties across shards, and maxima under an empty shard's zero.
        case.tables = [np.round(table) - 5 for table in case.tables]
    check_training(case, shard(case.tables, mode), ADAM if mode == "auto" else ADAGRAD)


@pytest.mark.parametrize(("pooling", "scale"), [("mean", 1), ("mean", 4), ("max", 4)])
def test_tables_with_unequal_numbers_of_row_shards(pooling, scale):
    """With the larger dims, a kernel moves the columns and not XLA."""
    dims = tuple(scale * dim for dim in (6, 4, 6, 6))
    case = cases.make(dims=dims, feature_tables=(3, 0, 1, 2, 0), batch=8, pooling=pooling)
    placements = [
        ("row", (1, 3), 0),
        ("row", (0, 2, 3), 1),
        ("table", (2,), 0),
        ("row", (0, 1, 2, 3), 0),
    ]
    specs = tuple(sharding.TableSpec(*table.shape) for table in case.tables)
    plan = sharding.Plan(make_mesh((4,)), specs, tuple(sharding.Placement(*x) for x in placements))
    check_training(case, plan.place(case.tables), ADAGRAD)


@pytest.mark.parametrize(("devices", "rule"), [(1, ADAGRAD), (3, DECAYED)])
def test_wide_column_shards(devices, rule):
    case = cases.make(dims=(16, 48), feature_tables=(1, 0, 1), batch=6)
    plan = sharding.plan(case.tables, make_mesh((devices,)), split=["table", "column"])
    check_training(case, plan.place(case.tables), rule)


# SHARDED_SEEDS=200 makes this a longer search.
@pytest.mark.parametrize("seed", range(int(os.environ.get("SHARDED_SEEDS", 2))))
def test_random_cases(seed):
    case, rng = cases.random_case(seed), np.random.default_rng(seed)
    mesh = make_mesh([(3,), (2, 2), (8,), (1,), (5,)][seed % 5], explicit=seed % 3 == 0)
    splits = [(*SPLITS, None)[i] for i in rng.integers(0, 5, len(case.tables))]
    name, settings = OPTIMIZERS[seed % len(OPTIMIZERS)]
    options = {"per_feature": True} if case.pooling != "none" and seed % 7 < 2 else {}
    case.tables = [table.astype(np.float32) for table in case.tables]
    plan = sharding.plan(case.tables, mesh, feature_tables=case.feature_tables, split=splits)
    check_training(
        case, plan.place(case.tables), (name, {"learning_rate": 0.3} | settings), **options
    )


@pytest.mark.parametrize("split", ["row", "column"])
def test_every_optimizer(split):
    rules = [(name, {"learning_rate": 0.3} | settings) for name, settings in OPTIMIZERS]
    optimizer = tbe.optim.per_table([*map(optimizer_of, rules), None])
    case = cases.make(dims=(7,) * (len(rules) + 1), rows=5, batch=4, dtypes=("float32",))
    plan = sharding.plan(case.tables, make_mesh((4,)), optimizer=optimizer, split=split)
    tables, frozen = plan.place(case.tables), case.tables[-1]
    state, step = optimizer.init(tables), cases.train_step(optimizer)
    for k in (1, 2):
        case.tables, before = on_host(tables, state)
        cotangents = case.cotangents(k)
        tables, state = step(tables, state, case.bags, case.join(cotangents))
        found, after = on_host(tables, state)
        expected = expected_step(case, cotangents, [*rules, ("sgd", rules[0][1])], before.slots, k)
        assert_close(list(zip(found, after.slots, strict=True))[:-1], expected[:-1], slack=3)
        assert_same_bits(found[-1], frozen)


@pytest.mark.parametrize("rule", [ADAGRAD, DECAYED])
def test_16_bit_replicas_round_alike(rule):
    case = cases.make(dims=(8,) * 4, rows=5, batch=32, dtypes=("bfloat16",))
    optimizer, cotangents = optimizer_of(rule), case.cotangents()
    tables = shard(case.tables, "plan")
    step = cases.train_step(optimizer, out_dtype=jnp.bfloat16)
    tables, state = on_host(*step(tables, optimizer.init(tables), case.bags, case.join(cotangents)))
    expected = expected_step(case, cotangents, [rule] * 4, jax.tree.map(np.zeros_like, state.slots))
    assert_close(tables, [table for table, _ in expected], slack=3)


def test_no_skew_drops_an_id():
    """Every id of a full batch is in one example's bag of one feature, and on one shard."""
    case = cases.make(dims=(8,) * 4, rows=400, batch=8)
    case.ids = np.arange(600, dtype=np.int32) % 50
    case.offsets = np.where(np.arange(33) > 3, 600, 0).astype(np.int32)
    check_training(case, shard(case.tables, "plan"), ADAGRAD)


@pytest.mark.parametrize(("batch", "pooling"), [(0, "sum"), (2, "none")])
def test_no_ids(batch, pooling):
    case = cases.make(dims=(8,) * 4, batch=batch, longest=0, capacity=0, pooling=pooling)
    case.tables[0] = case.tables[0][:0]
    check_training(case, shard(case.tables, "plan"), ADAGRAD)


@pytest.mark.parametrize("mode", MODES)
def test_dense_gradients(mode):
    case = cases.make(dims=(8, 12, 4, 8), batch=64, pooling="mean", weighted=True, capacity=800)
    case = with_rows(case, 32)
    tables, cotangents = shard(case.tables, mode), case.cotangents()

    def loss(tables, weights):
        output = tbe.lookup(tables, case.bags.with_weights(weights), **case.options)
        return jnp.sum(output * case.join(cotangents))

    weights = put(case.weights, jax.tree.leaves(tables)[0].sharding.mesh, "x")
    d_tables, d_weights = jax.jit(jax.grad(loss, (0, 1)))(tables, weights)
    grads, _, expected_weights = oracle.gradients(case, cotangents)
    assert_close((on_host(d_tables), d_weights), (grads, expected_weights))
    for grad, table in zip(jax.tree.leaves(d_tables), jax.tree.leaves(tables), strict=True):
        assert grad.sharding.is_equivalent_to(table.sharding, 2)


def test_sums_scans_and_clipping():
    case = with_rows(cases.make(dims=(8, 12), batch=8), 32)
    optimizer, cotangents, tables = (
        optimizer_of(ADAM),
        case.cotangents(),
        shard(case.tables, "plan", explicit=True),
    )

    @jax.jit
    def step(tables, state, bags, cotangent):
        def add(total, _):
            return total + tbe.sparse_vjp(tables, bags)[1](cotangent), None

        total, _ = jax.lax.scan(add, tbe.SparseGrad.zeros(tables, 32), length=2)
        grad = tbe.sparse_vjp(tables, bags)[1](cotangent)
        clipped = tbe.clip_by_global_norm(total * 2 - grad, 1.5)
        return optimizer.apply(clipped, state, tables), (grad + grad).to_dense()

    after, dense = step(tables, optimizer.init(tables), case.bags, case.join(cotangents))
    tables, state = on_host(*after)
    grads = oracle.gradients(case, cotangents)[0]
    scale = 1.5 / np.sqrt(sum((grad**2).sum() for grad in grads))
    zeros = jax.tree.map(np.zeros_like, state.slots)
    expected = expected_step(case, cotangents, [ADAM] * 2, zeros, scale=scale)
    assert_close(list(zip(tables, state.slots, strict=True)), expected, slack=3)
    assert_close(dense, [2 * grad for grad in grads])


def test_vmap_over_bags():
    lanes = [with_rows(cases.make(i, dims=(8, 4), batch=8, capacity=70), 32) for i in range(2)]
    tables = shard(lanes[0].tables, "plan", explicit=True)
    stacked = jax.tree.map(lambda *x: np.stack(x), *(lane.bags for lane in lanes))
    found = jax.jit(jax.vmap(tbe.lookup, (None, 0)))(tables, stacked)
    with jax.set_mesh(tables.plan.mesh):
        assert_same_bits(jax.vmap(tbe.lookup, (None, 0))(tables, stacked), found)
    expected = [oracle.lookup(dataclasses.replace(x, tables=lanes[0].tables)) for x in lanes]
    assert_close(found, np.stack([lanes[0].join(blocks) for blocks in expected]))


@pytest.mark.parametrize(("format", "pooling"), [*zip(cases.FORMATS, cases.POOLINGS, strict=True)])
def test_quantized_tables(format, pooling):
    case = cases.make(dims=(21,) * 4, batch=8, pooling=pooling)
    small = [tbe.quantize(table, format) for table in case.tables]
    tables = shard(small, "plan")
    assert_same_bits(tables.gather(), small)
    assert_close(
        tbe.lookup(tables, case.bags, **case.options), tbe.lookup(small, case.bags, **case.options)
    )
    if format == "int4":
        assert_same_bits(shard(case.tables, "plan").quantize(format).gather(), small)
        assert_same_bits(tables.plan.place(case.tables).arrays, tables.arrays)


@pytest.mark.parametrize("explicit", [False, True])
def test_plain_quantized_and_pruned_tables(explicit):
    case, mesh = (
        with_rows(cases.make(dims=(8, 8), batch=8, pooling="mean"), 32),
        make_mesh(explicit=explicit),
    )
    pruned = tbe.PrunedTable.from_rows(case.tables[1][:9], np.arange(9) * 2, 2**30)
    small = tbe.quantize(put(case.tables[0], mesh, *([None] * explicit), "x"), "int8")
    assert small.data.addressable_data(0).shape == (4, 16)
    found = tbe.lookup([small, pruned], case.bags, **case.options)
    assert_close(
        found, tbe.lookup([tbe.quantize(case.tables[0], "int8"), pruned], case.bags, **case.options)
    )
    with pytest.raises(Exception, match="expected a quantized table's data to be split by row"):
        tbe.lookup([put(small, mesh, None, "x"), pruned], case.bags)


@pytest.mark.parametrize("explicit", [False, True])
def test_a_table_that_takes_keys(explicit):
    mesh, rows = make_mesh(explicit=explicit), np.float32([[1, 1], [2, 2]])
    table = put(tbe.PrunedTable.from_rows(rows, [-1, 2**63], 2**64), mesh)
    ids = put(tbe.ssd.keys([-1, 5, 2**63, -1] * 2), mesh, "x")
    for call in (tbe.lookup, jax.jit(tbe.lookup)):
        found = call([table], tbe.Bags(ids, np.arange(9), batch_size=8))
        assert np.asarray(found)[:, 0].tolist() == [1, 0, 2, 1] * 2
