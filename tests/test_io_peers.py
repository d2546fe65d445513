"""Bytes and lookups against torch and FBGEMM themselves, where the `peers` extra is installed."""

import importlib.util

import numpy as np
import pytest

import jax_tbe as tbe
from jax_tbe import io

pytestmark = pytest.mark.host_only


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs {module}")


BITS = {"int8": 8, "int4": 4, "int2": 2}
TORCH_NAMES = {"int8": "byte", "int4": "4bit", "int2": "2bit"}
TBE_NAMES = {"float16": "FP16", "float32": "FP32"}
ROWS, DIM = 200, 24
RNG = np.random.default_rng(0)
IDS, OFFSETS = RNG.integers(0, ROWS, 40, np.int32), np.int32([0, 1, 1, 9, 40])
WEIGHTS = RNG.normal(size=40).astype(np.float32)


def floats(dim=DIM):
    """Rows of many sizes, some of them constant, nearly constant, or full of ties."""
    rng = np.random.default_rng(dim)
    values = rng.normal(size=(ROWS, dim)) * 10 ** rng.uniform(-3, 1, (ROWS, 1))
    values[0], values[1], values[2] = 0, 0.1, 0.3 + 1e-5 * rng.random(dim)
    values[3] = np.arange(dim) % 7 / 2
    return values.astype(np.float32)


def assert_looks_up(table, expected):
    bags = tbe.Bags(IDS, OFFSETS, batch_size=len(OFFSETS) - 1).with_weights(WEIGHTS)
    np.testing.assert_allclose(tbe.lookup([table], bags), expected.numpy(), rtol=1e-5, atol=1e-4)


def torch_op(format, name):
    import torch

    return getattr(torch.ops.quantized, f"embedding_bag_{TORCH_NAMES[format]}_{name}")


def tensors(*arrays):
    import torch

    return [torch.from_numpy(array) for array in arrays]


def assert_same_bytes(values, format, theirs):
    table = tbe.quantize(values, format)
    np.testing.assert_array_equal(io.to_fused_rows(table), theirs.numpy())
    np.testing.assert_array_equal(io.from_fused_rows(theirs, format).data, table.data)


@needs("torch")
@pytest.mark.parametrize("dim", [4, 36])
@pytest.mark.parametrize("format", BITS)
def test_torch_bytes(format, dim):
    assert_same_bytes(floats(dim), format, torch_op(format, "prepack")(*tensors(floats(dim))))


@needs("torch")
@pytest.mark.parametrize("format", BITS)
def test_torch_lookups(format):
    ids, offsets, weights, values = tensors(IDS, OFFSETS, WEIGHTS, floats())
    ours, theirs = tbe.quantize(-floats(), format), torch_op(format, "prepack")(values)
    for table, rows in [
        (ours, *tensors(io.to_fused_rows(ours))),
        (io.from_fused_rows(theirs, format), theirs),
    ]:
        expected = torch_op(format, "rowwise_offsets")(
            rows, ids, offsets, per_sample_weights=weights, include_last_offset=True
        )
        assert_looks_up(table, expected)


@needs("fbgemm_gpu")
@pytest.mark.parametrize("format", BITS)
def test_fbgemm_bytes(format):
    import fbgemm_gpu  # noqa: F401
    import torch

    (values,), ops = tensors(floats()), torch.ops.fbgemm
    if format == "int8":
        theirs = ops.FloatToFused8BitRowwiseQuantized(values)
    else:
        theirs = ops.FloatToFusedNBitRowwiseQuantizedSBHalf(values, BITS[format])
    assert_same_bytes(floats(), format, theirs)


@needs("fbgemm_gpu")
@pytest.mark.parametrize("alignment", [1, 16])
@pytest.mark.parametrize("format", [*BITS, "fp8", *TBE_NAMES])
@pytest.mark.filterwarnings("ignore:To copy construct:UserWarning")
def test_fbgemm_tbe(format, alignment):
    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as inference
    from fbgemm_gpu.split_embedding_configs import FP8QuantizationConfig, SparseType
    from fbgemm_gpu.tbe.utils import quantize_embs

    kind = SparseType[TBE_NAMES.get(format, format.upper())]
    module = inference.IntNBitTableBatchedEmbeddingBagsCodegen(
        [("table", ROWS, DIM, kind, inference.EmbeddingLocation.HOST)],
        device="cpu",
        output_dtype=SparseType.FP32,
        row_alignment=alignment,
    )
    module.initialize_weights()
    ((rows, _),) = module.split_embedding_weights(split_scale_shifts=False)

    config = FP8QuantizationConfig(exponent_bits=4, exponent_bias=7)
    module.assign_embedding_weights([quantize_embs(*tensors(floats()), kind, config)])
    imported = io.from_tbe_rows(rows, format, DIM)
    assert_looks_up(imported, module(*tensors(IDS, OFFSETS, WEIGHTS)))

    if format in BITS:
        ours = tbe.quantize(floats(), format, half_scales=format == "int8")
    else:  # Only an fp8 table that was imported has scales of 1.
        ours = imported if format == "fp8" else floats().astype(format)
    (exported,) = tensors(io.to_tbe_rows(ours, row_alignment=alignment))
    np.testing.assert_array_equal(exported.numpy(), rows.numpy())
    rows.zero_().copy_(exported)
    assert_looks_up(ours, module(*tensors(IDS, OFFSETS, WEIGHTS)))
