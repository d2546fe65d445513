"""Weights and batches that come from PyTorch give PyTorch's results."""

import types

import jax.numpy as jnp
import numpy as np
import pytest

import jax_tbe as tbe
from jax_tbe import io

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.host_only


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_weights_keep_their_bits_and_are_copied(dtype):
    weight = torch.nn.Parameter(torch.randn(5, 3).to(getattr(torch, dtype)))
    expected = weight.detach().float().numpy().copy()
    found = io.from_torch({"w": weight, "more": [(weight.T, None), torch.tensor(3)]})
    weight.data.zero_()
    assert found["w"].dtype == dtype
    np.testing.assert_array_equal(found["w"].astype(jnp.float32), expected)
    np.testing.assert_array_equal(found["more"][0][0].astype(jnp.float32), expected.T)
    assert found["more"][1] == 3


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag(mode):
    module = torch.nn.EmbeddingBag(9, 4, mode=mode, include_last_offset=True)
    ids, offsets = torch.tensor([1, 8, 8, 0]), torch.tensor([0, 3, 3, 4])
    weights = torch.rand(4, requires_grad=True) if mode == "sum" else None
    bags = tbe.Bags(ids, offsets, weights, batch_size=3)
    found = tbe.lookup([io.from_torch(module.weight)], bags, pooling=mode)
    np.testing.assert_allclose(found, module(ids, offsets, weights).detach(), atol=1e-6)


def test_training_goes_on_from_fbgemm():
    ops = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    module = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, 4, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU) for rows in (5, 7)],
        optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.1,
    )
    ids, offsets = torch.tensor([1, 4, 6, 6, 0]), torch.tensor([0, 2, 2, 4, 5])
    module(ids, offsets).square().sum().backward()
    tables = io.from_torch(module.split_embedding_weights())
    slots = [{"sum_of_squares": s} for (s,) in io.from_torch(module.split_optimizer_states())]
    module(ids, offsets).square().sum().backward()

    pooled, pullback = tbe.sparse_vjp(tables, tbe.Bags(ids, offsets, batch_size=2))
    state = tbe.optim.State(jnp.int32(1), tuple(slots))
    tables, _ = tbe.optim.rowwise_adagrad(0.1).apply(pullback(2 * pooled), state, tables)
    for ours, theirs in zip(tables, module.split_embedding_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


@pytest.mark.parametrize("keys", [False, True])
def test_keyed_jagged(keys):
    first = 2**40 if keys else 3
    kjt = types.SimpleNamespace(  # The methods of TorchRec's class, which is not a dependency.
        values=lambda: torch.tensor([first, 1, 2]),
        lengths=lambda: torch.tensor([2, 0, 1], dtype=torch.int32),
        weights_or_none=lambda: torch.tensor([0.5, 1, 2], dtype=torch.bfloat16),
        stride_per_key=lambda: [2, 1],
    )
    bags = io.from_keyed_jagged(kjt, keys=keys, capacity=4)
    assert bags.to_lists() == [[[first, 1], []], [[2]]]
    assert (bags.keyed, bags.weights.tolist()) == (keys, [0.5, 1, 2, 0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: io.from_torch({"a": torch.ones(1).double()}), r"tensors\['a'\].*would be rounded"),
        (lambda: io.from_torch(torch.tensor([2**40])), "fit int32"),
        (lambda: io.from_torch(torch.nn.Embedding(1, 1)), "expected a torch tensor"),
        (
            lambda: io.from_torch(torch.quantize_per_tensor(torch.ones(1), 1, 0, torch.quint8)),
            "from_fused_rows",
        ),
        (lambda: io.from_keyed_jagged({}), "expected a KeyedJaggedTensor"),
    ],
)
@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_lists_of_tensors_that_need_gradients():
    weights = torch.tensor([0.5, 2.0], requires_grad=True)
    bags = tbe.Bags.from_lists([[torch.tensor([1, 2]), [3]]], [[weights, [4.0]]])
    assert bags.to_lists() == [[[1, 2], [3]]] and bags.weights.tolist() == [0.5, 2, 4]
