"""Serving tables in safetensors files."""

import json
import os
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_tbe as tbe
from jax_tbe import io
from tests import cases

safetensors = pytest.importorskip("safetensors")
from safetensors.numpy import load_file, save_file  # noqa: E402

pytestmark = pytest.mark.host_only

# Written once, from `version_1_tables()`. Users have such files: never write it again.
VERSION_1 = cases.ROOT / "tests/data/serving_v1.safetensors"
VALUES = np.float32([[0, 1, 3], [-2, 4, 0]])  # What each of its tables holds.


def version_1_tables():
    def quantized(format, *rows, half_scales=False):
        data = np.uint8([list(bytes.fromhex(row)) for row in rows])
        return tbe.QuantizedTable(data, format, 3, half_scales)

    int8 = "00010300 0000803f 00000000", "00030100 00000040 000000c0"
    int4 = quantized("int4", "10030000 003c 0000", "30010000 0040 00c0")
    return {
        **{dtype: jnp.asarray(VALUES.astype(dtype)) for dtype in cases.DTYPES},
        "int8": quantized("int8", *int8),
        "int8 half": quantized("int8", *int8, half_scales=True),
        "int4": int4,
        "int2": quantized("int2", "34000000 003c 0000", "1c000000 0040 00c0"),
        "fp8": quantized("fp8", "00384400 0000803f", "b8400000 00000040"),
        "array": tbe.PrunedTable.from_rows(VALUES, [4, 1], 6, index="array"),
        "hash": tbe.PrunedTable.from_rows(int4, [4, 1], 2**40, index="hash"),
    }


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert isinstance(a, jax.Array)
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "tables.safetensors"
    path.write_bytes(VERSION_1.read_bytes())
    return path


def refused(path, cause):
    with pytest.raises(ValueError, match=f"^{re.escape(str(path))}: .*{cause}"):
        io.load(path)


def test_version_1_still_opens():
    assert_same(io.load(VERSION_1), version_1_tables())


def test_version_1_still_means_the_same():
    tables = io.load(VERSION_1).values()
    ids = [[[4], [1]] if isinstance(table, tbe.PrunedTable) else [[0], [1]] for table in tables]
    with jax.enable_x64():  # One table has 2**40 ids.
        output = tbe.lookup(list(tables), tbe.Bags.from_lists(ids))
    np.testing.assert_array_equal(output, np.tile(VALUES, len(tables)))


def test_round_trip(path):
    bits = np.random.default_rng(0).integers(0, 2**16, (300, 8), np.uint16)  # NaNs among them.
    named = {
        **version_1_tables(),
        "": bits.view(jnp.bfloat16),
        "int4.rows": bits.view(np.float16).T,
        "__metadata__": bits.view(np.float32)[::2, 1:],
        'é/"': np.zeros((0, 5), np.float32),
        "none kept": tbe.PrunedTable.from_rows(VALUES[:0], [], 2**63 - 1),
    }
    for tables in named, list(named.values()), [], {}:
        io.save(str(path), tables)
        loaded = io.load(str(path))
        path.write_bytes(bytes(path.stat().st_size))  # The tables do not depend on the file.
        assert_same(loaded, tables)
        assert isinstance(tables, list) or list(loaded) == list(tables)
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("error", [safetensors.SafetensorError("disk full"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file(path, monkeypatch, error):
    def fail(tensors, filename, metadata):
        filename.write_bytes(b"half")
        raise error

    monkeypatch.setattr(safetensors.numpy, "save_file", fail)
    with pytest.raises((OSError, KeyboardInterrupt)):
        io.save(path, [VALUES])
    assert path.read_bytes() == VERSION_1.read_bytes()
    assert os.listdir(path.parent) == [path.name]


def test_a_path_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    io.save("~/file", [VALUES])
    assert_same([io.load("~/file"), io.load(tmp_path / "file")], [[VALUES]] * 2)


def test_save_keeps_permissions_and_links(path):
    link, new = path.with_name("link"), path.with_name("new")
    io.save(new, [VALUES])
    assert new.stat().st_mode == path.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    io.save(link, (VALUES,))
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert_same(io.load(path), [VALUES])


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        (VALUES, "tables: expected a list or a dict"),
        ({1: VALUES}, "tables: expected str keys, got 1"),
        ({"a": VALUES[0]}, r"tables\['a'\]: expected a \[rows, dim\] float array"),
        ([VALUES, np.ones((2, 2))], r"tables\[1\]: expected float32.* got float64"),
        ([tbe.PrunedTable(VALUES, np.int32([0, 2]), 2)], "a row under 2, got 2"),
    ],
)
def test_bad_tables(path, tables, message):
    with pytest.raises((TypeError, ValueError), match=message):
        io.save(path, tables)
    assert path.read_bytes() == VERSION_1.read_bytes()


def test_missing_things(tmp_path, monkeypatch):
    missing = tmp_path / "nowhere" / "file"
    for call in io.load, lambda path: io.save(path, [VALUES]):
        with pytest.raises(FileNotFoundError, match=r"nowhere.file"):
            call(missing)
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "safetensors.numpy", None)
            with pytest.raises(ImportError, match="pip install safetensors"):
                call(missing)


def test_wrong_sizes(path):
    whole = path.read_bytes()
    for size in [*range(12), *range(12, len(whole), 37), len(whole) - 1]:
        path.write_bytes(whole[:size])
        refused(path, f"truncated.* {size}")
    path.write_bytes(whole + b"\0")
    refused(path, f"extra bytes.* expected {len(whole)} bytes, got {len(whole) + 1}")


def test_no_flipped_bit_is_loaded(path):
    io.save(path, {"a": tbe.prune(tbe.quantize(VALUES, "int4"), [1]), "b": VALUES})
    whole = path.read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        refused(path, "")
    refused(path, "damaged: expected the checksum")


def test_other_files(path):
    whole = path.read_bytes()
    for content in b"PK\3\4" + bytes(99), b'{"text":{"json": 1}}', bytes(8) + b"{}":
        path.write_bytes(content)
        refused(path, "not a safetensors file")
    for old, new in (b'"shape":', b'"shape";'), (b'"F32"', b'"F99"'), (b"[2,12]", b"[3,12]"):
        path.write_bytes(whole.replace(old, new))
        refused(path, "not a valid safetensors file")
    for metadata in None, {"format": "pt"}:
        save_file({"weight": VALUES}, path, metadata)
        refused(path, "not written by jax_tbe")


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("metadata", {"jax_tbe.version": "2"}, "version 1, got '2'.* newer"),
        ("metadata", {"jax_tbe.version": "one"}, "version 1, got 'one'$"),
        ("metadata", {"jax_tbe.tables": "[{"}, "damaged metadata"),
        ("metadata", {"jax_tbe.tables": "[3]"}, "table 0 does not match.* got 3"),
        ("int4", {"dim": 9}, r"'int4' does not match.* expected uint8\[rows, 12\]"),
        ("int4", {"dim": None}, "'int4' does not match.* dim: expected"),
        ("int4", {"rows": 3}, "'int4' does not match.*'rows': 3.* got .*'rows': 2"),
        ("int4", {"format": "int3"}, "'int4' does not match"),
        ("float16", {"format": "bfloat16"}, "'float16' does not match"),
        ("array", {"num_ids": 7}, r"'array' does not match.* expected int32\[7\]"),
        ("hash", {"index": "array"}, "'hash' does not match"),
        ("tensors", {"hash.index": None}, "expected a tensor 'hash.index'"),
        ("tensors", {"stray": VALUES}, "'stray' belongs to no table"),
        ("tensors", {"float32.rows": np.ones((2, 3))}, "'float32.rows', got F64"),
        ("tensors", {"array.index": np.full(6, -2, np.int32)}, "a row under 2, got -2"),
    ],
)
def test_contents_that_disagree(path, part, change, cause):
    tensors = load_file(VERSION_1)
    with safetensors.safe_open(VERSION_1, "numpy") as file:
        entries = json.loads(file.metadata()["jax_tbe.tables"])
    metadata = {}
    {**entries, "tensors": tensors, "metadata": metadata}[part].update(change)
    metadata = {"jax_tbe.version": "1", "jax_tbe.tables": json.dumps(entries), **metadata}
    save_file({name: array for name, array in tensors.items() if array is not None}, path, metadata)
    refused(path, cause)
