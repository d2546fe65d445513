"""Calls inside a user's shard_map."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_tbe as tbe
from tests import cases, oracle
from tests.cases import assert_close
from tests.sharded.common import make_mesh, on_host, shard

RULE = "rowwise_adagrad", {"learning_rate": 0.3, "eps": 1e-2}
OPTIMIZER = tbe.optim.rowwise_adagrad(**RULE[1])
LANES = [cases.make(i, batch=3, capacity=40, pooling="mean", weighted=True) for i in range(4)]
TABLES = LANES[0].tables
for lane in LANES:
    lane.tables = TABLES
BAGS = jax.tree.map(lambda *x: np.concatenate(x), *(lane.bags for lane in LANES))
COTANGENT = np.concatenate([lane.join(lane.cotangents(i)) for i, lane in enumerate(LANES)])
EACH = [oracle.gradients(lane, lane.cotangents(i)) for i, lane in enumerate(LANES)]
GRADS, TOUCHED = ([sum(each[part][t] for each in EACH) for t in range(2)] for part in (0, 1))


def data_parallel(function, out_specs, explicit=False, **options):
    """Runs function(tables, bags, cotangent) with replicated tables and a batch for each device."""
    mesh = make_mesh((4,), explicit)
    specs = P(), P("x"), P("x")
    mapped = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=out_specs, **options)
    places = tuple(jax.NamedSharding(mesh, spec) for spec in specs)
    return jax.jit(mapped)(*jax.device_put((TABLES, BAGS, COTANGENT), places))


@pytest.mark.parametrize("check_vma", [True, False])
def test_lookups(check_vma):
    def lookup(tables, bags, _):
        return tbe.lookup(tables, bags, pooling="mean")

    expected = np.concatenate([lane.join(oracle.lookup(lane)) for lane in LANES])
    assert_close(data_parallel(lookup, P("x"), check_vma=check_vma), expected)


def test_dense_gradients_are_summed():
    def grad(tables, bags, cotangent):
        return jax.vjp(lambda x: tbe.lookup(x, bags, pooling="mean"), tables)[1](cotangent)[0]

    assert_close(on_host(data_parallel(grad, P())), GRADS)


@pytest.mark.parametrize("explicit", [False, True])
def test_an_update_combines_the_replicas(explicit):
    def step(tables, bags, cotangent):
        grad, d_weights = tbe.sparse_vjp(tables, bags, pooling="mean", weights_grad=True)[1](
            cotangent
        )
        return OPTIMIZER.apply(grad, OPTIMIZER.init(tables), tables), grad.norm(), d_weights

    after, norm, d_weights = data_parallel(step, (P(), P(), P("x")), explicit)
    tables, state = on_host(*after)
    for t, table in enumerate(TABLES):
        zeros = {"sum_of_squares": np.zeros(len(table))}
        expected = oracle.step(*RULE, table, zeros, GRADS[t], TOUCHED[t] > 0, 1)
        assert_close((tables[t], state.slots[t]), expected, slack=3)
    assert_close(norm, np.sqrt(sum((grad**2).sum() for grad in GRADS)))
    assert_close(d_weights, np.concatenate([each[2] for each in EACH]))


def test_each_devices_own_tables_take_its_own_gradient():
    def step(tables, bags, cotangent):
        own = jax.lax.pcast(tables, "x", to="varying")
        grad = tbe.sparse_vjp(own, bags, pooling="mean")[1](cotangent)
        optimizer = tbe.optim.sgd(1.0)
        own, state = optimizer.apply(grad, optimizer.init(own), own)
        return own[0], state.count

    table, count = data_parallel(step, (P("x"), P()))
    assert_close(table, np.concatenate([TABLES[0] - each[0][0] for each in EACH]))
    assert count == 1


def update(tables, bags, cotangent, vary=None):
    def own(name):
        return jax.lax.axis_index("x").astype(jnp.float32) if name == vary else 1.0

    optimizer = tbe.optim.adagrad(own("optimizer"))
    state = optimizer.init(tables)
    state = state._replace(slots=jax.tree.map(lambda x: x + own("state"), state.slots))
    tables = [tables[0] * own("tables"), tables[1]]
    return optimizer.apply(tbe.sparse_vjp(tables, bags)[1](cotangent) * own("grad"), state, tables)


@pytest.mark.parametrize("name", ["optimizer", "state", "grad", "tables"])
def test_what_would_drift_is_refused(name):
    with pytest.raises(ValueError, match=f"{name}: expected .*(same value|same axes)"):
        data_parallel(functools.partial(update, vary=name), P("x"))


def test_an_update_that_cannot_see_replicas_is_refused():
    with pytest.raises(ValueError, match="expected check_vma=True"):
        data_parallel(update, P(), check_vma=False)
    stacked = jax.tree.map(lambda x: x.reshape(4, -1, *x.shape[1:]), (BAGS, COTANGENT))
    with pytest.raises(ValueError, match="expected check_vma=True"):
        jax.pmap(update, "x", in_axes=(None, 0, 0))(TABLES, *stacked)


def test_calls_that_would_gather_are_refused():
    def mapped(tables, **options):
        lookup = functools.partial(tbe.lookup, bags=LANES[0].bags)
        return jax.jit(jax.shard_map(lookup, in_specs=P(), out_specs=P(), **options))(tables)

    with pytest.raises(ValueError, match=r"leaves out \['y'\]"):
        mapped(TABLES, mesh=make_mesh((2, 4)), axis_names={"x"})
    with pytest.raises(ValueError, match="got ShardedTables"):
        mapped(shard(TABLES, "plan"), mesh=make_mesh())
