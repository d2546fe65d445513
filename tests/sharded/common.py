"""What the checks on 8 virtual devices share. tests/test_sharding.py runs those."""

import dataclasses

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_tbe import sharding
from tests import oracle

SPLITS = ("row", "column", "table", "replicated")
MODES = ("plan", "auto", "explicit")


def make_mesh(shape=(8,), explicit=False):
    kinds = (AxisType.Explicit if explicit else AxisType.Auto,) * len(shape)
    devices = jax.devices()[: np.prod(shape)]
    return jax.make_mesh(shape, ("x", "y")[: len(shape)], kinds, devices=devices)


def put(value, mesh, *spec):
    return jax.device_put(value, NamedSharding(mesh, P(*spec)))


def with_rows(case, rows):
    """The case with taller tables, so that shards divide them."""
    return dataclasses.replace(case, tables=[np.resize(x, (rows, x.shape[1])) for x in case.tables])


def shard(tables, mode, explicit=False, **options):
    """The tables, each split in another way."""
    if mode == "plan":
        splits = [SPLITS[t % 4] for t in range(len(tables))]
        return sharding.plan(tables, make_mesh(explicit=explicit), split=splits, **options).place(
            tables
        )
    mesh = make_mesh((2, 4), mode == "explicit")
    specs = [(("y", "x"),), ("x", "y"), (None, "y"), ()]
    return [put(table, mesh, *specs[t % 4]) for t, table in enumerate(tables)]


def on_host(tables, state=None):
    """Whole tables, and any state, once all replicas are seen to hold the same bits."""
    for array in jax.tree.leaves((tables, state)):
        copies = {}
        for part in array.addressable_shards:
            bits = np.asarray(part.data).tobytes()
            assert copies.setdefault(str(part.index), bits) == bits
    if isinstance(tables, sharding.ShardedTables):
        tables, state = tables.gather(), state and tables.plan.gather_state(state)
    return jax.tree.map(np.array, tables if state is None else (tables, state))


def expected_step(case, cotangents, rules, slots, k=1, scale=1):
    """The oracle's (table, slots) for each table. `rules` has each one's (name, settings)."""
    grads, touched, _ = oracle.gradients(case, cotangents)
    return [
        oracle.step(*rule, table, slots[t], scale * grads[t], touched[t], k)
        for t, (rule, table) in enumerate(zip(rules, case.tables, strict=True))
    ]
