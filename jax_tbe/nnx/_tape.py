"""Records a module's lookups while a gradient is taken, and collects their cotangents.

Each lookup takes a *probe*: a differentiated input, shaped like its output, whose gradient is that
output's cotangent. Nothing is written in a backward rule, so taking a gradient changes nothing.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import errors, nnx
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values, zero_from_primal

from jax_tbe._bags import Bags
from jax_tbe._lookup import lookup
from jax_tbe._sparse_vjp import sparse_vjp

Options = tuple[tuple[str, Any], ...]  # Keyword arguments of `lookup`, in a form that hashes.

LOST_CALL = (
    "an Embeddings module was called inside scan, vmap, cond or a plain JAX transformation, or on "
    "a copy of the model, from where its sparse gradient cannot be collected. Call it first, and "
    "pass its output in. nnx.jit and nnx.remat, with the module as an argument, do work"
)


@dataclasses.dataclass(eq=False)
class Count:
    """The lookups that Python saw. If the tape has fewer, a transformation has dropped some."""

    calls: int = 0


class Tape(nnx.Variable[Any]):
    """`(probes, records)`. As a variable, it follows its module into `nnx.jit` and `nnx.remat`.

    Each lookup records its pullback; or, while `probes` is None, its output, to show their shapes.
    """

    count: Count

    def lookup(self, tables: Any, bags: Bags, options: Options) -> Any:
        probes, records = self.get_value()
        self.count.calls += 1
        if probes is None:
            output = record = lookup(tables, bags, **dict(options))
        elif len(records) < len(probes):
            output, record = _probed(options, tables, bags, probes[len(records)])
        else:
            raise ValueError("f: expected the same lookups each time that it is traced, got more")
        try:
            self.set_value((probes, (*records, record)))
        except errors.TraceContextError:
            raise ValueError(LOST_CALL) from None
        return output


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _probed(options: Options, tables: Any, bags: Bags, probe: Any) -> Any:
    return sparse_vjp(tables, bags, **dict(options))


def _probed_forward(options: Options, tables: Any, bags: Any, probe: Any) -> Any:
    learned = bags.weights is not None and bags.weights.perturbed
    tables, bags, probe = custom_vjp_primal_tree_values((tables, bags, probe))
    weights_pullback = None
    if learned:
        _, weights_pullback = jax.vjp(
            lambda weights: lookup(tables, bags.with_weights(weights), **dict(options)),
            bags.weights,
        )
    no_gradient = Bags.tree_unflatten(bags.batch_size, (None, None, None))
    return sparse_vjp(tables, bags, **dict(options)), (weights_pullback, no_gradient, probe)


def _probed_backward(options: Options, residuals: Any, cotangents: Any) -> Any:
    weights_pullback, no_gradient, probe = residuals
    cotangent = jax.tree.map(
        lambda d, like: zero_from_primal(like) if isinstance(d, SymbolicZero) else d,
        cotangents[0],
        probe,
    )
    if weights_pullback is None:
        return None, None, cotangent
    (d_weights,) = weights_pullback(cotangent)
    # That call read the tables. Unless the update depends on it, XLA copies them; so the cotangent
    # is multiplied by a 1 that XLA cannot foresee.
    one = jnp.all(jax.lax.bitcast_convert_type(d_weights[:1], jnp.int32) | 1 != 0)
    d_bags = Bags.tree_unflatten(no_gradient.batch_size, (None, None, d_weights))
    return None, d_bags, jax.tree.map(lambda d: d * one.astype(d.dtype), cotangent)


_probed.defvjp(_probed_forward, _probed_backward, symbolic_zeros=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def guarded(path: str, tables: Any, probe: jax.Array) -> Any:
    """`tables`, which refuse a gradient that does not come through a lookup, and would be lost."""
    return tables


def _guarded_forward(path: str, tables: Any, probe: Any) -> Any:
    return custom_vjp_primal_tree_values(tables), None


def _guarded_backward(path: str, _: None, cotangent: Any) -> Any:
    if not all(isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(cotangent)):
        raise ValueError(
            f"the loss reads a table of {path!r} directly, which needs a table-sized gradient. "
            "Read its rows by calling the module, or wrap it in jax.lax.stop_gradient, or train it "
            "densely with nnx.grad and nnx.Optimizer"
        )
    return None, None


guarded.defvjp(_guarded_forward, _guarded_backward, symbolic_zeros=True)
