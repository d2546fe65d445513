"""Bags from Arrow columns, against Arrow's own conversion to Python lists."""

import numpy as np
import pytest

from jax_tbe import Bags

pa = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")

pytestmark = pytest.mark.host_only

LISTS = [pa.list_, pa.large_list, pa.list_view, pa.large_list_view, lambda x: pa.list_(x, 3), None]


def rows_of(column):
    return [row if isinstance(row, list) else [row] for row in column.to_pylist()]


@pytest.mark.parametrize("seed", range(30))
def test_random_columns_with_nulls_slices_and_chunks(seed):
    rng = np.random.default_rng(seed)
    keys, count = seed % 2 == 1, int(rng.integers(12))
    columns, weights = [], []
    for nest in LISTS:
        dtype = np.dtype(rng.choice(["int8", "uint16", "int32", "uint32", "int64", "uint64"]))
        low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if keys else (0, 100)

        def maybe(value):
            return None if rng.random() < seed % 3 / 6 else value

        def draw(low=low, high=high, dtype=dtype):
            return maybe(int(rng.integers(low, high, dtype=dtype)))

        def weigh(ids):
            if isinstance(ids, list):
                return [weigh(i) for i in ids]
            return maybe(9.0) if ids is None else ids % 7 / 4

        sizes = [3 if nest is LISTS[4] else rng.integers(4) for _ in range(count + 3)]
        ids = [maybe([draw() for _ in range(size)]) if nest else draw() for size in sizes]
        numbers = [None if nest and row is None else weigh(row) for row in ids]
        for into, rows, kind in (columns, ids, dtype), (weights, numbers, np.float64):
            whole = pa.array(rows, (nest or (lambda x: x))(pa.from_numpy_dtype(kind)))[2:-1]
            cut = int(rng.integers(count + 1))
            into.append(pa.chunked_array([whole[:cut], whole[cut:]]) if cut % 2 else whole)

    bags = Bags.from_arrow(columns, weights, keys=keys, capacity=300)
    real = [[[i for i in row if i is not None] for row in rows_of(c)] for c in columns]
    assert bags.to_lists() == [[[i % 2**64 for i in bag] for bag in bags] for bags in real]
    expected = [i % 7 / 4 for feature in real for bag in feature for i in bag]
    assert bags.weights[: len(expected)].tolist() == expected
    assert (bags.keyed, len(bags.ids)) == (keys, 300)


def test_a_null_list_may_hide_values():
    column = pa.ListArray.from_arrays(
        [0, 1, 3, 4], [1, 2, 3, 4], mask=pa.array([False, True, False])
    )
    assert Bags.from_arrow(column).to_lists() == [[[1], [], [4]]]


def test_parquet_batches(tmp_path):
    table = pa.table({"user": [5, None, 7], "seen": [[1, None, 2], None, []], "none": [[]] * 3})
    parquet.write_table(table, tmp_path / "data.parquet")
    batches = parquet.ParquetFile(tmp_path / "data.parquet").iter_batches(2)
    assert [Bags.from_arrow(batch).to_lists() for batch in batches] == [
        [[[5], []], [[1, 2], []], [[], []]],
        [[[7]], [[]], [[]]],
    ]
    assert Bags.from_arrow(table).batch_sizes == (3, 3, 3)


def test_dictionaries_no_chunks_and_missing_weights():
    coded = pa.array([70, None, 80, 70]).dictionary_encode()
    nothing = pa.chunked_array([], pa.list_(pa.int64()))
    bags = Bags.from_arrow([coded, nothing, pa.array([1])], [None, None, pa.array([3])])
    assert bags.to_lists() == [[[70], [], [80], [70]], [], [[1]]]
    assert bags.weights.tolist() == [1, 1, 1, 3]


@pytest.mark.parametrize(
    ("ids", "weights", "message"),
    [
        (["a"], None, r"columns\[0\]: expected integers or lists of them, got string"),
        ([1.0, None], None, "expected integers"),
        ([[[1]]], None, "expected integers"),
        ([{"a": 1}], None, "expected integers"),
        ([[2**32 + 5]], None, "expected values that fit int32"),
        ([[1], [2, 3]], [[1.0], [2.0]], "expected 2 weights in row 1, got 1"),
        ([[1], [2, 3]], [[1.0]], "expected 2 rows, got 1"),
        ([[1], [], [2, 3]], [[1.0], [], [None, 1.0]], "got null in row 2"),
    ],
)
def test_errors(ids, weights, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Bags.from_arrow(pa.array(ids), weights and pa.array(weights))


def test_only_arrow_is_taken():
    with pytest.raises(TypeError, match=r"columns\[0\]: expected a pyarrow array"):
        Bags.from_arrow([[1, 2]])
    with pytest.raises(ValueError, match="weights: expected one entry for each of 1"):
        Bags.from_arrow(pa.array([1]), [None, None])


def test_weights_with_the_columns_names_go_by_them():
    ids, weights = pa.table({"a": [1], "b": [2]}), pa.table({"b": [20.0], "a": [10.0]})
    assert Bags.from_arrow(ids, weights).weights.tolist() == [10, 20]
    assert Bags.from_arrow(ids, weights.rename_columns(["x", "y"])).weights.tolist() == [20, 10]


def test_a_dictionary_of_lists():
    column = pa.DictionaryArray.from_arrays(pa.array([0, 1, None, 0]), pa.array([[1, 2], [3]]))
    for given in (column[1:], pa.chunked_array([column[1:2], column[2:]])):
        assert Bags.from_arrow(given).to_lists() == [[[3], [], [1, 2]]]
