"""`lookup`, and its dense gradient."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad
from jax.typing import DTypeLike

from jax_tbe import _checks, _manual, _ops
from jax_tbe._bags import Bags
from jax_tbe._primitive import mesh_of
from jax_tbe._reading import Pooling, Reading, Shapes, bag_operands, plan_reading
from jax_tbe._storage import AnyTable, Storage
from jax_tbe._tables import PlacedTables, any_tables
from jax_tbe._term import Term, term_operands


def lookup(
    tables: Sequence[AnyTable] | PlacedTables,
    bags: Bags,
    *,
    feature_tables: Sequence[int] | None = None,
    pooling: Pooling = "sum",
    out_dtype: DTypeLike = jnp.float32,
    skip_bad_ids: bool = False,
    per_feature: bool = False,
) -> Any:
    """Looks up and pools every feature's bags, in one kernel call.

    `jax.grad` gives ordinary table-sized gradients, and the gradient of `bags.weights`. To train
    large tables, use `sparse_vjp`.

    Args:
      tables: `[rows, dim]` arrays of float32, bfloat16 or float16; or quantized or pruned
        tables, in a call that is not differentiated. Dims and formats may differ. They may be
        sharded, or be `ShardedTables`; the output is then split by example.
      bags: the ids.
      feature_tables: the table that each feature reads. By default, feature `f` reads table `f`.
      pooling: "sum", "mean", "max" or "none". Sums are float32, and an empty bag gives zeros.
      out_dtype: float32, bfloat16 or float16.
      skip_bad_ids: treat ids that are out of range as padding.
      per_feature: return one `[batch, dim]` array for each feature. Implied when the features'
        batch sizes differ.

    Returns:
      `[batch, sum of the features' dims]`; or with no pooling `[len(bags.ids), dim]`, which is
      zero at padding; or a tuple, with `per_feature`.

    Raises:
      BadValueError: for a bad id or offset in an eager call. Compiled code gives NaN for the
        affected bags and records the cause for `check`.
    """
    shapes, storages, arrays, plan = any_tables(tables)
    keyed = [storage.keyed for storage in storages]
    reading = plan_reading(shapes, bags, feature_tables, pooling, skip_bad_ids, per_feature, keyed)
    for t, storage in enumerate(storages):
        storage.expect_whole_ids(f"tables[{t}]")
    dtype = _checks.float_dtype("out_dtype", out_dtype)
    operands = _manual.vary_alike([*bag_operands(bags), *arrays])
    op = _ops.Lookup(shapes, storages, as_computed(reading, operands), dtype, False, plan)
    return as_asked(reading, shapes, op(*operands)[1])


def as_computed(reading: Reading, operands: Sequence[Any]) -> Reading:
    """On a mesh, features of one batch size are pooled side by side, which splits by example."""
    if reading.per_feature and len(set(reading.batch_sizes)) == 1 and _on_a_mesh(operands):
        return dataclasses.replace(reading, per_feature=False)
    return reading


def as_asked(reading: Reading, shapes: Shapes, output: jax.Array) -> Any:
    """The output of the reading from `as_computed`, as that of `reading`."""
    if reading.per_feature and output.ndim == 2:
        return tuple(jax.lax.split(output, [dim for _, dim in reading.blocks(shapes)], axis=1))
    return reading.unflatten(shapes, output)


def _on_a_mesh(arrays: Iterable[Any]) -> bool:
    mesh = mesh_of(map(jax.typeof, arrays))
    return mesh is not None and not mesh.manual_axes


@dataclasses.dataclass(frozen=True)
class _Asked:
    """Which gradients of a lookup are wanted."""

    op: _ops.Lookup
    weights: bool
    table_dtypes: tuple[str | None, ...]
    sharded: bool


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _differentiable(asked: _Asked, bags: list[Any], tables: list[Any]) -> list[jax.Array]:
    return asked.op(*bags, *tables)


def _forward(asked: _Asked, bags: list[Any], tables: list[Any]) -> tuple[list[jax.Array], Any]:
    op = dataclasses.replace(asked.op, winners=asked.op.reading.pooling == "max")
    status, output, *winners = op(*bags, *tables)
    residuals = (
        bags,
        tables if asked.weights or asked.sharded else None,
        winners[0] if winners else None,
    )
    return [status, output, *winners[: asked.op.winners]], residuals


def _backward(asked: _Asked, residuals: Any, cotangents: list[Any]) -> tuple[list[Any], list[Any]]:
    bags, tables, winners = residuals
    shapes, reading, plan = asked.op.shapes, asked.op.reading, asked.op.plan
    # Nothing is overwritten here, so there is no call to come after.
    term = term_operands(shapes, [Term.of(reading, bags, cotangents[1], winners, jnp.int32(0))])
    d_bags: list[Any] = [None] * len(bags)
    if asked.weights:
        _, d_bags[2] = _ops.WeightGrad(shapes, reading, plan)(*term, *tables)
    dtypes = asked.table_dtypes
    op = _ops.DenseGrad(shapes, (reading,), dtypes, plan, beside_tables=asked.sharded)
    dense = iter(op(*term, *(tables if asked.sharded else ()))[1:] if any(dtypes) else ())
    return d_bags, [next(dense) if dtype else None for dtype in dtypes]


_differentiable.defvjp(_forward, _backward)


def _jvp(primals: Any, tangents: Any, *, op: _ops.Lookup, record: bool) -> tuple[Any, Any]:
    """Hands differentiation to the custom VJP.

    The primitive stays outermost so that `vmap` reaches it first. Around a `custom_vjp`,
    `grad(vmap(...))` would build a table-sized gradient for every lane.
    """
    if serving := [t for t, storage in enumerate(op.storages) if storage != Storage()]:
        table = op.plan.members[serving[0]][0] if op.plan else serving[0]
        raise TypeError(
            f"tables[{table}]: a quantized or pruned table has no gradient, and neither has a "
            "lookup that reads one. Look it up in a call of its own, with fixed weights"
        )
    live = {i: x for i, x in enumerate(primals) if not isinstance(tangents[i], ad.Zero)}
    first = len(primals) - len(op.storages)
    dtypes = tuple(live[i].dtype.name if i in live else None for i in range(first, len(primals)))
    asked = _Asked(
        op, op.reading.weighted and 2 in live, dtypes, bool(op.plan) or _on_a_mesh(primals)
    )

    def call(live: dict[int, Any]) -> list[jax.Array]:
        operands = [live.get(i, x) for i, x in enumerate(primals)]
        return _differentiable(asked, operands[:first], operands[first:])

    results, d_results = jax.jvp(call, (live,), ({i: tangents[i] for i in live},))
    zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    return results, [zeros[0], d_results[1], *zeros[2:]]


ad.primitive_jvps[_ops.Lookup.primitive] = _jvp
