"""FBGEMM's table-batched embedding modules, on the CPU."""

from typing import Any

import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_inference as inference
from fbgemm_gpu import split_table_batched_embeddings_ops_training as training
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import (
    BoundsCheckMode,
    EmbeddingLocation,
    PoolingMode,
)

from bench import seeded
from bench.contenders.torch_loop import tensor, to_numpy
from bench.harness import Refused, Runner
from bench.options import EPS, LEARNING_RATE, Options, sample_rows
from bench.serving import Serving
from bench.workloads import Workload

_OPTIMIZERS = {
    "sgd": EmbOptimType.EXACT_SGD,
    "adagrad": EmbOptimType.EXACT_ADAGRAD,
    "rowwise_adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
}
_DTYPES = {"float32": SparseType.FP32, "float16": SparseType.FP16}
POOLING = {"sum": PoolingMode.SUM, "mean": PoolingMode.MEAN, "none": PoolingMode.NONE}


def _needs(platform: str, pooling: str) -> list[tuple[bool, str]]:
    return [
        (platform == "cpu", "only its CPU build is compared"),
        (pooling in POOLING, f"no {pooling} pooling"),
    ]


def _module(workload: Workload, how: Options, optimizer: str) -> Any:
    Refused.unless(
        *_needs(how.platform, how.pooling),
        (workload.dim % 4 == 0, "dims must be multiples of 4"),
        (how.dtype in _DTYPES, f"no {how.dtype} on the CPU"),
        (optimizer in (*_OPTIMIZERS, "dense"), f"no {optimizer} on the CPU"),
    )
    shape = workload.rows, workload.dim
    common = {"pooling_mode": POOLING[how.pooling], "weights_precision": _DTYPES[how.dtype]}
    if optimizer == "dense":
        module = training.DenseTableBatchedEmbeddingBagsCodegen(
            [shape] * workload.tables, use_cpu=True, **common
        )
    else:
        module = training.SplitTableBatchedEmbeddingBagsCodegen(
            [(*shape, EmbeddingLocation.HOST, training.ComputeDevice.CPU)] * workload.tables,
            optimizer=_OPTIMIZERS[optimizer],
            learning_rate=LEARNING_RATE,
            eps=EPS,
            **common,
        )
    with torch.no_grad():
        for t, weights in enumerate(module.split_embedding_weights()):
            weights.copy_(torch.from_numpy(workload.table(t)))
    return module


def _batches(workload: Workload | Serving, width: str = "int64") -> list[tuple[Any, ...]]:
    # int64 is the width that the training modules use inside.
    return [
        (tensor(ids, "cpu", width), tensor(offsets, "cpu", width), tensor(weights, "cpu"))
        for ids, offsets, weights in workload.batches
    ]


def lookup(workload: Workload, how: Options) -> Runner:
    module, batches = _module(workload, how, "sgd"), _batches(workload)
    call = torch.no_grad()(lambda i: module(*batches[i % len(batches)]))
    return Runner(call, lambda out: to_numpy(out[:256]))


def step(workload: Workload, how: Options) -> Runner:
    module, batches = _module(workload, how, how.optimizer), _batches(workload)
    cotangent = tensor(workload.cotangent(), "cpu")
    return Runner(
        lambda i: module(*batches[i % len(batches)]).backward(cotangent),
        lambda _: to_numpy(module.split_embedding_weights()[-1][sample_rows(workload)]),
    )


def dense_gradient(workload: Workload, how: Options) -> Runner:
    module, batches = _module(workload, how, "dense"), _batches(workload)
    cotangent = tensor(workload.cotangent(), "cpu")
    shape = workload.tables, workload.rows, workload.dim
    return Runner(
        lambda i: torch.autograd.grad(
            module(*batches[i % len(batches)]), module.weights, cotangent
        ),
        lambda grads: to_numpy(grads[0].view(shape)[-1][sample_rows(workload)]),
    )


def serve(case: Serving) -> Runner:
    """With its separate pass over the ids turned off, which favours it."""
    Refused.unless(
        *_needs(case.platform, case.pooling),
        (all(t.format != "bfloat16" for t in case.stored), "no bfloat16 tables"),
        (all(t.dim * t.bits % 8 == 0 for t in case.stored), "codes must fill whole bytes"),
    )
    types = _DTYPES | {"bfloat16": SparseType.BF16} | {f: SparseType(f) for f in seeded.QUANTIZED}
    module = inference.IntNBitTableBatchedEmbeddingBagsCodegen(
        [("", t.rows, t.dim, types[t.format], EmbeddingLocation.HOST) for t in case.stored],
        pooling_mode=POOLING[case.pooling],
        output_dtype=types[case.out_dtype],
        bounds_check_mode=BoundsCheckMode.NONE,
        device="cpu",
    )
    module.initialize_weights()
    for table, (rows, _) in zip(case.stored, module.split_embedding_weights(False), strict=True):
        codes, scale, bias = table.block
        parts = [scale, bias, codes] if table.format in seeded.INTEGERS else [codes]
        rows.copy_(torch.from_numpy(table.tile(*(part.view(np.uint8) for part in parts))))
    batches = _batches(case, "int32")
    call = torch.inference_mode()(lambda i: module(*batches[i % len(batches)]))
    return Runner(call, lambda out: to_numpy(out[:256]))
