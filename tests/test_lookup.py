import itertools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized

import jax_tbe as tbe
from tests import cases, oracle
from tests.cases import DTYPES, POOLINGS, assert_close, assert_same_bits


def check_lookup(case, out_dtype="float32"):
    output = tbe.lookup(case.arrays, case.bags, out_dtype=out_dtype, **case.options)
    assert {str(block.dtype) for block in jax.tree.leaves(output)} == {out_dtype}
    assert_close(output, case.join(oracle.lookup(case)))


class LookupTest(parameterized.TestCase):
    def test_worked_example(self):
        users, items = jnp.array([[1.0], [2.0]]), jnp.array([[10.0, 20.0], [30.0, 40.0]])
        bags = tbe.Bags([1, 0, 0, 1, 1], [0, 1, 2, 4, 4, 4, 5], batch_size=2)
        output = tbe.lookup([users, items], bags, feature_tables=(0, 1, 1))
        assert output.dtype == jnp.float32
        assert output.tolist() == [[2, 40, 60, 0, 0], [1, 0, 0, 30, 40]]

    @parameterized.parameters(itertools.product(POOLINGS, DTYPES))
    def test_every_pooling_and_dtype(self, pooling, out_dtype):
        check_lookup(cases.make(dims=(20, 3, 64), dtypes=DTYPES, pooling=pooling), out_dtype)

    @parameterized.parameters(range(32))
    def test_random_cases(self, seed):
        check_lookup(cases.random_case(seed), DTYPES[seed % 3])

    @parameterized.parameters(itertools.product(("sum", "max"), DTYPES))
    def test_every_vector_tail(self, pooling, dtype):
        dims = (*range(1, 70), *range(71, 290, 7), 128, 256, 512, 1000, 1024, 1025, 2500)
        check_lookup(cases.make(dims=dims, dtypes=(dtype,), rows=3, batch=2, pooling=pooling))

    @parameterized.parameters(*POOLINGS)
    def test_batch_that_is_shared_between_threads(self, pooling):
        check_lookup(cases.make(dims=(48, 128), rows=999, batch=700, longest=12, pooling=pooling))

    def test_output_larger_than_the_cache(self):
        table = np.random.default_rng(0).normal(size=(50, 1024)).astype(np.float32)
        ids = np.arange(4200) % 50
        assert_same_bits(tbe.lookup([table], tbe.Bags.from_padded(ids)), table[ids])

    @parameterized.parameters(zip((*DTYPES, *cases.FORMATS), itertools.cycle(DTYPES)))
    def test_bags_of_one_id_give_the_same_bits_beside_an_empty_bag(self, name, out_dtype):
        """The CPU has another kernel for runs of such bags."""
        rng = np.random.default_rng(0)
        tables = [rng.normal(size=(9, dim)).astype(np.float32) for dim in (3, 16, 21, 70, 128)]
        tables = [x.astype(name) if name in DTYPES else tbe.quantize(x, name) for x in tables]
        ids, weights = rng.integers(0, 9, 5 * 40), rng.normal(size=5 * 40).astype(np.float32)
        alone, beside = (
            tbe.lookup(
                tables,
                tbe.Bags(ids, np.cumsum([0, *lengths * 5]), weights, batch_size=len(lengths)),
                out_dtype=out_dtype,
            )
            for lengths in ([1] * 40, [1] * 40 + [0])
        )
        assert_same_bits(alone, beside[:40])

    @parameterized.parameters(
        (np.int32, 9), (np.int32, -2), (np.int64, 2**32), (np.int64, -(2**63))
    )
    def test_a_bad_id_is_found_in_every_lane(self, dtype, bad):
        with jax.enable_x64():
            for position in range(19):
                ids = np.zeros(19, dtype)
                ids[position] = bad
                with self.assertRaisesRegex(tbe.BadValueError, str(bad)):
                    tbe.lookup([jnp.ones((9, 2), "float32")], tbe.Bags(ids, [0, 19], batch_size=1))

    def test_one_very_long_bag(self):
        table = np.arange(8, dtype=np.float32).reshape(4, 2)
        bags = tbe.Bags.from_lengths(np.arange(40_000) % 4, [0, 40_000, 0])
        assert tbe.lookup([table], bags).tolist() == [[0, 0], [120_000, 160_000], [0, 0]]

    @parameterized.parameters(itertools.product((np.int32, np.int64), repeat=2))
    def test_id_and_offset_widths(self, id_dtype, offset_dtype):
        case = cases.make(batch=21, id_dtype=id_dtype, weighted=True, padding=0)
        case.offsets = case.offsets.astype(offset_dtype)
        with jax.enable_x64():
            assert (case.bags.ids.dtype, case.bags.offsets.dtype) == (id_dtype, offset_dtype)
            check_lookup(case)

    @parameterized.parameters(*POOLINGS)
    def test_nothing_to_look_up(self, pooling):
        tables = [jnp.ones((3, 2)), jnp.ones((0, 2))]
        for ids, offsets, batch in (([], [0] * 5, 2), ([], [0], 0), ([7, 7], [0] * 3, 1)):
            output = tbe.lookup(tables, tbe.Bags(ids, offsets, batch_size=batch), pooling=pooling)
            shape = (len(ids), 2) if pooling == "none" else (batch, 4)
            assert_same_bits(output, np.zeros(shape, np.float32))

    def test_weights_stay_with_their_ids_past_padding(self):
        table = jnp.array([[1.0], [10.0]])
        bags = tbe.Bags([-1, 1, -1, 0], [0, 4], [100.0, 2.0, np.nan, 3.0], batch_size=1)
        assert tbe.lookup([table], bags).item() == 23
        assert tbe.lookup([table], bags, pooling="mean").item() == 11.5

    def test_mean_whose_weights_sum_to_zero(self):
        bags = tbe.Bags([0, 1], [0, 2], [1.0, -1.0], batch_size=1)
        assert tbe.lookup([jnp.array([[1.0], [4.0]])], bags, pooling="mean").item() == -1.5

    def test_max_of_negative_infinite_and_nan_rows(self):
        table = jnp.tile(jnp.array([[-3.0, -np.inf, 1.0, np.nan], [-2.0, -np.inf, np.nan, 1.0]]), 5)
        output = tbe.lookup([table], tbe.Bags.from_lists([[[0, 1]]]), pooling="max")
        np.testing.assert_array_equal(output, [[-2, -np.inf, np.nan, np.nan] * 5])

    def test_sums_are_float32(self):
        bags = tbe.Bags.from_lengths(np.zeros(5001, int), [5001])
        for dtype in DTYPES:
            assert tbe.lookup([jnp.ones((1, 1), dtype)], bags).item() == 5001

    @parameterized.parameters(itertools.product(("bfloat16", "float16"), (1, 4, 64)))
    def test_every_16_bit_value_decodes_and_rounds_as_numpy_does(self, dtype, dim):
        def convert(values, to):
            bags = tbe.Bags.from_padded(np.arange(values.size // dim))
            output = tbe.lookup([values.reshape(-1, dim)], bags, out_dtype=to)
            return np.asarray(output).astype(np.float32).ravel()

        values = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype))
        with np.errstate(all="ignore"):
            wide = values.astype(np.float32)
            normal = ~(np.abs(wide) < 2.0**-126)  # XLA flushes smaller ones to zero.
            np.testing.assert_array_equal(convert(values, "float32")[normal], wide[normal])
            halfway = wide + (np.roll(wide, -1) - wide) / 2
            near = np.concatenate([np.nextafter(halfway, 0), halfway, halfway * 1.0001, wide * 3])
            near[np.abs(near) < 2.0**-126] = 0
            expected = near.astype(jnp.dtype(dtype)).astype(np.float32)
        np.testing.assert_array_equal(convert(near, dtype), expected)

    def test_per_feature_output(self):
        case = cases.make()
        blocks = tbe.lookup(case.arrays, case.bags, per_feature=True)
        assert isinstance(blocks, tuple)
        assert_close(blocks, oracle.lookup(case))

    def test_hundreds_of_tables(self):
        check_lookup(cases.make(dims=(4, 9, 32) * 100, rows=2, batch=3, dtypes=DTYPES[:2]))
