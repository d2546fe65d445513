"""Checkpoints on one device. tests/checkpoint_worker.py has the runs that need a process."""

import concurrent.futures
import contextlib
import dataclasses
import itertools
import json
import os
import shutil
import socket

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_tbe as tbe
from tests import cases

ocp = pytest.importorskip("orbax.checkpoint")
Checkpoints = pytest.importorskip("jax_tbe.checkpoint").Checkpoints

pytestmark = pytest.mark.host_only


def everything(shift=0):
    floats = np.arange(30, dtype=np.float32).reshape(6, 5) / 7 + shift
    tables = [jnp.asarray(floats, dtype) for dtype in cases.DTYPES]
    state = jax.tree.map(lambda x: x + 3 + shift, tbe.optim.partial_rowwise_adam(1.0).init(tables))
    return {
        "tables": tables,
        "again": tables[0],
        "state": state,
        "quantized": [tbe.quantize(floats, name) for name in cases.FORMATS],
        "pruned": tbe.prune(tbe.quantize(floats, "int4"), [1, 4 + shift], index="hash"),
        "empty": jnp.zeros((0, 3)),
        "key": jax.random.key(shift),
        "host": (np.array([2**40 + shift]), np.float64(0.1 + shift), 7 + shift, f"{shift}", None),
    }


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert type(a) is type(b)
        if isinstance(a, jax.Array) and jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    checkpoints = Checkpoints(tmp_path_factory.mktemp("saved") / "new" / "run")
    checkpoints.save(5, everything())
    return checkpoints


def test_every_kind_of_leaf_keeps_its_bits(saved):
    like = everything(1)
    found, step = saved.resume(like, donate=True)
    assert step == 5 and like["tables"][1].is_deleted()
    assert_same(found, everything())
    assert found["again"].unsafe_buffer_pointer() != found["tables"][0].unsafe_buffer_pointer()


def test_restoring_a_part_from_shapes_alone(saved):
    part = {name: everything()[name] for name in ("state", "pruned", "key")}
    assert_same(saved.restore(jax.eval_shape(lambda: part), partial=True), part)


def test_a_step_in_place_of_the_tree_is_explained(saved):
    with pytest.raises(TypeError, match="pass step=1"):
        saved.restore(1)


def test_restoring_by_name(saved):
    found, tree = saved.restore(), everything()
    names = ["pruned", "quantized/3", "state/count", "host/0", "host/2", "key"]
    expected = [tree["pruned"], tree["quantized"][3], tree["state"].count, *tree["host"][:3:2]]
    assert_same([found[name] for name in names], [*expected, tree["key"]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t | {"more": 1}, "has 'more', which the checkpoint lacks"),
        (lambda t: t | {"state": None}, "pass partial=True"),
        (lambda t: t | {"again": t["again"][1:]}, r"\[6, 5\].* at 'again'"),
        (lambda t: t | {"again": t["tables"][1]}, "float32.* at 'again', got .*bfloat16"),
        (lambda t: t | {"quantized": t["quantized"][::-1]}, "int8.* at 'quantized/0', got .*fp8"),
        (lambda t: t | {"pruned": dataclasses.replace(t["pruned"], num_ids=9)}, "num_ids"),
    ],
)
def test_another_tree_is_refused_before_it_is_freed(saved, change, message):
    like = change(everything())
    with pytest.raises(ValueError, match=message):
        saved.restore(like, donate=True)
    assert not like["again"].is_deleted()


def test_steps_are_kept_dropped_and_never_overwritten(tmp_path):
    checkpoints = Checkpoints(tmp_path, keep=2)
    (tmp_path / "2024").mkdir()
    assert checkpoints.resume([0]) == ([0], 0)
    with pytest.raises(FileNotFoundError, match="expected a checkpoint, got none"):
        checkpoints.restore([0])
    for step in 1, 9, 10:
        checkpoints.save(step, [step])
    assert checkpoints.steps() == [9, 10] and (tmp_path / "2024").exists()
    assert checkpoints.restore([0], 9) == [9]
    with pytest.raises(FileNotFoundError, match=r"one of \[9, 10\]"):
        checkpoints.restore([0], 1)
    with pytest.raises(ValueError, match="step: expected more than 10"):
        checkpoints.save(10, [0])
    checkpoints.delete(10)
    checkpoints.save(10, [-1])
    assert Checkpoints(tmp_path).resume([0]) == ([-1], 10)


def test_other_peoples_steps_are_not_dropped(tmp_path):
    (tmp_path / "step_1").mkdir()
    with pytest.raises(ValueError, match="not written by jax_tbe"):
        Checkpoints(tmp_path, keep=1).save(2, [0])
    assert (tmp_path / "step_1").exists()


def test_a_linked_step_is_dropped_without_its_target(tmp_path):
    Checkpoints(tmp_path / "old").save(1, 5)
    (tmp_path / "step_1").symlink_to(tmp_path / "old/step_1")
    Checkpoints(tmp_path, keep=1).save(2, 6)
    assert Checkpoints(tmp_path).steps() == [2] and Checkpoints(tmp_path / "old").restore(0) == 5


def test_a_recorded_fault_stops_a_save(tmp_path):
    jax.jit(tbe.lookup)([jnp.ones((1, 1))], tbe.Bags.from_lists([[[1]]]))
    with pytest.raises(tbe.BadValueError):
        Checkpoints(tmp_path).save(1, [0])
    assert Checkpoints(tmp_path).steps() == []


def test_a_save_waits_for_a_step_that_another_thread_dispatched(tmp_path):
    @jax.jit
    def slow_and_bad(table):
        table = jax.lax.fori_loop(0, 20, lambda _, x: jnp.tanh(x @ x), table)
        return tbe.lookup([table], tbe.Bags.from_lists([[[len(table)]]]))

    checkpoints = Checkpoints(tmp_path)
    tbe.check()  # Compiles, which would give the step time to end.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        spoilt = pool.submit(slow_and_bad, jnp.ones((400, 400))).result()
        with pytest.raises(tbe.BadValueError):
            checkpoints.save(1, spoilt)
    assert checkpoints.steps() == []


def test_damage_and_newer_versions_are_reported(saved, tmp_path):
    shutil.copytree(saved.path, tmp_path, dirs_exist_ok=True)
    chunk = tmp_path / "step_5" / "arrays" / "0" / "0.0"
    chunk.write_bytes(chunk.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"step_5.*damaged"):
        Checkpoints(tmp_path).restore()
    chunk.unlink()
    with pytest.raises(ValueError, match=r"step_5.*damaged"):
        Checkpoints(tmp_path).restore()
    (tmp_path / "step_5" / "manifest.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(ValueError, match="expected format version 1, got 2"):
        Checkpoints(tmp_path).restore()


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"f": len}, "got .* at 'f'"),
        ({"a/b": 1, "a": {"b": 2}}, "'a/b' twice"),
        ([jax.ShapeDtypeStruct((1,), "float32")], "only its shape"),
    ],
)
def test_trees_that_cannot_be_saved(tmp_path, tree, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Checkpoints(tmp_path).save(0, tree)


def test_nnx_objects_are_restored_in_place(tmp_path):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    tnx = pytest.importorskip("jax_tbe.nnx")

    def make(seed, names="ab"):
        rngs = nnx.Rngs(seed)
        embed = tnx.Embeddings(dict.fromkeys(names, tnx.Table(3, 2)), rngs=rngs)
        return nnx.List([embed, embed, nnx.Dropout(0.5, rngs=rngs)])

    Checkpoints(tmp_path).save(1, make(0))
    for model in make(1), nnx.eval_shape(lambda: make(1)):
        assert Checkpoints(tmp_path).restore(model) is model and model[0] is model[1]
        assert_same(nnx.state(model), nnx.state(make(0)))
    with pytest.raises(ValueError, match="table_names"):
        Checkpoints(tmp_path).restore(make(0, "ba"))


def test_no_flipped_bit_is_restored(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    checkpoints.save(1, {"n": 3})
    checkpoints.save(2, {"a": jnp.ones((3, 2)), "b": jnp.ones(2), "n": 7})
    like = {"a": jnp.zeros((3, 2)), "b": jnp.zeros(2), "n": 0}
    files = [file for file in (tmp_path / "step_2").rglob("*") if file.is_file()]
    assert len(files) > 6
    for file in files:
        whole = file.read_bytes()
        places = {"manifest.json": [whole.find(b"7")], "checksums.json": [-2]}
        for place in places.get(file.name, range(len(whole))[-1:]):
            flipped = bytearray(whole)
            flipped[place] ^= 1
            file.write_bytes(flipped)
            with pytest.raises(ValueError, match="step_2 is damaged"):
                checkpoints.resume(like, donate=True)
        file.write_bytes(whole)
    assert not like["a"].is_deleted()
    # The rest of a damaged step can be had, and so can the step before it.
    (tmp_path / "step_2/arrays/0/0.0").write_bytes(bytes(24))
    assert checkpoints.restore({"b": like["b"]}, partial=True)["b"].tolist() == [1, 1]
    checkpoints.delete(2)
    assert checkpoints.resume({"n": 0}) == ({"n": 3}, 1)


def test_a_kill_at_any_point_leaves_only_whole_steps(tmp_path, monkeypatch):
    def mortal(function, calls, lifetime):
        def call(*arguments, **options):
            if next(calls) == lifetime:
                raise KeyboardInterrupt
            return function(*arguments, **options)

        return call

    checkpoints, kept = Checkpoints(tmp_path, keep=1), set()
    checkpoints.save(0, 0)
    for lifetime in range(12):
        before, calls = checkpoints.steps()[-1], itertools.count()
        checkpoints.save(before + 1, before + 1)
        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            for name in "fsync", "replace", "unlink", "rmdir":
                patch.setattr(os, name, mortal(getattr(os, name), calls, lifetime))
            checkpoints.save(before + 2, before + 2)
        steps = checkpoints.steps()
        assert [checkpoints.restore(0, step) for step in steps] == steps
        kept.add(tuple(step - before for step in steps))
    assert kept == {(1,), (1, 2), (2,)}
    assert len(list(tmp_path.glob("step*"))) == 1


def test_a_step_is_on_the_disk_before_an_older_one_goes(tmp_path, monkeypatch):
    checkpoints, events = Checkpoints(tmp_path, keep=1), []
    checkpoints.save(1, [0])
    replace = os.replace
    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(
        os, "replace", lambda a, b: (events.append(os.path.basename(a)), replace(a, b))
    )
    checkpoints.save(2, [jnp.ones(2)])
    paths, renamed = (
        [tmp_path / "step_2", *tmp_path.glob("step_2/**/*")],
        events.index("step_2.partial"),
    )
    assert {path.stat().st_ino for path in paths} <= set(events[:renamed])
    assert events[renamed + 1 : renamed + 3] == [tmp_path.stat().st_ino, "step_1"]


def test_a_store_resumes_from_the_same_step_as_the_tree(tmp_path, monkeypatch):
    bags = tbe.Bags.from_lists([[[-1]]], keys=True)

    def opened():
        return tbe.ssd.Store(tmp_path / "store", [tbe.ssd.Table(dim=1)], optimizer=tbe.optim.sgd(1))

    def train(store):
        pooled, pullback = store.sparse_vjp(bags)
        store.apply(pullback(jnp.ones_like(pooled)))
        return np.asarray(store.lookup(bags))

    def killed(*_, **__):
        raise KeyboardInterrupt

    def run(saves, dies):
        with opened() as store:
            checkpoints = Checkpoints(tmp_path / "run", keep=2, store=store)
            row, start = checkpoints.resume(np.asarray(store.lookup(bags)))
            assert (store.step, store.lookup(bags).item()) == (start, row.item())
            for step in range(start + 1, start + 1 + saves):
                checkpoints.save(step, train(store))
            if dies:  # After the snapshot, and before the tree is written.
                with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                    patch.setattr(ocp.Checkpointer, "save", killed)
                    checkpoints.save(start + saves + 1, train(store))
            return start, len(store.snapshots())

    assert [run(0, True), run(3, True), run(1, False)] == [(0, 2), (0, 3), (3, 2)]
    with opened() as store:
        store.snapshot("mine")
        other = Checkpoints(tmp_path / "other", store=store)
        other.save(4, 0)
        other.delete(4)
        assert len(store.snapshots()) == 3
        Checkpoints(tmp_path / "other").save(1, 0)
        with pytest.raises(ValueError, match="it has no store"):
            other.restore(0)
    with pytest.raises(ValueError, match="store: expected the one"):
        Checkpoints(tmp_path / "run").restore(np.zeros((1, 1), np.float32))


def test_a_reader_of_a_snapshot_does_not_stop_saves(tmp_path):
    tables = [tbe.ssd.Table(dim=1)]
    with tbe.ssd.Store(tmp_path / "store", tables) as store:
        checkpoints = Checkpoints(tmp_path / "run", keep=1, store=store)
        checkpoints.resume({})
        with tbe.ssd.Store(store.path / "snapshots" / store.snapshots()[0], tables, read_only=True):
            for step in (1, 2):
                checkpoints.save(step, {})
            assert checkpoints.steps() == [2] and len(store.snapshots()) == 2
        checkpoints.save(3, {})
        assert len(store.snapshots()) == 1


def test_a_save_without_the_store_does_not_replace_those_with_it(tmp_path):
    with tbe.ssd.Store(tmp_path / "store", [tbe.ssd.Table(dim=1)]) as store:
        Checkpoints(tmp_path / "run", store=store).resume(5)
        with pytest.raises(ValueError, match="store: expected the one"):
            Checkpoints(tmp_path / "run", keep=1).save(1, 6)
        with (
            tbe.ssd.Store(tmp_path / "other", store.tables) as other,
            pytest.raises(ValueError, match="store: expected the one"),
        ):
            Checkpoints(tmp_path / "run", keep=1, store=other).save(1, 6)
        assert Checkpoints(tmp_path / "run", store=store).resume(0) == (5, 0)


def test_a_copy_of_the_directory_leaves_the_originals_snapshots(tmp_path):
    def opened(name, **options):
        return tbe.ssd.Store(tmp_path / name, [tbe.ssd.Table(dim=1)], **options)

    with opened("store") as store:
        original = Checkpoints(tmp_path / "run", store=store)
        original.resume(5)
        for name in ("copy", "fork"):
            shutil.copytree(original.path, tmp_path / name)
        shutil.copytree(store.path, tmp_path / "forked store")
        original.save(1, 6)
        copy = Checkpoints(tmp_path / "copy", store=store)
        for call in (lambda: copy.save(2, 7), lambda: copy.delete(0)):
            with pytest.raises(ValueError, match="got its copy"):
                call()
        with opened("forked store") as forked:
            Checkpoints(tmp_path / "fork", store=forked).save(1, 8)
        assert original.resume(0) == (6, 1)
        shutil.rmtree(original.path)
        copy.save(2, 7)
    with opened("store", read_only=True) as reader, pytest.raises(ValueError, match="read-only"):
        Checkpoints(tmp_path / "copy", store=reader)


def test_version_1_still_opens():
    """Rows 0 to 4 of `np.arange(15).reshape(5, 3)`, saved by row and by column on two devices."""
    found = Checkpoints(cases.ROOT / "tests" / "data" / "checkpoint_v1").restore()
    expected = np.arange(15, dtype=np.float32).reshape(5, 3)
    for name in "plain", "sharded/0", "sharded/1":
        cases.assert_same_bits(found[name], expected)
    cases.assert_same_bits(found["int4/0"].data, tbe.quantize(expected, "int4").data)


def worker(devices, *arguments):
    environment = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    cases.run_python(
        "-m", "tests.checkpoint_worker", *arguments, no_grpc_proxy="127.0.0.1", **environment
    )


@pytest.mark.subprocess
def test_two_processes_save_and_a_fresh_one_resumes_on_other_devices(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(lambda me: worker(2, "first", tmp_path, port, me), range(2)))
    worker(6, "second", tmp_path)


@pytest.mark.subprocess
def test_a_flax_model_resumes_with_sharded_tables(tmp_path):
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    worker(4, "flax", tmp_path)
