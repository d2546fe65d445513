"""Comparisons with FBGEMM itself, where the `peers` extra is installed."""

import dataclasses
import importlib.util

import pytest

from bench.contenders import ours
from bench.options import Options
from bench.workloads import Workload
from tests.cases import assert_close

pytestmark = [
    pytest.mark.skipif(
        not importlib.util.find_spec("fbgemm_gpu"), reason="FBGEMM is not installed"
    ),
    pytest.mark.host_only,
]
WORKLOAD = Workload("test", tables=3, rows=40, dim=12, batch=16, bag=4, alpha=1.2, ragged=True)


def compare(function, workload, how, calls):
    from bench.contenders import fbgemm

    samples = []
    for library in (ours, fbgemm):
        runner = getattr(library, function)(workload, how)
        samples.append(runner.sample([runner.call(i) for i in range(calls)][-1]))
    assert_close(*samples, slack=5)


@pytest.mark.parametrize("pooling", ["sum", "mean"])
@pytest.mark.parametrize("weighted", [False, True])
def test_lookup(pooling, weighted):
    compare(
        "lookup",
        dataclasses.replace(WORKLOAD, weighted=weighted),
        Options("cpu", "float32", pooling),
        1,
    )


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "rowwise_adagrad"])
@pytest.mark.parametrize(("pooling", "weighted"), [("sum", False), ("sum", True), ("mean", False)])
def test_training(optimizer, pooling, weighted):
    workload = dataclasses.replace(WORKLOAD, weighted=weighted)
    compare("step", workload, Options("cpu", "float32", pooling, optimizer), 4)


def test_dense_gradient():
    compare("dense_gradient", WORKLOAD, Options("cpu", "float32", "sum"), 1)
