"""Features used together, and the mistakes that are easy to make with them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_tbe as tbe
from jax_tbe.ssd import keys

pytestmark = pytest.mark.host_only

ROWS = np.float32([[1, 1], [2, 2], [3, 3]])


def keyed_table():
    return tbe.PrunedTable.from_rows(ROWS, [0, -1, 2**63], 2**64)


def test_vmap_over_keys():
    table = keyed_table()
    lookup = jax.vmap(lambda k: tbe.lookup([table], tbe.Bags.from_padded(k)))
    assert lookup(keys([[-1, 5], [0, 2**63]]))[..., 0].tolist() == [[2, 0], [1, 3]]


def selected(ids):
    return tbe.select_features(tbe.Bags.from_lengths(ids, jnp.int32([[5, 0], [1, 0]])), [1])


def reordered(ids):
    """The offsets are sound, but the two orders disagree on a bag's length."""
    return tbe.reorder_batched_ad_indices([0, 1, 3], ids, [0, 2, 3], [0, 2], 2)


@pytest.mark.parametrize(
    "bags_of",
    [
        selected,
        lambda ids: tbe.Bags(reordered(ids), [0, 2, 3], batch_size=2),
        lambda ids: tbe.Bags.from_lengths(reordered(ids)[:3], [2, 1], capacity=4),
        lambda ids: tbe.Bags.from_padded(reordered(ids)),
    ],
)
def test_a_failed_move_of_keys_never_trains_key_0(bags_of, tmp_path):
    with tbe.ssd.Store(tmp_path, [tbe.ssd.Table(2)], optimizer=tbe.optim.sgd(1.0)) as store:

        @jax.jit
        def step(ids):
            pooled, pullback = store.sparse_vjp(bags_of(ids))
            store.apply(pullback(jnp.ones_like(pooled)))
            return pooled

        assert np.isnan(step(keys([7, 8, 9]))).all()
        with pytest.raises(tbe.BadValueError, match="offsets"):
            tbe.check()
        assert (store.stats().rows, store.step) == (0, 0)


@pytest.mark.parametrize("x64", [False, True])
def test_new_rows_may_be_any_numbers(x64):
    with jax.enable_x64(x64):
        for values in ([[5, 5]], np.float64([[5, 5]])):
            assert tbe.update_rows(keyed_table(), [-1], values).rows[:, 0].tolist() == [1, 5, 3]


def test_quantizing_a_pruned_table_keeps_its_map():
    small = tbe.quantize(keyed_table(), "int8")
    assert small.rows.format == "int8"
    bags = tbe.Bags.from_lists([[[-1], [5], [0, 2**63]]], keys=True)
    assert tbe.lookup([small], bags)[:, 0].tolist() == [2, 0, 4]


def test_lists_of_single_keys():
    bags = tbe.Bags.from_lists([[list(keys([2**63 + 1, 3]))]])
    assert bags.to_lists() == [[[2**63 + 1, 3]]]


def test_a_store_refuses_values_that_its_dtype_cannot_hold(tmp_path):
    with tbe.ssd.Store(tmp_path, [tbe.ssd.Table(2, dtype=jnp.float16)]) as store:
        with pytest.raises(ValueError, match=r"weights.*float16 holds, got 1000000"):
            store.write([1], [[1e6, 0]])
        with pytest.raises(ValueError, match="weights: expected a rectangular"):
            store.write([1, 2], [[1, 2], [3]])
        with pytest.raises(TypeError, match=r"counts\[0\]: expected integers"):
            store.load([[[1, 2]]], [[3]], [["a"]])
        assert store.stats().rows == 0


MASKED = np.ma.array([[1, 2]], mask=[[False, True]])


def reorder(indices):
    return tbe.reorder_batched_ad_indices([0, 1, 2], indices, [0, 1, 2], [0, 2], 2)


def pad(rows, fill=0):
    return tbe.jagged_to_padded(rows, [0, 1], 2, fill)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: reorder([2**63 + 1, 1]), "indices: .* rounds to floats"),
        (lambda: pad([np.uint64(2**60 + 1), np.int64(1)]), "rows: .* rounds to floats"),
        (lambda: pad(keys([1])), "rows: .*`words`"),
        (lambda: pad([1], 0.5), "fill: .* int.. holds"),
        (lambda: pad([1], -np.inf), "fill: .* int.. holds"),
        (lambda: pad(np.uint8([1]), -1), "fill: .* uint8 holds"),
        (lambda: pad([1.0], "a"), "fill: expected a scalar"),
        (lambda: tbe.Bags.from_padded(MASKED), r"features\[0\]: .* masked"),
        (lambda: keys(MASKED), "raw: .* masked"),
        (lambda: tbe.batch_requests([[[7], [[1]]]], 0), "request_features: expected a sequence"),
        (lambda: tbe.batch_requests([{"a": [1]}]), r"requests\[0\]: expected a list"),
        (lambda: tbe.prune(ROWS, [[1], [0, 2]]), "keep: expected a rectangular"),
        (lambda: tbe.prune(keyed_table(), [1]), "table: .* got a PrunedTable$"),
        (lambda: tbe.quantize(tbe.quantize(ROWS, "int8"), "int4"), "table: expected float rows"),
        (lambda: tbe.ssd.Store(None, [tbe.ssd.Table(2)]), "path: expected a path"),
    ],
)
def test_errors_name_the_argument(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_bad_paths_of_files(tmp_path):
    pytest.importorskip("safetensors")
    with pytest.raises(TypeError, match="path: expected a path"):
        tbe.io.load(None)
    with pytest.raises(IsADirectoryError, match="path: expected a file"):
        tbe.io.save(tmp_path, [ROWS])
