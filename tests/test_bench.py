"""The benchmarks run, and compare like with like. Nothing here depends on a time."""

import json

import jax
import numpy as np
import pytest

from bench import harness, workloads
from bench.contenders import bare, ours, plain_jax
from bench.options import Options
from tests import cases

pytestmark = pytest.mark.host_only

TINY = workloads.Workload("tiny", 3, 40, 6, 16, 3, alpha=1.2, ragged=True, weighted=True)


def test_least_bytes():
    workload = workloads.Workload("one-row", tables=2, rows=1, dim=8, batch=5, bag=3)
    ids, offsets, rows, output = 2 * 5 * 3 * 4, 11 * 4, 2 * 32, 5 * 16 * 4
    assert workload.least_bytes(32, 2) == ids + offsets + rows + 2 * output


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "rowwise_adagrad", "adam"])
def test_plain_jax_takes_the_same_steps(optimizer):
    samples = []
    with jax.numpy_dtype_promotion("standard"):
        for library in (ours, plain_jax):
            runner = library.step(TINY, Options("cpu", "float32", "sum", optimizer))
            samples.append(runner.sample([runner.call(i) for i in range(3)]))
    cases.assert_close(*samples, slack=10)


def test_the_bare_loop_writes_the_output_and_changes_no_row():
    try:
        runner = bare.step(TINY, Options("cpu", "float32", "sum"))
    except harness.Refused as reason:
        pytest.skip(str(reason))
    tables, _, ((reads, output, updates), *_) = runner.call(0)
    ids = len(TINY.batches[0].ids)
    assert (len(reads), len(updates)) == (ids, ids + TINY.distinct_rows())
    assert tables.all()
    assert not output.any()


def constant(value):
    return harness.Runner(lambda _: value, np.atleast_1d)


def negated(value):
    return constant(-value)


@pytest.mark.subprocess
def test_contenders_that_disagree_are_not_timed():
    contenders = {harness.OURS: f"{__name__}:constant", "other": f"{__name__}:negated"}
    with pytest.raises(AssertionError, match="other and jax_tbe disagree"):
        harness.compare(contenders, (1.0,), 0, 1e-3)


@pytest.mark.parametrize("program", [["bench.lookup"], ["bench.train", "--optimizer=dense"]])
@pytest.mark.subprocess
def test_programs_write_a_table_and_json(program, tmp_path):
    path = tmp_path / "results.json"
    flags = ["--workloads=small", "--peers=jax", "--seconds=0", f"--json={path}"]
    assert "geometric mean" in cases.run_python("-m", *program, *flags).stdout
    (row,) = json.loads(path.read_text())["rows"]
    assert row["case"] == "small"
    assert set(row["timings"]) == {"jax_tbe", "jax"}


@pytest.mark.subprocess
def test_the_gpu_benchmark_times_the_chosen_cases():
    flags = "--workloads=small", "--only=small (int4|adam)", "--calls=2", "--kernels"
    lines = cases.run_python("-m", "bench.gpu", *flags).stdout.splitlines()
    assert [line[:36].strip() for line in lines[2::2]] == ["small int4 lookup", "small adam step"]
    assert all(int(line.split()[3]) > 0 for line in lines[2::2])
    assert all(("Pool" in line) == (jax.default_backend() == "gpu") for line in lines[3::2])


def test_the_chart_takes_each_case_against_its_fastest_peer():
    from bench.all import ratios_to_the_fastest

    table = (
        "int8 small   *0.015  14.6  24%  0.031 (1.99x)  0.051 (3.29x)  0.005 (0.33x)\n"
        "uniform       5.217  32.8  79%              -  4.730 (0.91x)  4.1 (0.79x)\n"
        "geometric mean                        (2.57x)        (1.22x)  (0.51x)\n"
    )
    assert ratios_to_the_fastest(table) == {"int8 small": 1.99, "uniform": 0.91}


@pytest.mark.subprocess
def test_the_store_benchmark_cleans_up_after_itself(tmp_path):
    flags = "--rows=3000", "--peers=", f"--directory={tmp_path}", f"--json={tmp_path / 'out'}"
    cases.run_python("-m", "bench.ssd", *flags)
    (path,) = tmp_path.iterdir()
    assert len(json.loads(path.read_text())["jax_tbe"]) == 4
