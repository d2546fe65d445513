"""Bad ids, offsets and gradients: eager calls raise; compiled code records and carries on."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import jax_tbe as tbe
from tests import cases, oracle
from tests.cases import POOLINGS, assert_close, assert_same_bits

BAD_OFFSETS = [
    ([1, 1, 2, 3, 4], "feature 0 has offset 1 at position 0"),
    ([-1, 1, 2, 3, 4], "feature 0 has offset -1 at position 0"),
    ([0, 2, 1, 3, 4], "feature 0 has offset 1 at position 2"),
    ([0, 1, 2, 3, 5], r"feature 1 has offset 5 at position 4.*len\(ids\) = 4"),
    ([0, 1, 2, 2**31 - 1, 4], "feature 1 has offset 2147483647 at position 3"),
    ([0, -(2**31), 2, 3, 4], "feature 0 has offset -2147483648 at position 1"),
]


def tables():
    return [jnp.ones((3, 2), jnp.float32), jnp.ones((5, 2), jnp.float32)]


def recorded(message):
    with pytest.raises(tbe.BadValueError, match=message):
        tbe.check()


def check_every_gradient_refuses(bags, pooling, message):
    optimizer = tbe.optim.adam(0.1)

    def gradient(tables):
        output, pullback = tbe.sparse_vjp(tables, bags, pooling=pooling)
        return pullback(jnp.ones_like(output))

    grad = jax.jit(gradient)(tables())
    recorded(message)
    step = jax.jit(optimizer.apply, donate_argnums=(1, 2))
    assert_same_bits(
        step(grad, optimizer.init(tables()), tables()), (tables(), optimizer.init(tables()))
    )
    recorded(message)
    dense = jax.jit(jax.grad(lambda t: tbe.lookup(t, bags, pooling=pooling).sum()))(tables())
    assert not any(x.any() for x in dense)
    recorded(message)
    assert np.isnan(jax.jit(tbe.SparseGrad.norm)(grad))
    recorded(message)
    for eager in (grad.norm, grad.to_dense, lambda: grad.compact(9)):
        with pytest.raises(tbe.BadValueError, match=message):
            eager()


class BadValueTest(parameterized.TestCase):
    @parameterized.parameters(itertools.product(POOLINGS, (3, -2, 2**31 - 1, -(2**31))))
    def test_bad_id(self, pooling, bad):
        bags = tbe.Bags([0, 1, bad, 4, 4], [0, 1, 3, 4, 5], batch_size=2)
        message = rf"feature 0 has id {bad} at position 2.*\[0, 3\) for table 0"
        with pytest.raises(tbe.BadValueError, match=message):
            tbe.lookup(tables(), bags, pooling=pooling)
        tbe.check()  # An eager error is not also recorded.
        output = jax.jit(lambda t, b: tbe.lookup(t, b, pooling=pooling))(tables(), bags)
        expected = np.ones(output.shape)
        expected[2 if pooling == "none" else 1, :2] = np.nan
        np.testing.assert_array_equal(output, expected)
        recorded(message)
        tbe.check()  # It was cleared.

    @parameterized.parameters(*POOLINGS)
    def test_bad_id_writes_no_row(self, pooling):
        bags = tbe.Bags([0, 1, 2, 4, 5], [0, 1, 3, 4, 5], batch_size=2)
        check_every_gradient_refuses(bags, pooling, "feature 1 has id 5 at position 4")

    @parameterized.parameters(*((*bad, POOLINGS[i % 4]) for i, bad in enumerate(BAD_OFFSETS)))
    def test_bad_offsets(self, offsets, message, pooling):
        bags = tbe.Bags([0, 1, 2, 0], offsets, batch_size=2)
        with pytest.raises(tbe.BadValueError, match=message):
            tbe.lookup(tables(), bags, pooling=pooling, skip_bad_ids=True)
        assert np.isnan(jax.jit(lambda t: tbe.lookup(t, bags, pooling=pooling))(tables())).all()
        recorded(message)
        check_every_gradient_refuses(bags, pooling, message)

    def test_weight_gradient_of_bad_bags_is_nan(self):
        @jax.jit
        @jax.grad
        def grad(weights, offsets):
            return tbe.lookup(
                tables()[:1], tbe.Bags([0, 1, 9, 9], offsets, weights, batch_size=2)
            ).sum()

        np.testing.assert_array_equal(
            grad(jnp.ones(4), np.array([0, 1, 3])), [2, np.nan, np.nan, 0]
        )
        recorded("id 9 at position 2")
        assert np.isnan(grad(jnp.ones(4), np.array([0, 1, 7]))).all()
        recorded("offset 7")

    def test_64_bit_values_are_not_cut_to_32(self):
        with jax.enable_x64():
            with pytest.raises(tbe.BadValueError, match=f"id {2**32 + 1} at"):
                tbe.lookup(tables()[:1], tbe.Bags([2**32 + 1], [0, 1], batch_size=1))
            for bags, message in (
                (tbe.Bags([0, 2**32], [0, 1, 2], batch_size=1), f"id {2**32} at"),
                (tbe.Bags([0, -(2**63)], [0, 1, 2], batch_size=1), f"id {-(2**63)} at"),
                (tbe.Bags([0, 0], [0, 1, 2**32 + 2], batch_size=1), f"offset {2**32 + 2} at"),
            ):
                check_every_gradient_refuses(bags, "sum", message)

    def test_the_first_of_many_bad_ids_is_named(self):
        case = cases.make(dims=(64, 64), batch=800, longest=20)
        case.ids[[700, 701, 5000, 9000]] = 1000, 1001, 1002, 1003
        with pytest.raises(tbe.BadValueError, match="id 1000 at position 700"):
            tbe.lookup(case.arrays, case.bags)

    def test_a_bad_id_in_a_frozen_table_stops_the_step(self):
        optimizer = tbe.optim.per_table([tbe.optim.sgd(1.0), None])
        bags = tbe.Bags([0, 5], [0, 1, 2], batch_size=1)
        result, _ = cases.train_step(optimizer)(
            tables(), optimizer.init(tables()), bags, jnp.ones((1, 4))
        )
        assert_same_bits(result, tables())
        recorded("id 5")

    @parameterized.parameters(*POOLINGS)
    def test_skipping_is_opt_in_and_treats_bad_ids_as_padding(self, pooling):
        case = cases.make(pooling=pooling)
        case.ids[1:20:3] = [-7, 24, 2**31 - 1, 99, -2, 30, 24]
        output, pullback = tbe.sparse_vjp(case.arrays, case.bags, skip_bad_ids=True, **case.options)
        assert_close(output, case.join(oracle.lookup(case)))
        cotangents = case.cotangents()
        assert_close(
            pullback(case.join(cotangents)).to_dense(), oracle.gradients(case, cotangents)[0]
        )

    @parameterized.parameters(np.nan, np.inf, -np.inf, 1e30)
    def test_a_row_with_a_bad_gradient_is_left_alone(self, bad):
        optimizer = tbe.optim.adam(0.5)
        table = np.ones((3, 21), np.float32)
        cotangent = np.ones_like(table)
        cotangent[1, 20] = bad
        bags = tbe.Bags.from_padded(np.arange(3))
        (result,), state = cases.train_step(optimizer)(
            [table], optimizer.init([table]), bags, cotangent
        )
        recorded("gradient of row 1 of table 0")
        assert_close(result, table * [[0.5], [1], [0.5]])
        for slot in state.slots[0].values():
            assert np.asarray(slot).any(1).tolist() == [True, False, True]
        with pytest.raises(tbe.BadValueError, match="row 1"):
            optimizer.apply(tbe.sparse_vjp([table], bags)[1](cotangent), state, [table])

    def test_a_nan_learning_rate_writes_nothing(self):
        optimizer = tbe.optim.sgd(lambda count: jnp.sqrt(count.astype(jnp.float32) - 1))
        bags = tbe.Bags([0, 0], [0, 1, 2], batch_size=1)
        result, _ = cases.train_step(optimizer)(
            tables(), optimizer.init(tables()), bags, jnp.ones((1, 4))
        )
        assert_same_bits(result, tables())
        recorded("learning_rate of optimizer 0 is NaN")

    @parameterized.parameters(("b1", 1.0), ("b2", -0.1), ("learning_rate", -1.0), ("eps", np.inf))
    def test_a_traced_setting_out_of_range_writes_nothing(self, name, value):
        @jax.jit
        def step(value):
            optimizer = tbe.optim.adam(**{"learning_rate": 0.1, name: value})
            output, pullback = tbe.sparse_vjp(tables(), tbe.Bags([0, 0], [0, 1, 2], batch_size=1))
            return optimizer.apply(pullback(output), optimizer.init(tables()), tables())[0]

        assert_same_bits(step(value), tables())
        recorded("out of range")

    def test_check_waits_for_steps_whose_results_were_dropped(self):
        @jax.jit
        def slow(matrix, ids):
            matrix = jax.lax.fori_loop(0, 30, lambda _, x: jnp.tanh(x @ x), matrix)
            return tbe.lookup([matrix], tbe.Bags.from_padded(ids))

        matrix = jnp.ones((256, 256))
        slow(matrix, np.array([0])).block_until_ready()
        for _ in range(3):
            slow(matrix, np.array([0]))
            slow(matrix, np.array([256]))
            recorded("id 256")

    def test_eager_grad_raises(self):
        with pytest.raises(tbe.BadValueError, match="id 3"):
            jax.grad(lambda t: tbe.lookup([t], tbe.Bags([3], [0, 1], batch_size=1)).sum())(
                tables()[0]
            )

    @parameterized.parameters(range(8))
    def test_random_ids_and_offsets_never_write_or_crash(self, seed):
        rng = np.random.default_rng(seed)
        case = cases.make(seed, pooling=POOLINGS[seed % 4], capacity=70)
        optimizer = tbe.optim.sgd(1.0)
        step, cotangent = cases.train_step(optimizer, **case.options), case.join(case.cotangents())
        for _ in range(10):
            ids, offsets = case.ids.copy(), case.offsets.copy()
            target, end = (ids, offsets[-1]) if seed < 4 else (offsets, len(offsets))
            target[rng.integers(0, end, 2)] = rng.choice([-1, 1], 2) * (
                71 << rng.integers(0, 24, 2)
            )
            bags = tbe.Bags(ids, offsets, batch_size=case.sizes)
            result, _ = step(case.arrays, optimizer.init(case.arrays), bags, cotangent)
            assert_same_bits(result, case.tables)
            recorded("bags.")


def test_the_cause_is_logged_once(capfd):
    function = jax.jit(tbe.lookup)
    for bad in (7, 8, 9):
        function(tables()[:1], tbe.Bags([bad], [0, 1], batch_size=1)).block_until_ready()
    recorded("id 7")
    log = capfd.readouterr().err
    assert log.count("jax_tbe: ") == 1
    assert "id 7" in log
