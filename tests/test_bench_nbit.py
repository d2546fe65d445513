"""The quantized benchmarks count, draw and run correctly. Nothing here depends on a time."""

import json

import numpy as np
import pytest

from bench import harness, seeded, spec
from bench.contenders import plain_jax
from bench.serving import Serving
from bench.spec import TableSpec
from tests import cases

pytestmark = pytest.mark.host_only


def test_bytes_are_summed_table_by_table():
    specs = [TableSpec(rows=100, dim=8, bag=3), TableSpec(rows=50, dim=32, bag=1)]
    # 10 bags a table, of int4 rows that take 4 and 16 bytes, with float16 output.
    first, second = 10 * (3 * 4 + 8 * 2), 10 * (1 * 16 + 32 * 2)
    assert spec.moved_bytes(specs, 10, 4, 2, pooled=True) == first + second == 1080
    assert spec.moved_bytes(specs, 10, 4, 2, pooled=False) == 30 * (4 + 16) + 10 * (16 + 64)


def test_the_reference_decodes_the_lowest_bits_first():
    table = seeded.Table("int2", rows=1, dim=3)
    (byte,), (scale,), (bias,) = (part[0].tolist() for part in table.block)
    expected = [scale * code + bias for code in (byte & 3, byte >> 2 & 3, byte >> 4)]
    assert table.decode(np.array([0])).tolist() == [expected]


@pytest.mark.parametrize(("format", "pooling"), [("int4", "sum"), ("fp8", "none")])
def test_plain_jax_agrees_with_the_reference(format, pooling):
    specs = [TableSpec(5000, 7, 3), TableSpec(7, 7, 9)]
    tables = tuple(seeded.Table(format, rows, dim) for rows, dim, _ in specs)
    case = Serving("cpu", tables, spec.requests(specs, 4, 1.2, False), 4, pooling, "float32")
    runner = plain_jax.serve(case)
    np.testing.assert_allclose(runner.sample(runner.call(0)), case.expected(), atol=1e-5)


def draw(rows, bag, alpha, bags=200):
    return spec.draw(np.random.default_rng(0), TableSpec(rows, 1, bag), alpha, bags)


@pytest.mark.parametrize("alpha", [0, 1.0001, 1.15, 5, 50, 1e308])
@pytest.mark.parametrize(("rows", "bag"), [(1, 1), (2, 1), (4, 2), (9, 9), (1000, 3), (1000, 500)])
def test_ids_in_a_bag_are_distinct(rows, bag, alpha):
    ids = draw(rows, bag, alpha)
    assert ids.shape == (200, bag)
    assert 0 <= ids.min() <= ids.max() < rows
    assert (np.diff(np.sort(ids)) > 0).all()


def test_skewed_bags_are_zipf_without_replacement():
    first = np.arange(1, 21) ** -1.5 / np.sum(np.arange(1, 21) ** -1.5)
    second = first * (np.sum(first / (1 - first)) - first / (1 - first))
    counts = np.bincount(draw(20, 2, 1.5, 40_000).ravel())
    np.testing.assert_allclose(np.sort(counts)[::-1] / 40_000, first + second, atol=0.01)
    assert counts.argmax() != 0  # The hot rows are scattered over the table.


@pytest.mark.parametrize(("rows", "bag", "alpha"), [(19, 10, 50), (3, 7, 50), (20, 4, 1)])
def test_crowded_tables_and_low_alpha_are_uniform(rows, bag, alpha):
    counts = np.bincount(draw(rows, bag, alpha, 4000).ravel(), minlength=rows)
    np.testing.assert_allclose(counts, 4000 * bag / rows, rtol=0.15)


def test_a_table_of_twice_the_bag_size_is_skewed():
    assert len(np.unique(draw(20, 10, 500))) == 10


@pytest.mark.subprocess
def test_a_result_unlike_the_reference_is_not_timed():
    with pytest.raises(AssertionError, match="jax_tbe and the reference disagree"):
        harness.compare({harness.OURS: "tests.test_bench:constant"}, (1.0,), 0, 1e-3, np.zeros(1))


def run(program, flags, tmp_path, **environment):
    path = tmp_path / "results.json"
    result = cases.run_python(
        "-m", program, *flags.split(), "--seconds=0", f"--json={path}", **environment
    )
    return result.stdout, json.loads(path.read_text())["rows"]


@pytest.mark.subprocess
def test_quantized(tmp_path):
    _, rows = run("bench.quantized", "--workloads=small --formats=int2,fp8 --peers=", tmp_path)
    assert [row["case"] for row in rows] == ["int2 small", "fp8 small"]


@pytest.mark.subprocess
def test_quantize(tmp_path):
    _, (row,) = run("bench.quantize", "--shapes=10x6 --formats=int4 --peers=", tmp_path)
    assert row["bytes"] == 10 * (6 * 4 + 3 + 4)


@pytest.mark.subprocess
def test_nbit_with_spec(tmp_path):
    tables = "--rows=100,5 --dims=8,6 --bag_sizes=2,3 --batch_size=4"
    flags = f"{tables} --alpha=5 --weighted --pooling=mean --peers="
    text, (row,) = run("bench.nbit_with_spec", flags, tmp_path)
    assert "table 0: 100 x 8, bags of 2, Zipf 5\n" in text
    assert "table 1: 5 x 6, bags of 3, drawn uniformly, since rows / bag size is under 2" in text
    assert row["bytes"] == 4 * (2 * 4 + 8 * 2) + 4 * (3 * 3 + 6 * 2)


@pytest.mark.subprocess
def test_nbit(tmp_path):
    flags = "--rows=500 --bits=4 --dims=32 --weights=weighted --output_dtypes=bfloat16 --flush_mb=1"
    text, rows = run("bench.nbit", flags, tmp_path, JAX_PLATFORMS="cpu")  # Only it is flushed.
    assert "effective GB/s" in text
    assert [(row["facts"]["ids"], row["facts"]["cache"]) for row in rows] == [
        (width, cache) for width in ("int64", "int32") for cache in ("warm", "flushed")
    ]
    assert all(row["bytes"] * 64 == row["facts"]["effective_bytes"] * 20 for row in rows)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rows=5,6", "expected one entry a table in each, got [2, 1, 1]"),
        ("--dims=0", "--dims=0: expected whole numbers"),
        ("--weighted --pooling=max", "--weighted: expected sum or mean pooling"),
    ],
)
@pytest.mark.subprocess
def test_bad_flags_get_a_usage_error(flags, message):
    result = cases.run_python("-m", "bench.nbit_with_spec", *flags.split(), check=False)
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr
