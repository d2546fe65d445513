"""The ranking example and the reordering benchmark. Nothing here depends on a time."""

import json
import os
import sys

import jax
import numpy as np
import pytest

import jax_tbe as tbe
from bench.contenders import reorder_jax, reorder_memcpy, reorder_ours
from bench.reorder_cases import Ads, Jagged, joined
from examples import rank_ads
from tests import cases

pytestmark = pytest.mark.host_only


def pooled(tables, features):
    examples = features.lengths.shape[1]
    bags = iter(np.split(features.ids, np.cumsum(features.lengths)))
    return np.hstack([[table[next(bags)].sum(0) for _ in range(examples)] for table in tables])


def test_scores_match_numpy_and_compile_once():
    rng = np.random.default_rng(1)
    model = rank_ads.init_model(rng, rows=100)
    users, ads = ([np.asarray(tbe.dequantize(t)) for t in tables] for tables in model[:2])
    batches = [rank_ads.generate(rng, rows=100) for _ in range(4)]

    def request(count):
        lengths = np.full((rank_ads.AD_FEATURES, count), rank_ads.MAX_BAG, np.int32)
        ids = rng.integers(100, size=lengths.sum(), dtype=np.int32)
        return batches[0][0]._replace(ads=rank_ads.Features(lengths, ids))

    batches.append([request(0), request(rank_ads.MAX_ADS)])
    rank = rank_ads.Ranker(model)
    for requests in batches:
        for (user, features), scores in zip(requests, rank(requests), strict=True):
            assert scores.shape == features.lengths.shape[1:]
            if len(scores):
                query = np.tanh(pooled(users, user) @ np.asarray(model.projection))
                logits = pooled(ads, features) @ query[0]
                np.testing.assert_allclose(scores, 1 / (1 + np.exp(-logits)), atol=2e-3)
    tbe.check()
    assert rank.traces == 1


def test_the_example_prints_its_latency(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["rank_ads.py", "--batches", "3"])
    rank_ads.main()
    printed = capsys.readouterr().out
    assert "compilations: 1\n" in printed
    assert "99th percentile" in printed


@pytest.mark.parametrize(
    ("operation", "broadcast", "read", "written"),
    [
        # Requests of 2 ads and 1, with 2 features: 6 bags, or 4 to broadcast, and 3 batch offsets.
        ("lengths", False, 6 * 4 + 3 * 4, 6 * 4),
        ("lengths", True, 4 * 4 + 3 * 4, 6 * 4),
        # Each bag has 5 int64 ids. They move in 4 runs, with 5 ends in each array of offsets.
        ("indices", False, 30 * 8 + 2 * 5 * 4 + 3 * 4, 30 * 8),
        ("indices", True, 20 * 8 + 2 * 5 * 4 + 3 * 4, 30 * 8),
    ],
)
def test_bytes_of_reordering(operation, broadcast, read, written):
    case = Ads(operation, "cpu", 1, (2, 1), 2, 5, False, broadcast, "int64")
    assert case.moved_bytes() == read + written


def test_padding_is_written_but_not_read():
    to_padded, to_jagged = (
        Jagged(operation, "cpu", 1, 1, batch=4, width=9, dim=2, dtype="int32")
        for operation in ("to_padded", "to_jagged")
    )
    rows = to_padded.arguments(0)[0].nbytes
    assert to_padded.moved_bytes() == rows + 5 * 4 + 4 * 9 * 2 * 4
    assert to_jagged.moved_bytes() == rows + 5 * 4 + rows


@pytest.mark.parametrize(
    "case",
    [
        *(
            Ads(operation, "cpu", 2, (2, 0, 7, 1), 3, 2, True, broadcast, "int32")
            for operation in ("lengths", "indices")
            for broadcast in (False, True)
        ),
        *(
            Jagged(name, "cpu", 1, 3, 5, 4, 3, "int32")
            for name in ("to_padded", "to_jagged", "select")
        ),
    ],
)
@jax.numpy_rank_promotion("allow")
def test_contenders_agree_with_the_reference(case, monkeypatch):
    monkeypatch.setattr(jax.config, "update", lambda *_: None)  # Leaves this process's x64 alone.
    kind = type(case).__name__.lower()
    for make in (getattr(reorder_ours, kind), getattr(reorder_jax, kind), reorder_memcpy.copy):
        runner = make(case)
        np.testing.assert_array_equal(runner.sample(runner.call(0)), joined(case.results(0)))


@pytest.mark.subprocess
def test_the_benchmark_runs(tmp_path):
    threads = "one" if hasattr(os, "sched_setaffinity") else "all"
    results = tmp_path / "results.json"
    shape = "--requests 3 --features 3 --ads 10 --ragged --shapes skewed"
    command = f"-m bench.reorder --seconds 0 --peers= --threads {threads} {shape} --json"
    cases.run_python(*command.split(), results)
    assert len(json.loads(results.read_text())["rows_by_threads"][threads]) == 4
