"""A loop of torch's `embedding_bag`. Its outputs are not joined, which favours it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from bench import seeded
from bench.harness import Refused, Runner
from bench.options import EPS, LEARNING_RATE, Options, sample_rows
from bench.serving import Serving
from bench.workloads import Workload


def tensor(values: np.ndarray | None, platform: str, dtype: str | None = None) -> Any:
    """A copy in torch's own memory, which has huge pages."""
    if values is None:
        return None
    if platform == "gpu" and not torch.cuda.is_available():
        raise Refused("this build of torch has no CUDA")
    device = "cuda" if platform == "gpu" else "cpu"
    return torch.from_numpy(values).to(device, dtype and getattr(torch, dtype), copy=True)


def to_numpy(values: Any) -> np.ndarray:
    return values.detach().float().cpu().numpy()


def waiting(call: Callable[[int], Any], platform: str) -> Callable[[int], Any]:
    """`call`, made to return only when the device is done."""
    return call if platform == "cpu" else lambda i: (call(i), torch.cuda.synchronize())[0]


def features_of(
    workload: Workload | Serving, platform: str, dtype: str
) -> list[list[tuple[Any, ...]]]:
    return [
        [
            (tensor(ids, platform), tensor(offsets, platform), tensor(weights, platform, dtype))
            for ids, offsets, weights in (
                batch.feature(t, workload.batch) for t in range(workload.tables)
            )
        ]
        for batch in workload.batches
    ]


def sample_outputs(outputs: list[Any], workload: Workload | Serving) -> np.ndarray:
    return to_numpy(torch.cat(outputs, dim=int(workload.pooled))[:256])


class _Loop:
    def __init__(self, workload: Workload, how: Options, grad: bool, sparse: bool) -> None:
        if sparse and how.pooling == "max":
            raise Refused("no sparse gradient for max pooling")
        self.tables = [
            tensor(workload.table(t), how.platform, how.dtype).requires_grad_(grad)
            for t in range(workload.tables)
        ]
        self._batches = features_of(workload, how.platform, how.dtype)
        self._pooling, self._sparse = how.pooling, sparse
        parts = np.split(workload.cotangent(), workload.tables, axis=int(workload.pooled))
        self._cotangents = [tensor(np.ascontiguousarray(x), how.platform, how.dtype) for x in parts]

    def forward(self, i: int) -> list[Any]:
        pairs = zip(self.tables, self._batches[i % len(self._batches)], strict=True)
        if self._pooling == "none":
            return [F.embedding(ids, table, sparse=self._sparse) for table, (ids, _, _) in pairs]
        return [
            F.embedding_bag(
                ids, table, offsets, mode=self._pooling, sparse=self._sparse,
                per_sample_weights=weights, include_last_offset=True,
            )
            for table, (ids, offsets, weights) in pairs
        ]  # fmt: skip

    def gradients(self, i: int) -> list[Any]:
        return list(torch.autograd.grad(self.forward(i), self.tables, self._cotangents))


def lookup(workload: Workload, how: Options) -> Runner:
    loop = _Loop(workload, how, grad=False, sparse=False)
    return Runner(waiting(loop.forward, how.platform), lambda out: sample_outputs(out, workload))


def dense_gradient(workload: Workload, how: Options) -> Runner:
    _refuse_16_bits(how)
    loop = _Loop(workload, how, grad=True, sparse=False)
    rows = sample_rows(workload)
    return Runner(waiting(loop.gradients, how.platform), lambda grads: to_numpy(grads[-1][rows]))


def _refuse_16_bits(how: Options) -> None:
    if how.dtype != "float32":
        raise Refused("it sums gradients in the table's dtype, which gives another result")


def _rowwise_adagrad(tables: list[Any]) -> Callable[[], None]:
    sums = [torch.zeros(len(table), device=table.device) for table in tables]

    @torch.no_grad()
    def update() -> None:
        for table, squares in zip(tables, sums, strict=True):
            grad = table.grad.coalesce()
            rows, values = grad.indices()[0], grad.values()
            squares[rows] = total = squares[rows] + values.square().mean(1)
            table.index_add_(0, rows, values * (-LEARNING_RATE / (total.sqrt() + EPS))[:, None])

    return update


def step(workload: Workload, how: Options) -> Runner:
    _refuse_16_bits(how)
    loop = _Loop(workload, how, grad=True, sparse=True)
    tables = loop.tables
    updates: dict[str, Callable[[], Callable[[], Any]]] = {
        "sgd": lambda: torch.optim.SGD(tables, LEARNING_RATE).step,
        "adagrad": lambda: torch.optim.Adagrad(tables, LEARNING_RATE, eps=EPS).step,
        "rowwise_adagrad": lambda: _rowwise_adagrad(tables),
        # SparseAdam adds eps before the bias correction; this makes its first step equal ours.
        "adam": lambda: torch.optim.SparseAdam(tables, LEARNING_RATE, eps=EPS * 0.001**0.5).step,
    }
    update = updates[how.optimizer]()

    def call(i: int) -> None:
        for table, grad in zip(tables, loop.gradients(i), strict=True):
            table.grad = grad
        update()

    return Runner(
        waiting(call, how.platform), lambda _: to_numpy(tables[-1][sample_rows(workload)])
    )


def _quantized_op(name: str, table: seeded.Table, platform: str) -> Any:
    Refused.unless(
        (platform == "cpu", "only its CPU ops are compared"),
        (table.format in seeded.INTEGERS, f"no quantized op for {table.format}"),
        (table.dim * table.bits % 8 == 0, "codes must fill whole bytes"),
    )
    width = "byte" if table.bits == 8 else f"{table.bits}bit"
    return getattr(torch.ops.quantized, f"embedding_bag_{width}_{name}").default


def serve(case: Serving) -> Runner:
    """Its output is always float32."""
    Refused.unless((case.pooling == "sum", "its quantized ops only sum"))
    ops = [_quantized_op("rowwise_offsets", table, case.platform) for table in case.stored]
    tables = [tensor(t.tile(t.block.codes, t.header()), "cpu") for t in case.stored]
    batches = features_of(case, "cpu", "float32")

    def call(i: int) -> list[Any]:
        inputs = zip(ops, tables, batches[i % len(batches)], strict=True)
        return [
            op(table, ids, offsets, False, 0, False, weights, None, True)
            for op, table, (ids, offsets, weights) in inputs
        ]

    return Runner(torch.inference_mode()(call), lambda out: sample_outputs(out, case))


def quantize(table: seeded.Table, platform: str) -> Runner:
    prepack, values = _quantized_op("prepack", table, platform), tensor(table.floats(), "cpu")
    return Runner(lambda _: prepack(values), lambda data: seeded.checksums(data.numpy()))
