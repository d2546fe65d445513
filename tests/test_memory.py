"""A step is in place, and reaches every row of a very large table."""

import resource

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized

import jax_tbe as tbe
from tests import cases


def plain(tables, bags):
    output, pullback = tbe.sparse_vjp(tables, bags)
    return pullback(jnp.tanh(output)), output


def constant_cotangent(tables, bags):
    output, pullback = tbe.sparse_vjp(tables, bags)
    return pullback(jnp.ones_like(output)), output


def learned_weights(tables, bags):
    output, pullback = tbe.sparse_vjp(tables, bags, weights_grad=True)
    return pullback(jnp.tanh(output))


def accumulated_and_clipped(tables, bags):
    def body(total, _):
        return total + plain(tables, bags)[0], None

    total, _ = jax.lax.scan(body, tbe.SparseGrad.zeros(tables, 16), length=3)
    return tbe.clip_by_global_norm(total + plain(tables, bags)[0], 1.0), None


class MemoryTest(parameterized.TestCase):
    @parameterized.product(
        gradient=(plain, constant_cotangent, learned_weights, accumulated_and_clipped),
        scan=(False, True),
    )
    def test_temporary_memory_does_not_grow_with_the_table(self, gradient, scan):
        optimizer = tbe.optim.partial_rowwise_adam(0.1)
        bags = tbe.Bags.from_lists([[[0, 1]], [[2]]], [[[1, 1]], [[1]]])

        def step(carry, _=None):
            tables, state = carry
            grad, extra = gradient(tables, bags)
            return optimizer.apply(grad, state, tables), extra

        def temporary_bytes(rows):
            tables = [jax.ShapeDtypeStruct((rows, 16), dtype) for dtype in ("float32", "bfloat16")]
            function = (lambda c: jax.lax.scan(step, c, length=4)) if scan else step
            carry = tables, jax.eval_shape(optimizer.init, tables)
            memory = jax.jit(function, donate_argnums=0).lower(carry).compile().memory_analysis()
            assert memory.alias_size_in_bytes >= rows * (16 * (4 + 2 + 4 + 4) + 8)
            return memory.temp_size_in_bytes

        assert temporary_bytes(10_000_000) == temporary_bytes(1000) < 100_000

    @pytest.mark.large
    def test_a_table_of_more_than_2_to_the_31_elements(self):
        rows, dim = 2**24 + 3, 128
        make = jax.jit(lambda: jnp.ones((rows, dim), jnp.bfloat16))
        bags = tbe.Bags.from_lists([[[rows - 1, rows - 2, rows - 1]]])
        probe = tbe.Bags.from_padded(np.array([rows - 1, rows - 2, rows - 3, 2, 1, 0]))
        optimizer = tbe.optim.sgd(1.0)
        tables = [make().block_until_ready()]
        address = tables[0].unsafe_buffer_pointer()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        tables, _ = cases.train_step(optimizer)(
            tables, optimizer.init(tables), bags, jnp.ones((1, dim))
        )
        expected = np.float32([[-1], [0], [1], [1], [1], [1]]).repeat(dim, 1)
        cases.assert_same_bits(tbe.lookup(tables, probe), expected)
        assert tables[0].unsafe_buffer_pointer() == address
        # The kernels' own scratch space, which XLA's analysis cannot see, is small too.
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 1.1 * peak
        cases.assert_same_bits(tbe.lookup([tbe.quantize(tables[0], "int8")], probe), expected)
        grads = jax.jit(jax.grad(lambda t: tbe.lookup(t, bags).sum()), donate_argnums=0)(tables)
        cases.assert_same_bits(tbe.lookup(grads, probe), 1 - expected)


@pytest.mark.host_only
def test_many_tables_are_updated_in_place_by_a_call_that_fusion_passes_over():
    tables, optimizer = [jnp.ones((5000, 8)) for _ in range(40)], tbe.optim.adam(0.5)
    bags = tbe.Bags.from_padded([np.array([3])] * 40)
    arguments = tables, optimizer.init(tables), bags, jnp.ones((1, 320))
    compiled = cases.train_step(optimizer).lower(*arguments).compile()
    assert "custom_call_has_side_effect=true" in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < tables[0].nbytes
    cases.assert_close(compiled(*arguments)[0][39][2:4, 0], np.array([1, 0.5]))
