"""FBGEMM's table-batched embedding modules, on the CPU."""

from typing import Any

import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as training
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation, PoolingMode

from bench.contenders.torch_loop import tensor, to_numpy
from bench.harness import Refused, Runner
from bench.options import EPS, LEARNING_RATE, Options, sample_rows
from bench.workloads import Workload

_OPTIMIZERS = {
    "sgd": EmbOptimType.EXACT_SGD,
    "adagrad": EmbOptimType.EXACT_ADAGRAD,
    "rowwise_adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
}
_DTYPES = {"float32": SparseType.FP32, "float16": SparseType.FP16}
POOLING = {"sum": PoolingMode.SUM, "mean": PoolingMode.MEAN, "none": PoolingMode.NONE}


def _module(workload: Workload, how: Options, optimizer: str) -> Any:
    for refused, what in (
        (how.platform != "cpu", "only its CPU build is compared"),
        (workload.dim % 4, "dims must be multiples of 4"),
        (how.dtype not in _DTYPES, f"no {how.dtype} on the CPU"),
        (how.pooling not in POOLING, f"no {how.pooling} pooling"),
        (optimizer not in (*_OPTIMIZERS, "dense"), f"no {optimizer} on the CPU"),
    ):
        if refused:
            raise Refused(what)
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


def _batches(workload: Workload) -> list[tuple[Any, ...]]:
    # int64 is the width that the modules use inside.
    return [
        (tensor(ids, "cpu", "int64"), tensor(offsets, "cpu", "int64"), tensor(weights, "cpu"))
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
