"""Buckets, views, resharding, admission and eviction."""

import collections
import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_tbe as tbe
from tests import cases, stores
from tests.stores import ODD_KEYS, random_keys, train

pytestmark = pytest.mark.host_only
SGD, ADAM = tbe.optim.sgd(1.0), tbe.optim.partial_rowwise_adam(0.1)


@pytest.mark.parametrize(
    ("table", "ids", "counts"),
    [
        (tbe.ssd.Table(1, 3), [6, 9, 4, 5, 11], [2, 1, 2]),
        (
            tbe.ssd.Table(1, 4, bucket_mode="range", bucket_size=4, buckets=range(1, 4)),
            [4, 5, 6, 9, 11],
            [3, 2, 0],
        ),
        (tbe.ssd.Table(1, 1, bucket_mode="range"), [4, 5, 6, 9, 11], [5]),
    ],
)
def test_worked_examples(table, ids, counts, tmp_path):
    with tbe.ssd.Store(
        tmp_path, [dataclasses.replace(table, init_scale=0)], optimizer=SGD
    ) as store:
        for key in (9, 4, 11, 6, 5):  # All are still dirty in the cache.
            train(store, [key], -key)
        (weights,), (found_ids,), (found_counts,) = store.split_embedding_weights()
        assert (found_ids.tolist(), found_counts.tolist()) == (ids, counts)
        assert weights[:, 0].tolist() == ids


def test_default_range_buckets_cover_every_key(tmp_path):
    with tbe.ssd.Store(
        tmp_path, [tbe.ssd.Table(1, 3, bucket_mode="range")], optimizer=SGD
    ) as store:
        train(store, ODD_KEYS)
        assert store.view()[0].counts.tolist() == [3, 2, 1]
        assert store.view(range(1, 3))[0].ids.tolist() == [2**63, 2**63 + 5, 2**64 - 1]


def test_a_view_is_fixed_and_lazy(tmp_path):
    keys, rng = random_keys(0, 3000), np.random.default_rng(0)
    with tbe.ssd.Store(tmp_path, [tbe.ssd.Table(40)], optimizer=ADAM, cache_bytes=9999) as store:
        train(store, keys)
        (view,) = store.view()
        expected = store.read(view.ids)
        for _ in range(4):  # Enough for the view's files to be reclaimed.
            train(store, keys)
            store.compact()
        store.evict(max_rows=0)
        cases.assert_same_bits(read_all(view.state), expected.state)
        mask = rng.random(3000) < 0.5
        for index in (
            7,
            -1,
            slice(5, 900, 7),
            slice(None, None, -1),
            [3, 3, -2],
            mask,
            [],
            ...,
            (),
        ):
            cases.assert_same_bits(view.weights[index], expected.weights[index])
        rows = 7, slice(2, 4), [0, 5], [[0], [5]], np.isin(np.arange(3000), [1, 4])
        columns = 3, slice(1, 3), [1, 2], None, ...
        for index in itertools.product(rows, columns):
            cases.assert_same_bits(view.weights[index], expected.weights[index])
        for index in (3000, [-3001], 1.5):
            with pytest.raises(IndexError, match="rows under 3000"):
                view.weights[index]
    with pytest.raises(tbe.ssd.StoreError, match="closed"):
        view.weights[0]


def read_all(state):
    return {name: np.asarray(rows) for name, rows in state.items()}


@pytest.mark.parametrize("mode", ["modulo", "range"])
def test_resharding_keeps_everything_that_training_goes_on_from(mode, tmp_path):
    tables = [
        tbe.ssd.Table(5, 7, bucket_mode=mode, admit_after=2),
        tbe.ssd.Table(2, 16, bucket_mode=mode, dtype="bfloat16"),
    ]
    keys, rng = random_keys(1, 200), np.random.default_rng(1)

    def opened(name, part=0, parts=1):
        own = [table.shard(part, parts) for table in tables]
        return tbe.ssd.Store(tmp_path / name, own, optimizer=ADAM, cache_bytes=4000)

    with opened("whole") as whole, opened("joined") as joined:
        for step in range(4):
            train(whole, rng.choice(keys, 100), step + 1, table=step % 2)
        for part in range(3):
            with opened(f"part{part}", part, 3) as shard:
                assert 0 < shard.load_from(whole) < whole.stats().rows
                joined.load_from(shard)
        assert joined.stats().waiting_keys == whole.stats().waiting_keys > 0
        for store in (whole, joined):
            train(store, keys)
        assert stores.contents(joined) == stores.contents(whole)


def test_split_parts_load_into_any_number_of_stores(tmp_path):
    table, keys = tbe.ssd.Table(3, 8), random_keys(2, 100)
    with tbe.ssd.Store(tmp_path / "whole", [table], optimizer=ADAM) as whole:
        train(whole, keys)
        parts, (state, *_) = whole.split_embedding_weights(), whole.split_optimizer_state()
        ids = []
        for part in range(3):
            with tbe.ssd.Store(
                tmp_path / str(part), [table.shard(part, 3)], optimizer=ADAM
            ) as shard:
                with pytest.raises(ValueError, match="step: expected the step count"):
                    shard.load(*parts, state=state)
                shard.load(*parts, state=state, step=whole.step)
                own = shard.view()[0].ids
                cases.assert_same_bits(shard.read(own), whole.read(own))
                assert shard.step == 1
                ids += own.tolist()
        assert ids == parts[1][0].tolist()


def test_loading_every_part_of_the_views_gives_the_same_store(tmp_path):
    def opened(name):
        return tbe.ssd.Store(tmp_path / name, [tbe.ssd.Table(3)] * 2, optimizer=ADAM)

    with opened("old") as old, opened("new") as new:
        for keys in ([9], [1, 2, 2], [2]):
            train(old, keys)
        names = "weights", "ids", "state", "seen", "last_step"
        new.load(**{name: [getattr(v, name) for v in old.view()] for name in names}, step=old.step)
        assert stores.contents(new) == stores.contents(old)
        assert new.evict(min_count=2) == 2


@pytest.mark.parametrize(
    ("dtype", "bad", "in_state"),
    [
        *((dtype, bad, False) for dtype in cases.DTYPES for bad in (np.nan, -np.nan, -np.inf)),
        ("float32", 1e39, False),
        ("bfloat16", np.float32(3.4e38), False),
        ("float16", np.float16(np.inf), False),
        ("float16", -65520, False),
        ("float16", np.nan, True),
        ("float16", 1e39, True),
    ],
)
def test_a_value_that_is_not_finite_is_refused_whole(dtype, bad, in_state, tmp_path, monkeypatch):
    monkeypatch.setattr("jax_tbe.ssd._loading._SLICE_BYTES", 1)
    keys, good = [4, 5, 2**63], np.ones((3, 2), np.asarray(bad).dtype)
    spoilt = good.copy()
    spoilt[2, 1] = bad
    sound = {"mu": good, "nu": good[:, 0]}
    weights, state = (good, sound | {"nu": spoilt[:, 1]}) if in_state else (spoilt, sound)
    name = r"state.*\['nu'\]" if in_state else "weights.*"
    message = f"{name}: expected finite values that .* holds, got .* for key {2**63}"
    with tbe.ssd.Store(tmp_path, [tbe.ssd.Table(2, dtype=dtype)] * 2, optimizer=ADAM) as store:
        with pytest.raises(tbe.BadValueError, match=message):
            store.write(keys, weights, state, 1)
        with pytest.raises(tbe.BadValueError, match=message):
            store.load([good, weights], [keys] * 2, state=[sound, state], step=7)
        assert (store.step, store.stats().rows) == (0, 0)


def test_negative_squares_are_refused(tmp_path):
    keys, ones = [4, 5], np.ones((2, 2))
    state = {"mu": -ones, "nu": np.array([-0.0, -1e-3])}
    message = r"\['nu'\]: expected squares, .* got -0.001 for key 5"
    with tbe.ssd.Store(tmp_path, [tbe.ssd.Table(2)], optimizer=ADAM) as store:
        with pytest.raises(tbe.BadValueError, match=message):
            store.write(keys, ones, state)
        with pytest.raises(tbe.BadValueError, match=message):
            store.load([ones], [keys], state=[state], step=1)
        store.write(keys, -ones, state | {"nu": np.array([-0.0, 1])})
        assert store.stats().rows == 2


def test_a_served_table_may_have_half_scales(tmp_path):
    rows = np.random.default_rng(0).normal(size=(3, 8)).astype(np.float32)
    with tbe.ssd.Store(tmp_path, [tbe.ssd.Table(8, num_buckets=1)]) as store:
        store.write([1, 2, 3], rows)
        (view,) = store.view()
        served = view.to_table("int8", half_scales=True).rows
        cases.assert_same_bits(served.data, tbe.quantize(rows, "int8", half_scales=True).data)
        with pytest.raises(ValueError, match="half_scales: expected False"):
            view.to_table(half_scales=True)


@pytest.mark.parametrize("dtype", cases.DTYPES)
def test_the_largest_values_and_no_rows_can_be_written(dtype, tmp_path):
    rows = np.array([[1, -1, -0.0]], dtype) * jnp.finfo(dtype).max
    with tbe.ssd.Store(tmp_path, [tbe.ssd.Table(3, dtype=dtype)]) as store:
        store.write([], rows[:0])
        store.write([1], rows)
        cases.assert_same_bits(store.read([1]).weights, rows)


def test_exported_rows_must_fit_a_narrower_dtype(tmp_path):
    narrow = tbe.ssd.Table(1, dtype="float16")
    with (
        tbe.ssd.Store(tmp_path / "wide", [tbe.ssd.Table(1)]) as wide,
        tbe.ssd.Store(tmp_path / "narrow", [narrow]) as store,
    ):
        wide.write([3], [[1e5]])
        store.write([3], [[1]])
        with pytest.raises(tbe.BadValueError, match=r"float16 holds, got 100000\.0 for key 3"):
            store.load(*wide.split_embedding_weights())
        with pytest.raises(tbe.BadValueError, match="that float16 holds"):
            wide.view()[0].refresh(store.view()[0].to_table())


@pytest.mark.parametrize(("buckets", "left"), [(None, [2, 3]), (range(1, 2), [0, 2, 3])])
def test_a_whole_view_refreshes_away_the_evicted_keys_of_its_buckets(buckets, left, tmp_path):
    with tbe.ssd.Store(tmp_path, [tbe.ssd.Table(1, 2, init_scale=0)], optimizer=SGD) as store:
        train(store, [0, 1, 2])
        table = store.view()[0].to_table()
        train(store, [2, 3])
        store.evict(max_age=1)
        table = store.view(buckets)[0].refresh(table)
    assert sorted(table.kept_ids().tolist()) == left
    assert tbe.lookup([table], stores.one_hot([1, 2, 3])).ravel().tolist() == [
        0, -1 if buckets else -2, -1
    ]  # fmt: skip


def test_changes_since_a_snapshot(tmp_path):
    with tbe.ssd.Store(tmp_path, [tbe.ssd.Table(64, 2)], optimizer=SGD, cache_bytes=0) as store:
        train(store, [1, 2])
        train(store, np.arange(3, 1000))
        store.snapshot("served")
        assert len(store.changes_since("served")[0]) == 0
        store.evict(max_age=1)
        for _ in range(3):  # Reclaiming moves the other rows, which is no change.
            train(store, [2, 2000, *range(100, 1000)])
            store.compact()
        (changes,) = store.changes_since("served")
        assert sorted(changes.ids.tolist()) == [2, *range(100, 1000), 2000]
        assert changes.deleted.tolist() == [1]
        cases.assert_same_bits(changes.weights[:], store.read(changes.ids).weights)


@pytest.mark.parametrize("cache_bytes", [0, 1 << 20])
def test_admission_counts_every_occurrence(cache_bytes, tmp_path):
    tables = [tbe.ssd.Table(1, init_scale=0, admit_after=3)]
    with tbe.ssd.Store(tmp_path, tables, optimizer=SGD, cache_bytes=cache_bytes) as store:
        train(store, [10, 10, 10, 11])
        train(store, [11])
        assert store.lookup(stores.one_hot([10, 11])).ravel().tolist() == [-3, 0]
        assert store.view()[0].seen.tolist() == [3] and store.stats().waiting_keys == 1
    with tbe.ssd.Store(tmp_path, tables, optimizer=SGD, cache_bytes=cache_bytes) as store:
        train(store, [11])
        assert store.read([10, 11]).weights.ravel().tolist() == [-3, -1]


@pytest.mark.parametrize("seed", range(4))
def test_a_compacted_sum_counts_keys_as_the_plain_sum_does(seed, tmp_path):
    rng = np.random.default_rng(seed)
    tables = [tbe.ssd.Table(dim, init_scale=0, admit_after=4) for dim in (2, 2, 2)]
    optimizer = tbe.optim.per_table([SGD, None, SGD])
    options = {"feature_tables": [2, 0, 1, 0], "pooling": cases.POOLINGS[seed]}
    batches = [
        [[(rng.zipf(1.2, rng.integers(60)) % 500).tolist() for _ in range(4)] for _ in range(4)]
        for _ in range(3)
    ]

    def train_from(name, zero):
        with tbe.ssd.Store(tmp_path / name, tables, optimizer=optimizer) as store:
            grad = zero(store)
            for batch in batches:
                bags = tbe.Bags.from_lists(batch, keys=True, capacity=1000)
                output, pullback = store.sparse_vjp(bags, **options)
                grad += pullback(np.zeros(output.shape, np.float32))
            store.apply(grad * 2)
            return [dict(zip(v.ids.tolist(), v.seen.tolist(), strict=True)) for v in store.view()]

    def admitted(*features):
        met = collections.Counter(k for b in batches for f in features for bag in b[f] for k in bag)
        return {key: count for key, count in met.items() if count >= 4}

    expected = [admitted(1, 3), {}, admitted(0)]
    assert train_from("plain", lambda store: 0) == expected
    assert train_from("compacted", lambda store: store.zero_grad(500)) == expected


def test_a_compacted_count_stops_at_the_limit(tmp_path):
    with tbe.ssd.Store(tmp_path, [tbe.ssd.Table(1)], optimizer=SGD) as store:
        output, pullback = store.sparse_vjp(stores.one_hot(np.arange(300)))
        grad = pullback(np.zeros_like(output)).compact(300)
        store.apply(jax.lax.fori_loop(0, 40, lambda _, grad: grad + grad, grad))
        assert set(store.view()[0].seen.tolist()) == {2**24 - 1}


@pytest.mark.parametrize("admit_after", [1, 3, 3000])
def test_admission_counts_hot_keys_and_rows_that_threads_share(admit_after, tmp_path):
    keys = np.random.default_rng(0).zipf(1.2, 60_000) % 2**40
    distinct, counts = np.unique(keys, return_counts=True)
    tables = [tbe.ssd.Table(16, init_scale=0, admit_after=admit_after)]
    with tbe.ssd.Store(tmp_path, tables, optimizer=SGD) as store:
        admitted_steps = 0
        for steps in (1, 2):
            train(store, keys)
            admitted = steps * counts >= admit_after
            admitted_steps = admitted_steps + admitted
            rows, view = store.read(distinct), store.view()[0]
            np.testing.assert_array_equal(rows.found, admitted)
            np.testing.assert_array_equal(rows.weights[:, -1], -admitted_steps * counts)
            np.testing.assert_array_equal(view.seen[view.ids.argsort()], steps * counts[admitted])
            assert store.stats().waiting_keys == np.count_nonzero(~admitted)


@pytest.mark.parametrize(
    ("rule", "kept"),
    [
        ({}, [1, 2, 3, 4]),
        ({"max_age": 1}, [4]),
        ({"max_age": 2}, [2, 3, 4]),
        ({"min_count": 2}, [1, 2]),
        ({"max_rows": 2}, [2, 4]),
        ({"min_count": 2, "max_rows": 1}, [2]),
    ],
)
def test_eviction(rule, kept, tmp_path):
    with tbe.ssd.Store(tmp_path, [tbe.ssd.Table(2)], optimizer=ADAM) as store:
        first = store.read([1, 2, 3, 4])
        for keys in ([1, 1, 1, 2], [2, 3], [4]):
            train(store, keys)
        assert store.evict(**rule) == 4 - len(kept)
    with tbe.ssd.Store(tmp_path, [tbe.ssd.Table(2)], optimizer=ADAM) as store:
        rows = store.read([1, 2, 3, 4])
        assert (np.flatnonzero(rows.found) + 1).tolist() == kept
        cases.assert_same_bits(rows.weights[~rows.found], first.weights[~rows.found])


def test_a_frozen_table_is_evicted_only_by_name(tmp_path):
    optimizer = tbe.optim.per_table([None, SGD])
    with tbe.ssd.Store(tmp_path, [tbe.ssd.Table(1)] * 2, optimizer=optimizer) as store:
        store.write([1, 2], np.ones((2, 1)), table=0)
        for key in (1, 2):
            train(store, [key], table=1)
        assert store.evict(max_age=1, min_count=1, max_rows=1) == 1 and store.stats(0).rows == 2
        assert store.evict(max_age=1, table=0) == 2


def test_load_does_not_move_a_trained_stores_step(tmp_path):
    with tbe.ssd.Store(tmp_path, [tbe.ssd.Table(1)], optimizer=SGD) as store:
        train(store, [1])
        for step in (0, 1000):
            with pytest.raises(ValueError, match="step: expected 1, which this store is at"):
                store.load([np.ones((1, 1))], [[9]], step=step)
        assert store.load([np.ones((1, 1))], [[9]], step=1) == 1


def test_stats(tmp_path):
    keys = random_keys(3, 20000)
    with tbe.ssd.Store(tmp_path, [tbe.ssd.Table(32)], optimizer=SGD, cache_bytes=100_000) as store:
        for _ in range(6):
            train(store, keys)
        for _ in range(3):
            store.lookup(stores.one_hot(keys[-100:]))
        store.prefetch(stores.one_hot(keys[10000:10050]))
        store.compact()
        stats = store.stats()
        assert (stats.rows, stats.rows_prefetched) == (20000, 50)
        assert stats.hits + stats.misses == 6 * 20000 + 300 and 0 < stats.hit_rate < 0.1
        assert 90_000 < stats.cache_bytes <= 100_000 and stats.index_bytes < 32 * 20000
        on_disk = sum(len(data) for name, data in stores.files(tmp_path).items() if "." in name)
        assert stats.live_bytes == 20000 * (128 + 28) <= stats.disk_bytes == on_disk
        assert on_disk < 2 * stats.live_bytes < stats.bytes_written


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: tbe.ssd.Table(0), "dim: expected 1 to"),
        (lambda s: tbe.ssd.Table(1, 4, buckets=range(5)), "buckets: expected consecutive"),
        (lambda s: tbe.ssd.Table(1, bucket_size=5), "bucket_size: expected None"),
        (lambda s: tbe.ssd.Table(1, dtype="int8"), "dtype: expected float32"),
        (lambda s: tbe.ssd.Table(1, init_scale=np.nan), "init_scale: expected 0 to"),
        (lambda s: tbe.ssd.Store(s.path, s.tables[0]), "tables: expected a list"),
        (lambda s: s.read([1]), "table: expected a static integer, got None"),
        (lambda s: s.read([1.5], 0), "keys: expected integers"),
        (lambda s: s.write([1], np.ones((1, 3)), table=0), r"weights: expected .* \[1, 2\]"),
        (lambda s: s.write([1], np.ones((1, 2)), {"mu": 0}, 0), "state: expected a dict of"),
        (lambda s: s.load([np.ones((1, 2))], [[1]]), "one for each of 2 tables"),
        (lambda s: s.load([np.ones((1, 2))] * 2, [[1]] * 2, [[1], [2]]), r"counts\[1\]"),
        (
            lambda s: s.load([np.ones((1, 2))] * 2, [[1]] * 2, seen=[[1], [-1]]),
            r"seen\[1\]: .* 0 to",
        ),
        (
            lambda s: s.load([np.ones((1, 2))] * 2, [[1]] * 2, seen=[[1], []]),
            r"seen\[1\]: .* shape",
        ),
        (lambda s: s.load([np.ones((1, 2))] * 2, [[1]] * 2, last_step=[[1]] * 2), "0 to 0, got 1"),
        (lambda s: jax.jit(s.prefetch)(stores.one_hot([1])), "Call prefetch outside jit"),
        (lambda s: s.snapshot("../x"), "name: expected 1 to 255 bytes"),
        (lambda s: s.restore("none"), "name: expected one of this store's snapshots"),
        (lambda s: s.evict(max_age=0), "max_age: expected 1 to"),
    ],
)
def test_bad_arguments(call, message, tmp_path):
    with tbe.ssd.Store(tmp_path, [tbe.ssd.Table(2)] * 2, optimizer=ADAM) as store:
        with pytest.raises((TypeError, ValueError), match=message):
            call(store)
        assert store.stats().rows == 0
