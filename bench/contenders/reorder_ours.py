"""jax_tbe's reordering and jagged operations, through their public calls."""

import functools
from typing import Any

import jax

import jax_tbe as tbe
from bench.contenders.reorder_jax import runner
from bench.harness import Runner
from bench.reorder_cases import Ads, Jagged


def ads(case: Ads) -> Runner:
    settings: dict[str, Any] = {"num_ads": case.num_ads, "broadcast": case.broadcast}
    if case.operation == "lengths":
        return runner(functools.partial(tbe.reorder_batched_ad_lengths, **settings), case)
    return runner(
        functools.partial(tbe.reorder_batched_ad_indices, size=case.size, **settings), case
    )


def jagged(case: Jagged) -> Runner:
    def select(ids: jax.Array, offsets: jax.Array) -> tuple[jax.Array, jax.Array]:
        bags = tbe.select_features(
            tbe.Bags(ids, offsets, batch_size=case.batch), case.chosen, case.size
        )
        return bags.ids, bags.offsets

    if case.operation == "to_padded":
        return runner(functools.partial(tbe.jagged_to_padded, width=case.width), case)
    if case.operation == "to_jagged":
        return runner(functools.partial(tbe.padded_to_jagged, size=case.size), case)
    return runner(select, case)
