"""The library under jit, vmap, scan and checkpoint, and nestings of them with grad."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import jax_tbe as tbe
from tests import cases, oracle
from tests.cases import POOLINGS, assert_close, assert_same_bits


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def lanes(pooling, batch=4, **options):
    """Three cases with different bags and the same tables."""
    options |= {"feature_tables": (1, 0, 1), "weighted": pooling != "max", "capacity": 64}
    found = [cases.make(seed, pooling=pooling, batch=batch, **options) for seed in range(3)]
    for case in found:
        case.tables = found[0].tables
    return found


def total(output):
    return sum(jnp.sum(block) for block in jax.tree.leaves(output))


def summed_gradients(group):
    each = [oracle.gradients(c, [np.ones_like(x) for x in oracle.lookup(c)])[0] for c in group]
    return [sum(grads) for grads in zip(*each, strict=True)]


class TransformTest(parameterized.TestCase):
    def test_jit_and_disable_jit_give_the_eager_bits(self):
        case = cases.make(weighted=True)
        eager = tbe.lookup(case.arrays, case.bags)
        assert_same_bits(jax.jit(tbe.lookup)(case.arrays, case.bags), eager)
        with jax.disable_jit():
            assert_same_bits(tbe.lookup(case.arrays, case.bags), eager)
            tbe.check()

    def test_all_tables_take_one_call(self):
        case = cases.make(dims=(1, 2, 3, 4))
        text = jax.jit(tbe.lookup).lower(case.arrays, case.bags).as_text()
        assert text.count("custom_call") == 1

    def test_ragged_batches_compile_once(self):
        traces = []

        @jax.jit
        def function(table, bags):
            traces.append(bags)
            return tbe.lookup([table], bags)

        for lists in ([[0], [1, 2]], [[], []], [[2, 2, 2], [1]]):
            output = function(jnp.arange(3.0)[:, None], tbe.Bags.from_lists([lists], capacity=8))
            assert output[:, 0].tolist() == [sum(bag) for bag in lists]
        assert len(traces) == 1

    @parameterized.parameters(itertools.product(POOLINGS, (4, (2, 0, 5))))
    def test_vmap_over_bags(self, pooling, batch):
        group = lanes(pooling, batch)

        def function(tables, bags):
            return tbe.lookup(tables, bags, **group[0].options)

        mapped = jax.vmap(function, (None, 0))

        @jax.jit
        def everything(tables, bags):
            return (
                mapped(tables, bags),
                jax.grad(lambda t: total(mapped(t, bags)))(tables),
                jax.vmap(jax.grad(lambda t, b: total(function(t, b))), (None, 0))(tables, bags),
            )

        output, grads, lane_grads = everything(group[0].arrays, stack([c.bags for c in group]))
        assert_close(output, stack([case.join(oracle.lookup(case)) for case in group]))
        assert_close(grads, summed_gradients(group))
        assert_close(lane_grads, stack([summed_gradients([case]) for case in group]))

    def test_vmap_over_weights_and_its_gradient(self):
        case = cases.make(weighted=True)
        weights = np.stack([case.weights, 2 * case.weights], axis=1)
        function = jax.vmap(lambda w: tbe.lookup(case.arrays, case.bags.with_weights(w)), 1)
        expected = case.join(oracle.lookup(case))
        assert_close(jax.jit(function)(weights), np.stack([expected, 2 * expected]))
        d_weights = oracle.gradients(case, [np.ones_like(x) for x in oracle.lookup(case)])[2]
        found = jax.jit(jax.grad(lambda w: function(w).sum()))(weights)
        assert_close(found, np.stack([d_weights] * 2, axis=1))

    def test_vmap_over_tables(self):
        case = cases.make()
        tables = [np.stack([case.tables[0], -case.tables[0]], axis=2), case.tables[1]]
        function = jax.vmap(lambda t: tbe.lookup(t, case.bags), ([2, None],))
        first, second = oracle.lookup(case)
        assert_close(
            function(tables), np.stack([np.hstack([first, second]), np.hstack([-first, second])])
        )
        grads, expected = jax.grad(lambda t: function(t).sum())(tables), summed_gradients([case])
        assert_close(grads, [np.stack([expected[0]] * 2, axis=2), 2 * expected[1]])

    def test_nested_vmap_over_single_examples(self):
        table = jnp.arange(10.0)[:, None]
        ids = np.random.default_rng(0).integers(0, 10, (2, 3, 4))
        one = lambda bag: tbe.lookup([table], tbe.Bags.from_padded(bag[None]))[0, 0]  # noqa: E731
        assert_close(jax.jit(jax.vmap(jax.vmap(one)))(ids), ids.sum(2))
        assert jax.jit(jax.vmap(one))(ids[0, :0]).shape == (0,)

    def test_grad_of_vmap_builds_one_table_gradient(self):
        def loss(table, ids):
            return jax.vmap(lambda i: tbe.lookup([table], tbe.Bags.from_padded(i[None])))(ids).sum()

        table = jax.ShapeDtypeStruct((100_000, 8), jnp.float32)
        compiled = jax.jit(jax.grad(loss)).lower(table, np.zeros((64, 3), np.int32)).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 100_000

    @parameterized.parameters(([1, 2],), ([0, 3],), ([0, -1],), ([-1, 1],))
    def test_vmap_reports_a_lane_with_bad_offsets(self, bad):
        function = jax.vmap(
            lambda o: tbe.lookup([jnp.ones((3, 1))], tbe.Bags([0, 1], o, batch_size=1))
        )
        assert np.isnan(jax.jit(function)(np.array([[0, 1], bad, [0, 0]]))[1]).all()
        with pytest.raises(tbe.BadValueError, match="offsets"):
            tbe.check()

    def test_vmap_trains_an_ensemble(self):
        case = cases.make()
        cotangents = case.cotangents()

        def step(rate):
            optimizer = tbe.optim.sgd(rate)
            tables = case.arrays
            return optimizer.apply(case.sparse_grad(cotangents), optimizer.init(tables), tables)[0]

        grads = oracle.gradients(case, cotangents)[0]
        expected = [
            np.stack([t - 0.5 * g, t - 2 * g]) for t, g in zip(case.tables, grads, strict=True)
        ]
        assert_close(jax.vmap(step)(np.float32([0.5, 2])), expected)

    @parameterized.parameters(itertools.product(("mean", "max"), (False, True)))
    def test_grad_of_scan(self, pooling, checkpoint):
        group = lanes(pooling)

        def loss(tables, all_bags):
            def body(carry, bags):
                return carry + tbe.lookup(tables, bags, **group[0].options).sum(), None

            return jax.lax.scan(jax.checkpoint(body) if checkpoint else body, 0.0, all_bags)[0]

        value, grads = jax.value_and_grad(loss)(group[0].arrays, stack([c.bags for c in group]))
        assert_close(value, sum(x.sum() for case in group for x in oracle.lookup(case)), slack=4)
        assert_close(grads, summed_gradients(group))

    def test_jacrev(self):
        bags = tbe.Bags.from_lists([[[0, 0], [2]]])
        jacobian = jax.jacrev(lambda t: tbe.lookup([t[:, None]], bags)[:, 0])(jnp.ones(3))
        assert jacobian.tolist() == [[2, 0, 0], [0, 0, 1]]

    def test_training_in_scan_equals_separate_steps(self):
        group = lanes("sum")
        optimizer = tbe.optim.adam(0.1)
        step = cases.train_step(optimizer, **group[0].options)
        cotangent = group[0].join(group[0].cotangents())
        carry = group[0].arrays, optimizer.init(group[0].arrays)
        scanned, _ = jax.lax.scan(
            lambda c, bags: (step(*c, bags, cotangent), None), carry, stack([c.bags for c in group])
        )
        for case in group:
            carry = step(*carry, case.bags, cotangent)
        assert_same_bits(scanned, carry)

    def test_platform_without_kernels_is_an_error(self):
        case = cases.make()
        traced = jax.jit(tbe.lookup).trace(case.arrays, case.bags)
        with pytest.raises(NotImplementedError, match=r"no kernels for the tpu.*pip install"):
            traced.lower(lowering_platforms=("tpu",))
