"""`ShardedStore`, in this process and in those of tests/sharded/stores.py."""

import concurrent.futures
import shutil
import signal
import socket

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jax_tbe._reading import Reading
from jax_tbe.ssd import ShardedStore, Store, StoreError, Table, keys
from jax_tbe.ssd._sharded_keys import are_owned
from tests import cases
from tests.sharded.stores import PLAIN, assert_at, plain_step
from tests.stores import ODD_KEYS, files, one_hot, random_keys, train
from tests.test_sharding import CPU

pytestmark = pytest.mark.host_only


def opened(path, **options):
    return ShardedStore(path, mesh=Mesh(jax.devices()[:1], "x"), **PLAIN | options)


def run(parts, path, port=0, number=0):
    arguments = "-m", "tests.sharded.stores", parts, path, port, number
    options = {"JAX_NUM_CPU_DEVICES": "2", "no_grpc_proxy": "127.0.0.1"} | CPU
    result = cases.run_python(*arguments, check=False, **options)
    assert "done" in result.stdout, result.stderr
    return result.returncode


def run_two(parts, path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return list(pool.map(lambda number: run(parts, path, port, number), range(2)))


@pytest.mark.subprocess
def test_on_2_processes_with_a_kill_between_their_commits(tmp_path):
    assert run_two("results,failures,killed", tmp_path) == [0, -signal.SIGKILL]
    for number, step in enumerate([3, 2]):
        tables = [table.shard(number, 2) for table in PLAIN["tables"]]
        with Store(tmp_path / "killed" / f"store-{number}-of-2", tables, read_only=True) as store:
            assert store.step == step

    before = files(tmp_path / "killed")
    with pytest.raises(StoreError, match=r"expected devices of 2 processes.* `load_from`"):
        opened(tmp_path / "killed")
    with opened(tmp_path / "one") as store:
        assert store.load_from(tmp_path / "killed") == 200
        assert_at(store, 2)
    assert files(tmp_path / "killed") == before
    assert run_two("recovered,checkpoints,budgets", tmp_path) == [0, 0]

    shutil.rmtree(tmp_path / "killed" / "store-1-of-2")
    with opened(tmp_path / "new") as store, pytest.raises(StoreError, match="A store is missing"):
        store.load_from(tmp_path / "killed")


@pytest.mark.subprocess
def test_on_one_process_with_explicit_axes(tmp_path):
    assert run("results", tmp_path) == 0


def test_snapshots_and_what_lasts(tmp_path):
    with opened(tmp_path) as store:
        train(store, np.arange(200))
        store.snapshot("one")
        with pytest.raises(ValueError, match="expected none of this store's snapshots"):
            store.snapshot("one")
        with pytest.raises(TypeError, match="work under jit"):
            jax.jit(store.commit)()
        with pytest.raises(NotImplementedError, match="inside shard_map"):
            jax.shard_map(store.lookup, mesh=store.mesh, in_specs=P(), out_specs=P())(one_hot([1]))
        plain_step(store)()
    with pytest.raises(StoreError, match="closed"):
        store.commit()
    with pytest.raises(KeyError), opened(tmp_path) as store:
        assert_at(store, 2)
        train(store, np.arange(200))
        store.local.commit()  # As the first half of a commit does.
        raise KeyError
    with opened(tmp_path) as store:
        assert_at(store, 2)
        store.restore("one")
        store.delete_snapshot("one")
        store.close(commit=False)
    with opened(tmp_path, read_only=True) as store:
        assert_at(store, 1)
        assert store.snapshots() == []


def test_a_plain_store_is_refused_and_can_be_loaded(tmp_path):
    with Store(tmp_path / "plain", **PLAIN) as plain:
        train(plain, np.arange(200))
        with pytest.raises(StoreError, match="To shard a Store"):
            opened(plain.path)
        with opened(tmp_path / "sharded") as store:
            assert store.load_from(plain) == 200
            assert_at(store, 1)


@pytest.mark.parametrize("features", [(0,), (1,), (0, 1, 2, 3, 4)])
def test_devices_and_stores_agree_on_buckets(features):
    tables = [
        Table(1, 2**24 - 3).shard(1, 2),
        Table(1, 7, bucket_mode="range").shard(2, 3),
        Table(1, 7).shard(0, 3),
        Table(1, 8, bucket_mode="range", bucket_size=2**63).shard(1, 2),
        Table(1, 2, bucket_mode="range", bucket_size=2**32 + 5).shard(1, 2),
    ]
    raw, count = np.append(ODD_KEYS, random_keys(0, 194)), len(features)
    reading = Reading(features, (1,) * count, 200 * count, "sum", False, False, False)
    owned = jax.jit(lambda *arrays: are_owned(tables, reading, *arrays))(
        np.arange(count + 1, dtype=np.int32) * 200, keys(np.tile(raw, count)).words
    )
    buckets = [(tables[t].bucket_of(raw).tolist(), tables[t].owned) for t in features]
    assert owned.tolist() == [bucket in own for each, own in buckets for bucket in each]
