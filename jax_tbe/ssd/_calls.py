"""The primitive through which programs reach a store. xla_ffi/store/calls.cc is its other side.

A call is an array table's `Op` on empty tables, with keys beside its ids. A negative id there
says that its key does not count. The others are 0 or, in a compacted gradient, how many times after
the first the key was met.

In a user's program a call is an ordered effect, and records its failure. An eager call raises its
failure, and keeps its order by waiting, which spares it JAX's slow dispatch of effects.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir

from jax_tbe import _native, _ops
from jax_tbe._faults import BadValueError
from jax_tbe._primitive import STATUS, Aval, Op
from jax_tbe._term import Term, term_operands
from jax_tbe.sharding._each_device import on_each_device
from jax_tbe.ssd._engine import StoreError
from jax_tbe.ssd._order import ordered, wait_for_steps

_REPORT = np.dtype([("failure", "<i4"), ("errno", "<i4"), ("message", "S1016")])
_REPORT_AVAL = Aval((_REPORT.itemsize // 4,), np.dtype(np.int32))
NOT_IN_SHARD_MAP = (
    "a Store cannot be called inside shard_map, where every device would take its own step. Call "
    "it outside"
)


class Kind(enum.IntEnum):
    LOOKUP = 0  # (the op's operands, keys) -> the op's results, version
    WEIGHT_GRAD = 1  # (the op's operands, keys, version) -> the op's results
    UPDATE = 2  # (the op's operands, each term's keys) -> the op's results
    NUMBER = 3  # (Norm's operands, each term's keys) -> Norm's results, all terms' new ids
    STEP = 4  # () -> the steps taken


@dataclasses.dataclass(frozen=True)
class Call:
    """The static half of a call."""

    kind: Kind
    store: int
    op: Op | None = None
    sharded: bool = False  # Whether each device under `shard_map` may make this call for itself.

    def __call__(self, *operands: Any) -> list[jax.Array]:
        return _primitive.bind(*operands, call=self, record=True)[:-1]

    def of(self, kind: Kind, op: Op) -> Self:
        """Another call to the same store."""
        return dataclasses.replace(self, kind=kind, op=op)

    def program(self, devices: int, record: bool) -> Callable[..., list[jax.Array]] | None:
        """What stands for this call in a program for that many devices, if not the plain call."""
        spread = functools.partial(_on_one_device, call=self, record=record, devices=devices)
        return spread if devices > 1 else None

    def here(self, wanted: jax.Array, record: bool, *operands: Any) -> list[jax.Array]:
        """Under `shard_map`: the results and the report where it is `wanted`, and else zeros."""
        own = Call(self.kind, self.store, self.op, sharded=True)
        return jax.lax.cond(
            wanted,
            lambda: _primitive.bind(*operands, call=own, record=record),
            lambda: [jnp.zeros(aval.shape, aval.dtype) for aval in own.results()],
        )

    def results(self) -> list[Aval]:
        if self.op is None:
            return [Aval((), np.dtype(np.int32)), _REPORT_AVAL]
        extra = []
        if self.kind == Kind.LOOKUP:
            extra = [Aval((), np.dtype(np.uint32))]
        elif isinstance(self.op, _ops.Norm):
            extra = [Aval((sum(r.capacity for r in self.op.readings),), np.dtype(np.int32))]
        return [STATUS, *self.op.results(), *extra, _REPORT_AVAL]


def store_failure(message: str) -> np.ndarray:
    """The report of a call that failed with a `StoreError`."""
    return np.array([(2, 0, message.encode())], _REPORT).view(np.int32)


@functools.partial(jax.jit, static_argnums=0)
def _compiled(call: Call, *operands: Any) -> list[jax.Array]:
    return _primitive.bind(*operands, call=call, record=False)


def _eager(*operands: Any, call: Call, record: bool) -> list[jax.Array]:
    wait_for_steps()
    with jax.disable_jit(False):
        results = _compiled(call, *operands)
    report: Any = np.asarray(results[-1]).view(_REPORT)
    failure, code, message = report.item()
    if failure:
        error = (BadValueError, StoreError, MemoryError)[failure - 1]
        raise error(*[code] * bool(code), message.decode(errors="replace"))
    return results


def _on_one_device(*operands: Any, call: Call, record: bool, devices: int) -> list[jax.Array]:
    """In a program for several devices, the first makes the call and gives all the results."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        mesh = jax.sharding.AbstractMesh((devices,), ("devices",), (jax.sharding.AxisType.Auto,))

    def body(*operands: Any) -> list[jax.Array]:
        results = call.here(jax.lax.axis_index(mesh.axis_names) == 0, record, *operands)
        return jax.lax.psum(results, mesh.axis_names)

    return on_each_device(body, mesh, jax.P(), operands)


def _lower(context: Any, *operands: Any, call: Call, record: bool) -> Any:
    for platform in context.module_context.platforms:
        if platform not in _native.BACK_ENDS:
            raise NotImplementedError(_native.why_missing(platform))
    axes = context.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        if axes.mesh.size > 1 and not call.sharded:
            raise NotImplementedError(NOT_IN_SHARD_MAP)
    elif program := call.program(axes.num_devices, record):
        plain = context.replace(avals_in=[Aval(a.shape, a.dtype) for a in context.avals_in])
        results = mlir.lower_fun(program)(plain, *operands)
        context.set_tokens_out(plain.tokens_out)
        return results
    token = context.tokens_in.get(ordered()) if record else stablehlo.create_token()
    token_aval = jax.make_jaxpr(jax.lax.create_token)().out_avals[0]
    rule = jax.ffi.ffi_lowering(_primitive.name, has_side_effect=True)
    spec = [call.kind, call.store, record, *([False, *call.op.spec()] if call.op else [])]
    with_tokens = context.replace(
        avals_in=[*context.avals_in, token_aval], avals_out=[*context.avals_out, token_aval]
    )
    *results, token = rule(with_tokens, *operands, token, spec=np.array(spec, np.int64))
    if record:
        context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({ordered(): token})))
    return results


def _vmap(operands: Any, axes: Any, *, call: Call, record: bool) -> Any:
    if call.kind == Kind.UPDATE:
        raise NotImplementedError("Store.apply cannot be mapped. Add the gradients up in a scan")
    mapped = {i: jnp.moveaxis(operands[i], a, 0) for i, a in enumerate(axes) if a is not None}

    def one(lane: dict[int, Any]) -> list[jax.Array]:
        own = (lane.get(i, x) for i, x in enumerate(operands))
        return _primitive.bind(*own, call=call, record=record)

    results = jax.lax.map(one, mapped)
    return results, [0] * len(results)


def _jvp(primals: Any, tangents: Any, *, call: Call, record: bool) -> Any:
    """A lookup is linear in its per-id weights, and has no other input to differentiate."""
    if call.kind != Kind.LOOKUP:
        raise TypeError("of a store's calls, only a lookup can be differentiated")
    results = _primitive.bind(*primals, call=call, record=record)
    d_results: list[Any] = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]
    ids, offsets, _, *rest = primals
    d_results[1] = _tangent.bind(tangents[2], results[-2], ids, offsets, *rest, call=call)
    return results, d_results


def weight_grad(
    lookup: Call, term: Term, tables: list[Any], keys: jax.Array, version: jax.Array
) -> jax.Array:
    """The gradient of the per-id weights of a lookup that gave `version`."""
    assert isinstance(lookup.op, _ops.Lookup)
    op = _ops.WeightGrad(lookup.op.shapes, lookup.op.reading)
    call = lookup.of(Kind.WEIGHT_GRAD, op)
    return call(*term_operands(op.shapes, [term]), *tables, keys, version)[1]


def _tangent_value(d_weights: Any, _: Any, ids: Any, offsets: Any, *rest: Any, call: Call) -> Any:
    return call(ids, offsets, d_weights, *rest)[1]


def _transpose(cotangent: Any, d_weights: Any, version: Any, *operands: Any, call: Call) -> Any:
    assert isinstance(call.op, _ops.Lookup)
    ids, offsets, *tables, keys = operands
    bags = [ids, offsets, jnp.zeros(len(ids), jnp.float32)]  # The weights are not read.
    term = Term.of(call.op.reading, bags, ad.instantiate_zeros(cotangent), None, jnp.int32(0))
    return [weight_grad(call, term, tables, keys, version), *[None] * (1 + len(operands))]


_primitive = Primitive("jax_tbe_store")
_primitive.multiple_results = True
_primitive.def_effectful_abstract_eval(
    lambda *_, call, record: (call.results(), {ordered()} if record else set())
)
_primitive.def_impl(_eager)
mlir.register_lowering(_primitive, _lower)
batching.primitive_batchers[_primitive] = _vmap
ad.primitive_jvps[_primitive] = _jvp

# A lookup's derivative along its weights.
_tangent = Primitive("jax_tbe_store_tangent")
_tangent.def_effectful_abstract_eval(lambda *_, call: (call.results()[1], {ordered()}))
_tangent.def_impl(_tangent_value)
mlir.register_lowering(_tangent, mlir.lower_fun(_tangent_value, multiple_results=False))
batching.primitive_batchers[_tangent] = lambda operands, axes, call: (
    jax.vmap(functools.partial(_tangent_value, call=call), tuple(axes))(*operands),
    0,
)
ad.primitive_transposes[_tangent] = _transpose
