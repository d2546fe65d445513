"""The planner, and filling a plan."""

import itertools

import jax
import numpy as np
import pytest

import jax_tbe as tbe
from jax_tbe import sharding
from jax_tbe.sharding import TableSpec
from tests import cases
from tests.cases import assert_same_bits
from tests.sharded.common import SPLITS, make_mesh, on_host

ADAM = tbe.optim.adam(0.1)


def bytes_a_device(tree):
    leaves = jax.tree.leaves(tree)
    return sum(np.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


@pytest.mark.parametrize("seed", range(6))
def test_plans_are_complete_and_balanced(seed):
    rng, mesh = np.random.default_rng(seed), make_mesh()
    count = rng.integers(1, 60)
    rows, dims = (10 ** rng.uniform(1, 8, count)).astype(int), rng.choice([16, 64, 128], count)
    specs, lengths = list(map(TableSpec, rows, dims)), rng.choice([1, 1, 5, 100], count)
    plan = sharding.plan(specs, mesh, bag_lengths=lengths)
    assert plan == sharding.plan(specs, mesh, bag_lengths=lengths)
    assert bytes_a_device(plan.abstract()) <= 1.3 * (rows * dims).sum() * 4 / 8 + 2**22
    work, taken = np.zeros(8), set()
    for t, placement in enumerate(plan.placements):
        pieces = plan.pieces(t)
        assert [p.rows.start for p in pieces] + [rows[t]] == [0] + [p.rows.stop for p in pieces]
        taken |= {(p.array, p.device, p.first_row, p.first_row + len(p.rows)) for p in pieces}
        work[list(placement.devices)] += lengths[t] * dims[t] / len(placement.devices)
    spans = sorted(taken)
    assert all(a[:2] != b[:2] or a[3] <= b[2] for a, b in itertools.pairwise(spans))
    assert work.max() <= 1.5 * work.mean()


def test_each_kind_of_table_gets_its_split():
    specs = [TableSpec(10**6, 64)] * 16 + [TableSpec(10, 64), TableSpec(10**8, 32)]
    plan = sharding.plan(specs, make_mesh(), optimizer=ADAM)
    assert [p.split for p in plan.placements] == ["table"] * 16 + ["replicated", "row"]
    assert np.bincount([p.devices[0] for p in plan.placements[:16]]).tolist() == [2] * 8
    assert "17   100,000,000    32  float32    38.4 GB  row        0-7" in str(plan)
    assert "Each of 8 devices holds 6.336 GB" in str(plan)


def test_a_busy_table_is_split():
    plan = sharding.plan([TableSpec(10**6, 64)] * 8, make_mesh(), bag_lengths=[500] + [1] * 7)
    assert len(plan.placements[0].devices) == 8


def test_it_says_when_nothing_fits():
    specs, mesh = [TableSpec(10**6, 64)] * 3, make_mesh()
    assert bytes_a_device(sharding.plan(specs, mesh, device_bytes=96e6).abstract()) == 96e6
    with pytest.raises(sharding.DoesNotFitError, match=r"288 MB on each of 8 devices.* is 96 MB"):
        sharding.plan(specs, mesh, device_bytes=96e6, optimizer=ADAM)
    with pytest.raises(sharding.DoesNotFitError, match="leave `split` to the planner"):
        sharding.plan(specs, mesh, device_bytes=96e6, split="table")


def test_no_array_passes_the_kernels_limit():
    plan = sharding.plan([TableSpec(2**31 - 2, 4)] * 5, make_mesh((2,)))
    assert all(x.sharding.shard_shape(x.shape)[0] < 2**31 - 1 for x in plan.abstract().arrays)
    bags = tbe.Bags.from_padded([np.zeros(2, np.int32)] * 5)
    jax.jit(tbe.lookup).lower(plan.abstract(), bags)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "rows"}, "split: expected None or one of"),
        ({"split": ["row"] * 3}, "split: expected one for each of 2 tables"),
        ({"bag_lengths": [1, -1]}, "bag_lengths: expected a finite number"),
        ({"device_bytes": 0}, "device_bytes: expected over 0"),
        ({"feature_tables": [2]}, r"feature_tables\[0\]"),
        ({"optimizer": "adam"}, "optimizer: expected one from jax_tbe.optim"),
        ({"mesh": 8}, "mesh: expected a jax.sharding.Mesh"),
        ({"tables": [(4, 4)]}, r"tables\[0\]: expected a TableSpec"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sharding.plan(**{"tables": [TableSpec(4, 4)] * 2, "mesh": make_mesh()} | options)


def test_misuse_of_sharded_tables():
    host = cases.make(dims=(4, 4)).tables
    plan = sharding.plan(host, make_mesh(), split="table")
    tables = plan.place(host)
    with pytest.raises(ValueError, match="expected the plan's shapes"):
        plan.place(host[::-1])
    with pytest.raises(ValueError, match=r"read\(\d, 0, 2\d\): expected"):
        plan.build(lambda *_: host[0][:1])
    with pytest.raises(ValueError, match=r"Place the tables by sharding.plan"):
        tbe.optim.per_table([ADAM, None]).init(tables)
    with pytest.raises(ValueError, match=r"tables.arrays: expected the plan's"):
        ADAM.init(jax.tree.map(lambda x: x[:8], tables))
    with pytest.raises(TypeError, match="have no gradient"):
        ADAM.init(tables.quantize("int8"))


def test_created_values_do_not_depend_on_the_placement():
    specs = [TableSpec(30_001, 20), TableSpec(1000, 20, "bfloat16"), TableSpec(30_001, 20)]
    made = [
        on_host(sharding.plan(specs, make_mesh((n,)), split=split).create(jax.random.key(3)))
        for n, split in zip((8, 3, 2, 4), SPLITS, strict=True)
    ]
    for tables in made[1:]:
        assert_same_bits(tables, made[0])
    assert len(np.unique(np.vstack(made[0][::2]), axis=0)) == 60_002
    assert abs(made[0][0].std() - 0.01) < 1e-4


def test_tables_are_made_in_slices():
    rows, drawn, asked = 2**18, [], []
    plan = sharding.plan([TableSpec(rows, 32)], make_mesh())

    def init(key, shape, dtype):
        drawn.append(shape[0])
        return np.ones(shape, dtype)

    def read(table, start, stop):
        asked.append(stop - start)
        return np.ones((stop - start, 32))

    for tables in (plan.create(jax.random.key(0), init), plan.build(read)):
        assert bytes_a_device(tables) == rows * 32 * 4 / 8
    assert sum(asked) == rows and max(drawn + asked) < rows / 8


@pytest.mark.parametrize("split", SPLITS)
def test_state_round_trip(split):
    host, rng = cases.make(dims=(5, 5, 16)).tables, np.random.default_rng(0)
    optimizer = tbe.optim.partial_rowwise_adam(0.1)
    state = jax.tree.map(lambda x: rng.uniform(1, 9, x.shape).astype(x.dtype), optimizer.init(host))
    plan = sharding.plan(host, make_mesh(), split=split)
    placed = plan.place_state(state)
    assert_same_bits(plan.gather_state(placed), state)
    describe = lambda x: (x.shape, x.sharding)  # noqa: E731
    assert jax.tree.map(describe, placed) == jax.tree.map(
        describe, optimizer.init(plan.place(host))
    )


def test_calls_through_the_host_are_refused_under_jit():
    tables = [np.ones((100, 4), np.float32)]
    plan, state = sharding.plan(tables, make_mesh()), ADAM.init(tables)
    for call, argument in (
        (plan.create, jax.random.key(0)),
        (plan.place, tables),
        (plan.place_state, state),
        (plan.gather_state, plan.place_state(state)),
        (sharding.ShardedTables.gather, plan.place(tables)),
    ):
        with pytest.raises(TypeError, match="not under jit or eval_shape"):
            jax.eval_shape(call, argument)


def test_a_flax_module_freezes_one_of_two_like_tables():
    tnx = pytest.importorskip("jax_tbe.nnx", exc_type=ImportError)
    dense = pytest.importorskip("optax").sgd(1.0)
    tables = dict.fromkeys("ab", np.ones((5000, 1), np.float32))
    sparse, mesh = {"a": None, "b": tbe.optim.sgd(1.0)}, make_mesh()
    with pytest.raises(ValueError, match=r"Place the tables by sharding.plan"):
        tnx.Optimizer(tnx.Embeddings(tables, sharding=mesh), dense, sparse)
    each = tbe.optim.per_table(list(sparse.values()))
    embed = tnx.Embeddings(tables, sharding=sharding.plan([*tables.values()], mesh, optimizer=each))
    bags = tbe.Bags.from_lists([[[0]] * 8] * 2)
    grads = tnx.grad(lambda embed: sum(embed(bags).values()).sum())(embed)
    tnx.Optimizer(embed, dense, sparse).update(embed, grads)
    assert [x[0, 0] for x in embed.by_name().values()] == [1, -7]
