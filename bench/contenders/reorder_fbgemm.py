"""FBGEMM's reordering operators, on the CPU."""

import fbgemm_gpu  # noqa: F401 (registers the operators)
import torch

from bench.harness import Refused, Runner
from bench.reorder_cases import BATCHES, Ads


def ads(case: Ads) -> Runner:
    Refused.unless((case.platform == "cpu", "only its CPU build is compared"))
    torch.set_num_threads(case.threads)
    operator = getattr(torch.ops.fbgemm, f"reorder_batched_ad_{case.operation}").default
    settings = [case.num_ads, case.broadcast]
    if case.operation == "indices" and case.broadcast:
        settings.append(case.size)
    batches = [[torch.tensor(array) for array in case.arguments(i)] for i in range(BATCHES)]
    return Runner(
        lambda i: operator(*batches[i % BATCHES], *settings), lambda output: output.numpy()
    )
