"""Commits, snapshots, kills and damage. tests/store_engine has power cuts and races."""

import errno
import functools
import gc
import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

import jax_tbe as tbe
from tests import cases, stores
from tests.stores import ODD_KEYS, contents, one_hot, random_keys, train

pytestmark = pytest.mark.host_only
SGD, TABLES = tbe.optim.sgd(1.0), [tbe.ssd.Table(8, init_scale=0)]
StoreError = tbe.ssd.StoreError


def opened(path, **options):
    return tbe.ssd.Store(
        path, **{"tables": TABLES, "optimizer": SGD, "cache_bytes": 2000} | options
    )


@pytest.fixture
def path(tmp_path):
    """A closed store that has taken one step."""
    with opened(tmp_path / "a" / "störe") as store:
        train(store, np.arange(100))
    return store.path


@pytest.mark.parametrize("seed", range(3))
def test_random_operations_match_a_dict(seed, tmp_path):
    rng, pool = np.random.default_rng(seed), random_keys(seed, 60).tolist()
    store, now, committed, snapshots = opened(tmp_path), (0, {}), (0, {}), {}
    for turn in range(80):
        (step, rows), keys = now, [pool[i] for i in rng.integers(0, 60, 16)]
        action = rng.choice(["train"] * 4 + ["write", "evict", "commit", "drop", "keep", "restore"])
        if action == "train":
            train(store, keys, -1)
            now = (
                step + 1,
                rows | {k: (rows.get(k, (0,))[0] + keys.count(k), step + 1) for k in keys},
            )
        elif action == "write":
            store.write(keys, np.full((16, 8), turn))
            now = step, rows | dict.fromkeys(keys, (turn, step))
        elif action == "evict":
            store.evict(max_age=3)
            now = step, {k: row for k, row in rows.items() if step - row[1] < 3}
        elif action == "drop":
            store.close(commit=False)
            store, now = opened(tmp_path, cache_bytes=int(rng.choice([0, 2000, 10**6]))), committed
        elif action == "restore" and snapshots:
            name = str(rng.choice(list(snapshots)))
            store.restore(name)
            now = committed = snapshots[name]
        elif action == "keep":
            store.snapshot(f"turn {turn}")
            committed = snapshots[f"turn {turn}"] = now
        else:
            store.compact()
            committed = now
        found = store.read(pool)
        assert (store.step, store.stats().rows) == (now[0], len(now[1]))
        assert found.weights[:, 7].tolist() == [now[1].get(k, (0,))[0] for k in pool]
    assert store.snapshots() == sorted(snapshots)
    store.close()


def test_close_waits_for_dispatched_steps_and_commits(path):
    with opened(path) as store:
        slow = jax.jit(lambda x: jax.lax.fori_loop(0, 30, lambda _, y: y @ x, x)[:1, :8])
        stores.jitted(store)(one_hot([0]), slow(np.eye(400, dtype=np.float32)))
    with opened(path, read_only=True, optimizer=None) as store:
        assert (store.step, store.read([0]).weights[0, 0]) == (2, -2)


def test_an_exception_or_a_dropped_store_commits_nothing(path):
    before = stores.files(path)
    with pytest.raises(KeyError), opened(path) as store:
        train(store, np.arange(100))
        raise KeyError
    store = opened(path)
    train(store, np.arange(100))
    with pytest.warns(UserWarning, match="was not closed"):
        del store
        gc.collect()
    assert stores.files(path) == before


def test_close_commits_good_steps_and_then_raises_a_recorded_failure(path):
    with pytest.raises(tbe.BadValueError, match="NaN"), opened(path) as store:
        stores.jitted(store)(one_hot([0]), np.full((1, 8), np.nan, np.float32))
        train(store, [1])
    with opened(path) as store:
        assert store.read([0, 1]).weights[:, 0].tolist() == [-1, -2]


def test_snapshots_share_files_and_can_be_read_beside_the_writer(path):
    with opened(path) as store:
        store.snapshot("one")
        before = contents(store)
        assert {p.stat().st_nlink for p in path.glob("*.rows")} == {2}
        train(store, [1])
        with pytest.raises(ValueError, match="expected none of this store's snapshots"):
            store.snapshot("one")
        with pytest.raises(ValueError, match="read_only: expected True"):
            opened(path / "snapshots" / "one")
        with opened(path / "snapshots" / "one", read_only=True) as reader:
            assert contents(reader) == before
            with pytest.raises(StoreError, match="read_only"):
                train(reader, [1])
            with pytest.raises(StoreError, match="open in another Store"):
                store.delete_snapshot("one")
        store.delete_snapshot("one")
        assert store.snapshots() == [] and {p.stat().st_nlink for p in path.glob("*.rows")} == {1}


@pytest.mark.parametrize("forgotten", [False, True])
def test_a_step_of_an_earlier_opening_stops_the_next_commit(forgotten, path):
    with opened(path) as store:
        taken = store.step
        step = jax.jit(functools.partial(train, store, [1])).lower().compile()
    if forgotten:
        del store
        jax.clear_caches()
        gc.collect()
        tbe.check()
    with opened(path) as store, opened(path.with_name("other")) as other:
        step()
        other.commit()
        with pytest.raises(StoreError, match="traced with an earlier Store"):
            store.commit()
        assert store.step == taken


def test_use_after_close(path):
    with opened(path) as store:
        lookup = jax.jit(store.lookup)
        lookup(one_hot([1]))
    for call in (store.commit, store.view, store.stats, lambda: store.lookup(one_hot([1]))):
        with pytest.raises(StoreError, match="is closed"):
            call()
    assert np.isnan(lookup(one_hot([1]))).all()
    with pytest.raises(StoreError, match="is closed"):
        tbe.check()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tables": [tbe.ssd.Table(9, init_scale=0)]}, r"tables\[0\].dim: expected 8, .* got 9"),
        ({"tables": TABLES * 2}, r"len\(tables\): expected 1, .* got 2"),
        ({"tables": [TABLES[0].shard(0, 2)]}, r"tables\[0\].buckets: expected \[0, 1024\]"),
        ({"optimizer": tbe.optim.adam(0.1)}, "optimizer of table 0: expected sgd, .* got adam"),
        ({"seed": 1}, "seed: expected 0, .* got 1"),
    ],
)
def test_a_mismatch_is_refused(options, message, path):
    before = stores.files(path)
    with pytest.raises(StoreError, match=message):
        opened(path, **options)
    assert stores.files(path) == before


def test_a_second_writer_and_a_strange_directory_are_refused(path, tmp_path):
    with opened(path), pytest.raises(StoreError, match="in use by another Store"):
        opened(path)
    with pytest.raises(StoreError, match=r"empty directory, got .* which holds a$"):
        opened(tmp_path)
    with pytest.raises(StoreError, match="Not a directory"):
        opened(path / "MANIFEST")
    with pytest.raises(StoreError, match="No such file"):
        opened(tmp_path / "missing", read_only=True)
    assert os.listdir(tmp_path) == ["a"]


def flip(file, at):
    data = bytearray(file.read_bytes())
    data[at] ^= 4
    file.write_bytes(data)


@pytest.mark.parametrize(
    ("pattern", "harm", "message"),
    [
        ("MANIFEST", lambda f: flip(f, 60), "MANIFEST is damaged: it fails its checksum"),
        ("MANIFEST", lambda f: flip(f, 8), "has format version 5.*Upgrade jax_tbe"),
        ("MANIFEST", lambda f: f.write_text("include *.py"), "not a jax_tbe store's manifest"),
        ("MANIFEST", os.remove, "MANIFEST is missing"),
        ("*.keys", lambda f: flip(f, 30), "keys is damaged: it fails its checksum"),
        ("*.keys", os.remove, r"cannot open .*\.keys: No such file"),
        ("*.rows", os.remove, r"cannot open .*\.rows: No such file"),
        ("*.rows", lambda f: os.truncate(f, 100), "rows is damaged: expected at least"),
    ],
)
def test_damage_is_found_on_opening(pattern, harm, message, path):
    harm(next(path.glob(pattern)))
    before = stores.files(path)
    with pytest.raises(StoreError, match=message):
        opened(path)
    assert stores.files(path) == before


def test_a_flipped_bit_in_a_row_fails_only_the_calls_that_read_it(path):
    flip(next(path.glob("*.rows")), 3)
    with opened(path) as store:
        with pytest.raises(StoreError, match=r"the row of key (\d+) fails its checksum") as caught:
            store.lookup(one_hot(np.arange(100)))
        key = int(str(caught.value).split("key ")[1].split()[0])
        stores.jitted(store)(one_hot(np.arange(100)), np.ones((100, 8), np.float32))
        with pytest.raises(StoreError, match="fails its checksum"):
            store.commit()
        store.write([key], -np.ones((1, 8)))
        assert store.step == 1 and (store.read(np.arange(100)).weights == -1).all()


def test_a_full_disk_loses_nothing(path):
    """Python ignores SIGXFSZ, so a limit on file sizes makes writes fail as a full disk does."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with opened(path, cache_bytes=10**6) as store:
        train(store, np.arange(100))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            with pytest.raises(StoreError, match="cannot write") as caught:
                store.close()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert caught.value.errno == errno.EFBIG
    with opened(path) as store:
        assert store.step == 2 and (store.read(np.arange(100)).weights == -2).all()


TRAINER = """
import sys, numpy as np, jax_tbe as tbe
from tests import stores
table, sgd = tbe.ssd.Table(128, init_scale=0), tbe.optim.sgd(1.0)
store = tbe.ssd.Store(sys.argv[1], [table], optimizer=sgd, cache_bytes=200_000)
step, ones = stores.jitted(store), np.ones((1000, 128), np.float32)
for n in range(store.step, 10**6):
    step(stores.one_hot(np.random.default_rng(n).integers(0, 3000, 1000)), -ones)
    if n % 3 == 2:
        store.commit()
        print(n + 1, flush=True)
"""


@pytest.mark.subprocess
def test_a_killed_writer_leaves_exactly_one_commit(tmp_path):
    for delay in np.random.default_rng(0).uniform(0, 0.2, 4):
        with subprocess.Popen(
            [sys.executable, "-c", TRAINER, tmp_path], cwd=cases.ROOT, stdout=subprocess.PIPE
        ) as child:
            lines = [child.stdout.readline()]
            time.sleep(delay)
            child.send_signal(signal.SIGKILL)
            acknowledged = int([*lines, *child.stdout][-1])
        with opened(tmp_path, tables=[tbe.ssd.Table(128, init_scale=0)]) as store:
            assert store.step in (acknowledged, acknowledged + 3)
            keys = [np.random.default_rng(n).integers(0, 3000, 1000) for n in range(store.step)]
            counts = np.bincount(np.concatenate(keys), minlength=3000)
            assert (store.read(np.arange(3000)).weights == counts[:, None]).all()


def test_a_store_of_format_version_1_opens(tmp_path):
    """tests/data/store_v1 was written once and must never be remade."""
    shutil.copytree(cases.ROOT / "tests/data/store_v1", tmp_path / "store")
    tables = [
        tbe.ssd.Table(3, 4, admit_after=2),
        tbe.ssd.Table(2, 2, dtype="bfloat16", bucket_mode="range"),
    ]
    optimizer = tbe.optim.per_table([tbe.optim.partial_rowwise_adam(0.1), SGD])
    with tbe.ssd.Store(tmp_path / "store", tables, optimizer=optimizer, seed=3) as store:
        values = np.arange(18, dtype=np.float32).reshape(6, 3)
        rows = store.read(ODD_KEYS, 0)
        cases.assert_same_bits(rows[:2], (values, {"mu": -values, "nu": values[:, 0]}))
        assert store.read(ODD_KEYS, 1).weights.tolist() == values[:, :2].tolist()
        assert (store.step, store.stats().rows, store.stats().waiting_keys) == (1, 12, 1)
        store.restore("first")
        assert (store.step, store.stats().rows) == (0, 6)
