"""Pruned tables, and refreshing the rows of serving tables."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import jax_tbe as tbe
from tests import cases, oracle
from tests.cases import FORMATS, POOLINGS, assert_close, assert_same_bits

INDEXES = ("array", "hash")
ROWS = np.random.default_rng(0).normal(size=(9, 6)).astype(np.float32)


def rows_of(table, ids):
    return tbe.lookup([table], tbe.Bags.from_padded(np.asarray(ids)))


class PruneTest(parameterized.TestCase):
    @parameterized.parameters(itertools.product(INDEXES, POOLINGS))
    def test_against_the_oracle(self, index, pooling):
        case = cases.make(dims=(8, 5), rows=40, batch=9, pooling=pooling, weighted=pooling != "max")
        rng = np.random.default_rng(1)
        masks = [rng.random(len(table)) < 0.5 for table in case.tables]
        sources = [case.tables[0], tbe.quantize(case.tables[1], "int4")]
        tables = [
            tbe.prune(sources[0], masks[0], index=index),
            tbe.prune(sources[1], rng.permutation(np.flatnonzero(masks[1])), index=index),
        ]
        found = jax.jit(lambda t, b: tbe.lookup(t, b, **case.options))(tables, case.bags)
        # A removed row is zeros that count in a mean, and never wins a maximum.
        decoded = [case.tables[0], oracle.dequantize(*oracle.quantize(case.tables[1], "int4"))]
        gone = -np.inf if pooling == "max" else 0
        case.tables = [np.where(m[:, None], t, gone) for m, t in zip(masks, decoded, strict=True)]
        assert_close(found, np.nan_to_num(case.join(oracle.lookup(case)), neginf=0))

    def test_a_64_bit_id_space(self):
        rng = np.random.default_rng(0)
        ids = np.concatenate([[0, 5, 2**32 + 5, 2**63 - 2], rng.integers(2**40, 2**62, 2000)])
        rows = np.arange(1, len(ids) + 1, dtype=np.float32)[:, None]
        table = tbe.PrunedTable.from_rows(rows, ids, 2**63 - 1)
        assert table.hashed
        assert table.nbytes <= len(ids) * (4 + 48)
        with jax.enable_x64():
            assert_same_bits(rows_of(table, ids), rows)
            assert not rows_of(table, ids[4:] + 2**32).any()

    @parameterized.parameters(*INDEXES)
    def test_more_ids_than_one_block_of_the_search(self, index):
        rng = np.random.default_rng(0)
        rows = np.arange(1, 5001, dtype=np.float32)[:, None]
        keep, ids = rng.random(len(rows)) < 0.4, rng.integers(len(rows), size=7000)
        found = rows_of(tbe.prune(rows, keep, index=index), ids)
        assert_same_bits(found, (rows * keep[:, None])[ids])

    def test_ids_past_int32_need_x64(self):
        ids = jnp.array([3_000_000_000, 2**31 - 1], jnp.uint32)
        table = tbe.PrunedTable.from_rows(ROWS[:2], ids, 2**32)
        for call in (
            lambda: tbe.lookup([table], tbe.Bags.from_padded(ids), skip_bad_ids=True),
            lambda: jax.jit(tbe.update_rows)(table, ids, ROWS[:2]),
        ):
            with pytest.raises(ValueError, match="while jax_enable_x64 is off, got 4294967296"):
                call()
        with jax.enable_x64():
            assert_same_bits(tbe.lookup([table], tbe.Bags.from_padded(ids)), ROWS[:2])

    def test_dequantizing_keeps_the_map(self):
        small = tbe.quantize(ROWS, "int4")
        found = tbe.dequantize(tbe.prune(small, [5, 1]))
        assert_same_bits(found, tbe.prune(tbe.dequantize(small), [5, 1]))

    def test_auto_takes_the_smaller_index(self):
        assert not tbe.prune(ROWS, [1, 2, 3]).hashed
        assert tbe.prune(np.zeros((100, 1), np.float32), [1]).hashed

    @parameterized.parameters(*INDEXES)
    def test_ids_are_checked_against_the_original_table(self, index):
        for keep in ([], [0, 3]):
            table = tbe.prune(ROWS, keep, index=index)
            assert not rows_of(table, [8, -1]).any()
            for bad in (9, -2):
                with pytest.raises(tbe.BadValueError, match=rf"id {bad} at position 1.*\[0, 9\)"):
                    rows_of(table, [0, bad])

    def test_a_damaged_index_is_reported_and_a_full_hash_map_ends(self):
        table = tbe.prune(ROWS, [0, 3], index="array")
        for row in (2, -7):
            with pytest.raises(
                tbe.BadValueError, match="index: expected -1 or a kept row for id 3"
            ):
                rows_of(dataclasses.replace(table, index=table.index.at[3].set(row)), [3])
        assert not rows_of(
            dataclasses.replace(table, index=jnp.zeros((4, 3), jnp.int32)), [3]
        ).any()

    @parameterized.parameters(
        (lambda: tbe.prune(ROWS, [1, 1]), "keep: expected distinct ids, got 1 more than once"),
        (lambda: tbe.prune(ROWS, [9]), r"keep: expected ids in \[0, 9\), got 9"),
        (lambda: tbe.prune(ROWS, [True]), r"keep: expected a mask of shape \[9\]"),
        (lambda: tbe.prune(ROWS, [1], index="tree"), "index: expected one of.*'auto'"),
        (lambda: tbe.PrunedTable.from_rows(ROWS, [1], 9), "ids: expected one for each of 9 rows"),
        (lambda: tbe.PrunedTable.from_rows(ROWS[:1], [1], 2**40, index="array"), "num_ids: exp"),
        (lambda: rows_of(tbe.PrunedTable(ROWS, np.zeros(3, np.int32), 4), [0]), "index: expected"),
    )
    def test_bad_arguments(self, call, message):
        with pytest.raises(ValueError, match=message):
            call()


class UpdateRowsTest(parameterized.TestCase):
    @parameterized.parameters(*FORMATS, "bfloat16")
    def test_it_equals_converting_the_updated_table(self, name):
        def convert(table):
            return tbe.quantize(table, name) if name in FORMATS else jnp.asarray(table, name)

        ids, values = [7, 2, -1, 7, 0], 3 * ROWS[:5]
        values[2] = np.nan  # Padding may hold anything.
        expected = ROWS.copy()
        expected[[2, 7, 0]] = values[[1, 3, 4]]
        assert_same_bits(tbe.update_rows(convert(ROWS), ids, values), convert(expected))
        assert_same_bits(tbe.update_rows(convert(ROWS), [], ROWS[:0]), convert(ROWS))

    @parameterized.parameters(*INDEXES)
    def test_pruned_rows_stay_pruned(self, index):
        def convert(table):
            return tbe.prune(tbe.quantize(table, "int8", half_scales=True), [5, 1, 8], index=index)

        expected = ROWS.copy()
        expected[[8, 2]] = ROWS[:2]
        assert_same_bits(tbe.update_rows(convert(ROWS), [8, 2], ROWS[:2]), convert(expected))

    @parameterized.parameters(*cases.DTYPES)
    def test_a_float_table_is_not_copied(self, dtype):
        update = jax.jit(tbe.update_rows, donate_argnums=0)
        compiled = update.lower(jnp.ones((20_000, 6), dtype), np.array([3, 4]), ROWS[:2]).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 10_000

    @parameterized.parameters(range(3))
    def test_many_rows_on_one_device_and_on_a_mesh(self, seed):
        rng = np.random.default_rng(seed)
        ids, values = rng.integers(-3, 310, 1000), rng.random((1000, 5), np.float32)
        table = rng.random((300, 5), np.float32)
        expected = table.copy()
        for row, new in zip(ids, values, strict=True):
            if 0 <= row < len(table):
                expected[row] = new
        assert_same_bits(tbe.update_rows(table, ids, values, skip_bad_ids=True), expected)
        with jax.set_mesh(jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Explicit,))):
            table = jax.device_put(table, jax.P("x"))
            assert_same_bits(tbe.update_rows(table, ids, values, skip_bad_ids=True), expected)

    def test_it_is_in_place(self):
        update = jax.jit(tbe.update_rows, donate_argnums=0)
        table = tbe.quantize(jnp.ones((20_000, 6)), "int4")
        arguments = np.array([3, 4]), ROWS[:2]
        assert (
            update.lower(table, *arguments).compile().memory_analysis().temp_size_in_bytes < 10_000
        )
        address = table.data.unsafe_buffer_pointer()
        table = update(table, *arguments)
        assert table.data.unsafe_buffer_pointer() == address
        assert_same_bits(table.data[3:5], tbe.quantize(ROWS[:2], "int4").data)

    @parameterized.parameters(
        (9, 1.0, r"^ids: got id 9 at position 1; expected .* \[0, 9\)\. "),
        (8, np.nan, "row 1 cannot be"),
    )
    def test_bad_values_write_nothing(self, last_id, value, message):
        arguments = np.array([0, last_id]), np.float32([[1] * 6, [value] * 6])
        with pytest.raises(tbe.BadValueError, match=message):
            tbe.update_rows(tbe.quantize(ROWS, "int4"), *arguments)
        table = jax.jit(tbe.update_rows, donate_argnums=0)(tbe.quantize(ROWS, "int4"), *arguments)
        assert_same_bits(table, tbe.quantize(ROWS, "int4"))
        with pytest.raises(tbe.BadValueError, match=message):
            tbe.check()

    @parameterized.parameters(
        ("float16", 65519.0, 65504.0, 65520.0),
        ("bfloat16", 2.0**128 - 2.0**119 - 2.0**104, 2.0**128 - 2.0**120, 2.0**119 - 2.0**128),
        ("float32", 2.0**128 - 2.0**104, 2.0**128 - 2.0**104, 1e39),
        ("float32", 1.0, 1.0, np.nan),
    )
    def test_a_float_table_never_overflows(self, dtype, fitting, rounded, bad):
        table, ids = jnp.zeros((2, 1), dtype), np.array([0, 1])
        update = jax.jit(tbe.update_rows)
        assert update(table, ids, np.float32([[1], [fitting]])).tolist() == [[1], [rounded]]
        with pytest.raises(tbe.BadValueError, match="row 1 cannot be"):
            tbe.update_rows(tbe.prune(table, ids), ids, [[1], [bad]])
        with np.errstate(over="ignore"):
            assert_same_bits(update(table, ids, np.float32([[1], [bad]])), table)
        with pytest.raises(tbe.BadValueError, match="row 1 cannot be"):
            tbe.check()

    def test_a_table_on_explicit_axes_stays_there(self):
        with jax.set_mesh(jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Explicit,))):
            table, values = jax.device_put((ROWS, 2 * ROWS[:2]), jax.P("x"))
            found = jax.jit(tbe.update_rows)(table, np.array([1, 0]), values)
        assert found.sharding.is_equivalent_to(table.sharding, 2)
        assert_same_bits(found, np.vstack([2 * ROWS[[1, 0]], ROWS[2:]]))

    def test_a_float16_scale_never_overflows(self):
        for table in tbe.quantize(ROWS, "int8", half_scales=True), tbe.quantize(ROWS, "int2"):
            with pytest.raises(tbe.BadValueError, match="row 0 cannot be"):
                tbe.update_rows(table, [3], [[0] * 5 + [2e7]])

    def test_values_of_the_wrong_shape(self):
        with pytest.raises(
            ValueError, match=r"values: expected shape \[1, 6\], got float32\[2, 6\]"
        ):
            tbe.update_rows(ROWS, [0], ROWS[:2])
