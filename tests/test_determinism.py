"""The same bits on every run, with any number of threads, and across a restart."""

import concurrent.futures
import hashlib
import pickle

import jax
import numpy as np
import pytest

import jax_tbe as tbe
from jax_tbe._native import cpu
from tests import cases


def train(steps, carry=None):
    """Big enough for every parallel path: a shared sort, hot rows, many tasks."""
    case = cases.make(
        dims=(24, 70), rows=5000, dtypes=cases.DTYPES, feature_tables=(0, 0, 0, 1),
        batch=300, longest=100, weighted=True, padding=0,
    )  # fmt: skip
    case.ids[: case.offsets[-1] : 3] = 11
    optimizer = tbe.optim.lamb(0.01, seed=3)

    @jax.jit
    def step(tables, state):
        output, pullback = tbe.sparse_vjp(tables, case.bags, weights_grad=True, **case.options)
        grad, d_weights = pullback(output)
        return optimizer.apply(grad, state, tables), (output, d_weights, grad.norm())

    carry = carry or (case.arrays, optimizer.init(case.arrays))
    for _ in range(steps):
        carry, extras = step(*carry)
    return jax.device_get((carry, extras))


def digest(tree):
    return hashlib.sha256(
        b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(tree))
    ).hexdigest()


@pytest.mark.parametrize("threads", [1, 7])
@pytest.mark.subprocess
def test_a_fresh_process_with_other_threads_resumes_to_the_same_bits(threads, tmp_path):
    saved = tmp_path / "state.pickle"
    saved.write_bytes(pickle.dumps(train(1)[0]))
    script = (
        "import pickle, sys; from tests.test_determinism import digest, train;"
        "result = train(1, pickle.load(open(sys.argv[1], 'rb')));"
        "print(result[0][1].count, digest(result))"
    )
    # XLA sizes its pool from NPROC.
    output = cases.run_python("-c", script, saved, NPROC=str(threads)).stdout
    assert output.split() == ["2", digest(train(2))]


@pytest.mark.host_only
@pytest.mark.parametrize("bags", [[9000] * 7, [9000] * 8, [40_000, 9000, 9000, 9000, 300, 0]])
def test_tables_of_any_sizes_are_shared_among_the_threads(bags):
    """One bag a table, longer than a piece. Small integers make every sum exact."""
    rng = np.random.default_rng(0)
    tables = [rng.integers(-3, 4, (5000, 16)).astype(np.float32) for _ in bags]
    ids = [rng.zipf(1.3, count) % 5000 for count in bags]
    batch = tbe.Bags.from_lengths(np.concatenate(ids), bags, batch_size=1)
    output, pullback = tbe.sparse_vjp(tables, batch)
    sgd = tbe.optim.sgd(1.0)
    stepped, _ = sgd.apply(pullback(np.ones(output.shape, np.float32)), sgd.init(tables), tables)
    for table, own, pooled, new in zip(tables, ids, output.reshape(-1, 16), stepped, strict=True):
        np.testing.assert_array_equal(pooled, table[own].sum(0))
        np.testing.assert_array_equal(new, table - np.bincount(own, minlength=5000)[:, None])


def test_python_threads_do_not_disturb_each_other():
    expected = digest(train(1))
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert set(pool.map(lambda _: digest(train(1)), range(3))) == {expected}


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="instruction sets are the CPU's")
@pytest.mark.parametrize("name", ["baseline", "avx2"])
@pytest.mark.subprocess
def test_older_instruction_sets_pass_too(name):
    order = ["baseline", "avx2", "avx512"]
    if cpu.INSTRUCTION_SET not in order[order.index(name) + 1 :]:
        pytest.skip(f"{name} is not older than this CPU's best")
    chosen = (
        "vector_tail or 16_bit or against_the_oracle or Rounding or larger_than or max_of or fp8"
        " or one_id or every_lane or short_repeat or wrong_offset or most_of_the_ads"
    )
    topics = "lookup", "gradients", "optimizers", "quantized", "reorder"
    files = [f"tests/test_{topic}.py" for topic in topics]
    arguments = "-m", "pytest", "-p", "no:cacheprovider", *files, "-k", chosen
    cases.run_python(*arguments, JAX_TBE_ISA=name, JAX_DISABLE_MOST_OPTIMIZATIONS="1")


@pytest.mark.subprocess
def test_an_unknown_instruction_set_is_an_error():
    result = cases.run_python("-c", "import jax_tbe", check=False, JAX_TBE_ISA="mmx")
    assert "JAX_TBE_ISA: expected one of" in result.stderr
