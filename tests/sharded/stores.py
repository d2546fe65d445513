"""One process of a ShardedStore: python -m tests.sharded.stores PART DIRECTORY PORT NUMBER."""

import errno
import functools
import os
import re
import resource
import signal
import sys
import time
import traceback
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_tbe as tbe
from bench import loopback
from jax_tbe.sharding import global_bags
from jax_tbe.ssd import ShardedStore, Store, StoreError, Table
from tests import stores
from tests.stores import ODD_KEYS, one_hot, random_keys

TABLES = [
    Table(3, 7, init_scale=1.0),
    Table(3, 5, bucket_mode="range", bucket_size=2**61 + 3, init_scale=1.0),
]
FEATURES, BATCH, CAPACITY = (0, 1, 0), 4, 45
NOBODYS = 2**64 - 1  # In table 1.
PLAIN = {"tables": [Table(2, 2, init_scale=0)], "optimizer": tbe.optim.sgd(1.0)}


def batches(seed, mesh, weighted=False, sizes=(BATCH,) * 3, spoil=False):
    """The same examples as bags for the mesh and for one store."""
    rng, count = np.random.default_rng(seed), jax.process_count()
    pools = [
        np.append(ODD_KEYS, random_keys(0, 6)).tolist(),
        [0, 2**62 + 5, 2**62 + 6, 5 * (2**61 + 3) - 1, *(random_keys(1, 6) // 2).tolist()],
    ]
    lists = [
        [[pools[t][i] for i in rng.integers(0, 10, rng.integers(4))] for _ in range(size * count)]
        for t, size in zip(FEATURES, sizes, strict=True)
    ]
    if spoil:
        lists[1][0] = [NOBODYS, 0, 2**63]

    def bags(lists, capacity):
        weights = [[[key % 7 - 2.5 for key in bag] for bag in bags] for bags in lists]
        return tbe.Bags.from_lists(
            lists, weights if weighted else None, keys=True, capacity=capacity
        )

    me = jax.process_index()
    own = [bags[me * size : (me + 1) * size] for bags, size in zip(lists, sizes, strict=True)]
    return global_bags(bags(own, CAPACITY), mesh), bags(lists, CAPACITY * count)


def assert_close(sharded, whole):
    """Each process compares the parts that it has."""
    for got, expected in zip(jax.tree.leaves(sharded), jax.tree.leaves(whole), strict=True):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        for part in got.addressable_shards:
            np.testing.assert_allclose(part.data, np.asarray(expected)[part.index], 1e-5, 1e-5)


def assert_same_rows(sharded, alone):
    assert (sharded.step, sharded.stats().rows) == (alone.step, alone.stats().rows)
    for table, view, whole in zip(TABLES, sharded.local.view(), alone.view(), strict=True):
        own = np.isin(table.bucket_of(whole.ids), view.buckets)
        assert view.ids.tolist() == whole.ids[own].tolist()
        assert view.seen.tolist() == whole.seen[own].tolist()
        for got, expected in zip(
            *([v.weights, *v.state.values()] for v in (view, whole)), strict=True
        ):
            np.testing.assert_allclose(got[:], expected[:][own], 1e-4, 1e-5)


def step(store, mean, plain, ragged):
    """Every pooling mode, added up, scaled, accumulated and clipped."""
    outputs, grads = [], []
    for bags, options in (
        (mean, {"pooling": "mean", "weights_grad": True, "skip_bad_ids": True}),
        (plain, {"pooling": "max"}),
        (plain, {"pooling": "none"}),
        (ragged, {"pooling": "mean"}),
    ):
        output, pullback = store.sparse_vjp(bags, feature_tables=FEATURES, **options)
        grad = pullback(jax.tree.map(jnp.cos, output))
        grad, d_weights = grad if "weights_grad" in options else (grad, None)
        outputs.append((output, d_weights))
        grads.append(grad)
    grad = sum(grads[1:3], grads[0] * 0.5)
    norm = tbe.global_norm(grad)
    store.apply(tbe.clip_by_global_norm(grad, 2.0))
    store.apply(store.zero_grad(20) + grads[3])
    return outputs, norm


def results(path, mesh):
    optimizer = tbe.optim.adam(lambda count: 0.1 / (1 + count.astype(jnp.float32)), eps=1e-2)
    options = {"optimizer": optimizer, "seed": 3, "cache_bytes": 500}
    with (
        ShardedStore(path / "sharded", TABLES, mesh, **options) as store,
        Store(path / f"alone-{jax.process_index()}", TABLES, **options) as alone,
    ):
        steps = [jax.jit(functools.partial(step, each)) for each in (store, alone)]
        for seed in range(2):
            ours, theirs = zip(
                batches(seed, mesh, weighted=True, spoil=True),
                batches(seed + 10, mesh),
                batches(seed + 20, mesh, sizes=(1, 0, 3)),
                strict=True,
            )
            store.prefetch(ours[0], feature_tables=FEATURES)
            got = steps[0](*ours)
            assert_close(got, steps[1](*theirs))
        assert got[0][0][0].sharding.is_equivalent_to(NamedSharding(mesh, P(mesh.axis_names)), 2)
        assert_same_rows(store, alone)

        def model(bags):  # Each device must run it on only its own examples.
            output, pullback = store.sparse_vjp(bags, feature_tables=FEATURES)
            store.apply(pullback(jnp.cos(output)))

        text = jax.jit(model).lower(ours[1]).compile().as_text()
        examples = BATCH * jax.process_count() // mesh.size
        assert set(re.findall(r"(\d+),9\]\S* cosine", text)) == {str(examples)}

        def d_weights(store, bags):
            def loss(weights):
                output = store.lookup(bags.with_weights(weights), feature_tables=FEATURES)
                return jnp.sum(output**2)

            return jax.grad(loss)(bags.weights)

        for each, bags in zip((store, alone), batches(5, mesh, weighted=True), strict=True):
            got, before = jax.jit(functools.partial(d_weights, each))(bags), got
        assert_close(before, got)

        def train(store, bags):
            output, pullback = store.sparse_vjp(bags, feature_tables=FEATURES)
            store.apply(pullback(jnp.ones_like(output)))
            return output

        # Only the first process has the bad key, and then only the last has the bad offsets.
        bad, whole = batches(6, mesh, spoil=True)
        with pytest.raises(tbe.BadValueError, match=f"feature 1, .* got key {NOBODYS}"):
            store.lookup(bad, feature_tables=FEATURES)
        train = jax.jit(train, static_argnums=0)
        assert_close(train(store, bad), train(alone, whole))
        for _ in range(2):
            with pytest.raises(tbe.BadValueError, match=f"got key {NOBODYS}"):
                tbe.check()
        offsets = np.arange(3 * BATCH + 1)
        offsets[3] = -5 if jax.process_index() == jax.process_count() - 1 else 3
        own = tbe.Bags(tbe.ssd.keys(np.arange(CAPACITY)), offsets, batch_size=BATCH)
        assert np.isnan(train(store, global_bags(own, mesh)).addressable_data(0)).all()
        with pytest.raises(tbe.BadValueError, match=r"bags\.offsets"):
            store.commit()
        assert_same_rows(store, alone)

        assert store.evict(min_count=2, max_rows=4) == alone.evict(min_count=2, max_rows=4) > 0
        assert_same_rows(store, alone)


def plain_step(store):
    """Lowers the rows of the keys 0 to 199 by one, and all their columns."""

    @jax.jit
    def train(bags):
        output, pullback = store.sparse_vjp(bags)
        store.apply(pullback(jnp.ones_like(output)))

    share = np.array_split(np.arange(200), jax.process_count())[jax.process_index()]
    return functools.partial(train, global_bags(one_hot(share), store.mesh))


def assert_at(store, step):
    (view,) = store.local.view()
    assert store.step == step and store.stats().rows == 200
    assert (view.weights[:] == -step).all()


def with_full_disk(wanted, action):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10 if wanted else limits[0], limits[1]))
    try:
        action()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def failures(path, mesh):
    me = jax.process_index()
    opened = functools.partial(ShardedStore, path / "failures", mesh=mesh, **PLAIN)
    with pytest.raises(ValueError, match="cache_bytes"):
        opened(cache_bytes=-me)
    with pytest.raises(ValueError, match="expected every process to call"):
        ShardedStore(path / "seeds", mesh=mesh, seed=me, **PLAIN)
    with opened() as store:
        with pytest.raises(ValueError, match="global_bags"):
            jax.jit(store.lookup)(one_hot([1, 2]))
        train = plain_step(store)
        train()
        with pytest.raises(StoreError, match="cannot write") as caught:
            with_full_disk(me == 1, store.commit)
        assert caught.value.errno == errno.EFBIG
        store.snapshot("one")

    with opened(cache_bytes=0) as store:
        train = plain_step(store)
        for victim in range(2):  # One failure in each must not even the steps out.
            with_full_disk(me == victim, lambda: [train(), train(), train(), jax.effects_barrier()])
        with pytest.raises(StoreError, match="cannot write"):
            store.commit()
        for _ in range(2):
            train()
            with pytest.raises(StoreError, match="stores differ"):
                store.commit()
        store.restore("one")
        assert_at(store, 1)
        train()
    with opened(read_only=True) as store:
        assert_at(store, 2)


def checkpoints(path, mesh):
    try:
        from jax_tbe.checkpoint import Checkpoints
    except ImportError:
        return
    with ShardedStore(path / "beside", mesh=mesh, **PLAIN) as store:
        saved, train = Checkpoints(path / "checkpoints", keep=1, store=store), plain_step(store)
        for number in (1, 2):
            train()
            saved.save(number, {"number": number})
        train()
        assert saved.resume({"number": 0}) == ({"number": 2}, 2)
        assert len(store.snapshots()) == 1
        assert_at(store, 2)

        bags = global_bags(one_hot([0, 0]), mesh)  # Only the first process records this one.
        stores.jitted(store)(bags, np.full((2 * jax.process_count(), 2), np.nan, np.float32))
        with pytest.raises(tbe.BadValueError, match="gradient of row 0"):
            saved.save(3, {"number": 3})
        assert saved.restore({"number": 0}) == {"number": 2}


def budgets(path, mesh):
    """Keys that wait for admission are cut at the oldest row that any process keeps."""
    tables, optimizer = [Table(2, 2, admit_after=3)], tbe.optim.sgd(1.0)
    with ShardedStore(path / "budgets", tables, mesh, optimizer=optimizer) as store:
        step = stores.jitted(store)
        for keys in ([8, 9], [0, 0], [0, 0], [1, 1], [1, 1], [2, 4]):
            own = tbe.Bags.from_lists(
                [[keys[: 2 * (jax.process_index() == 0)]] + [[]] * 3], keys=True, capacity=2
            )
            step(global_bags(own, mesh), np.ones((4 * jax.process_count(), 2), np.float32))
        assert store.evict(max_rows=1) == 1 and store.stats()[:2] == (1, 2)
        assert store.evict(max_rows=0) == 1 and store.stats()[:2] == (0, 0)


class Dying:
    """A native store, whose process is killed when the other has done its half of a commit."""

    def __init__(self, store):
        self.native, self.other = store.local._native, store.path / "store-0-of-2" / "snapshots"

    def __getattr__(self, name):
        return getattr(self.native, name)

    def snapshot(self, name):
        while not (self.other / name).exists():
            time.sleep(0.01)
        print("done", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)


def killed(path, mesh):
    store = ShardedStore(path / "killed", mesh=mesh, **PLAIN)
    train = plain_step(store)
    train()
    store.snapshot("one")
    train()
    store.commit()
    train()
    if jax.process_index() == 1:
        store.local._native = Dying(store)
    with pytest.raises(Exception, match=r"(?i)gloo"):
        store.commit()
    print("done", flush=True)
    os._exit(0)  # JAX would wait for the other process.


def recovered(path, mesh):
    with ShardedStore(path / "killed", mesh=mesh, read_only=True, **PLAIN) as store:
        assert_at(store, 2)
    with ShardedStore(path / "killed", mesh=mesh, **PLAIN) as store:
        assert_at(store, 2)
        assert store.snapshots() == ["one"] and len(store.local.snapshots()) == 2
        plain_step(store)()
    with ShardedStore(path / "from-one", mesh=mesh, **PLAIN) as store:
        assert store.load_from(path / "one") == 200
        assert_at(store, 2)


def main(parts, path, port, me):
    if port:
        loopback.join(port, me)
    jax.config.update("jax_numpy_dtype_promotion", "strict")
    jax.config.update("jax_numpy_rank_promotion", "raise")
    kind = AxisType.Auto if port else AxisType.Explicit
    mesh = Mesh(np.reshape(jax.devices(), (2, -1)), ("x", "y"), axis_types=(kind,) * 2)
    for part in parts.split(","):
        try:
            globals()[part](Path(path), mesh)
        except BaseException:
            traceback.print_exc()
            os._exit(1)  # An orderly exit would wait for the other process, which waits for this.
    print("done")


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
