"""`StoreGrad`: the sparse gradient of a store's tables."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_tbe import _checks, _ops
from jax_tbe._keys import Keys
from jax_tbe._reading import Shapes
from jax_tbe._sparse_grad import SparseGrad
from jax_tbe._term import Term
from jax_tbe.ssd._calls import Call, Kind
from jax_tbe.ssd._engine import engine


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class StoreGrad(SparseGrad):
    """A `SparseGrad` whose rows are named by keys. It adds, scales and is clipped like any other.

    It comes from the pullback of `Store.sparse_vjp`, and goes to `Store.apply`.
    """

    store: Call = dataclasses.field(metadata={"static": True})  # From which its calls are made.
    keys: tuple[jax.Array, ...]  # One array for each term, beside its ids.

    @classmethod
    def of(cls, grad: SparseGrad, store: Call, keys: Sequence[jax.Array]) -> StoreGrad:
        shapes = _with_rows(grad.shapes, 0)
        return cls(shapes, grad.capacity, grad.guard, grad.terms, store, tuple(keys))

    @classmethod
    def zeros(cls, tables: Any, capacity: int | Sequence[int]) -> SparseGrad:
        """Refused: use `Store.zero_grad`."""
        raise TypeError("a StoreGrad belongs to a store. Use store.zero_grad(capacity)")

    def _numbered(self) -> SparseGrad:
        """The same gradient of array tables, where a key's row is its first place in `keys`."""
        call = self.store.of(Kind.NUMBER, _ops.Norm(self.shapes, self.readings))
        ids = jax.lax.split(call(*self.operands(), *self.keys)[-1], [len(k) for k in self.keys])
        terms = [dataclasses.replace(t, ids=own) for t, own in zip(self.terms, ids, strict=True)]
        return SparseGrad.of_terms(_with_rows(self.shapes, _checks.MAX_COUNT), terms)

    def compact(self, capacity: int | Sequence[int]) -> StoreGrad:
        """The same gradient with one entry for each distinct key, in `capacity` of them a table."""
        numbered = self._numbered()
        grad = numbered.compact(capacity)
        (term,) = grad.terms
        keys = jnp.concatenate([*self.keys, np.zeros((1, 2), np.uint32)])
        met = self._meetings(numbered).compact(capacity).terms[0].cotangent
        repeats = jnp.minimum(met, engine().MOST_SEEN).astype(jnp.int32) - 1
        counted = dataclasses.replace(term, ids=jnp.where(term.ids < 0, term.ids, repeats))
        grad = dataclasses.replace(grad, terms=(counted,))
        return self.of(grad, self.store, [keys.at[term.ids].get(mode="clip")])

    def _meetings(self, numbered: SparseGrad) -> SparseGrad:
        """`numbered` for tables of dim 1, with how often each key was met as its gradient."""
        shapes, terms = tuple((rows, 1) for rows, _ in numbered.shapes), []
        for own, term in zip(self.terms, numbered.terms, strict=True):
            reading = dataclasses.replace(
                term.reading, pooling="sum", weighted=True, per_feature=True
            )
            bags = [term.ids, term.offsets, own.ids.astype(jnp.float32) + 1]
            ones = jnp.ones(reading.output_shape(shapes), jnp.float32)
            terms.append(Term.of(reading, bags, ones, None, term.after))
        return SparseGrad.of_terms(shapes, terms)

    def rows(self, capacity: int | Sequence[int]) -> list[tuple[Keys, jax.Array, jax.Array]]:  # type: ignore[override]
        """For each table, `(keys, gradients, count)`. Those past `count` are padding."""
        grad = self.compact(capacity)
        (term,), (keys,) = grad.terms, grad.keys
        sizes = term.reading.batch_sizes
        values = term.reading.unflatten(self.shapes, term.cotangent)
        parts = zip(jax.lax.split(keys, sizes), values, jax.lax.split(term.ids, sizes), strict=True)
        return [(Keys(words), rows, jnp.sum(ids >= 0)) for words, rows, ids in parts]

    def to_dense(self) -> list[jax.Array]:
        raise TypeError("a store's tables have no dense gradient. Use `rows`")

    def norm(self) -> jax.Array:
        return self._numbered().norm()

    def __add__(self, other: Any) -> StoreGrad:
        if isinstance(other, int) and other == 0:
            return self
        if not isinstance(other, StoreGrad) or other.store != self.store:
            raise TypeError(
                f"expected a gradient of the same store to add, got {_checks.describe(other)}"
            )
        joined = SparseGrad.of_terms(self.shapes, self.terms + other.terms)
        total = self.of(joined, self.store, self.keys + other.keys)
        capacities = [grad.capacity for grad in (self, other) if grad.capacity]
        return total.compact(np.max(capacities, axis=0).tolist()) if capacities else total

    __radd__ = __add__

    def __repr__(self) -> str:
        dims = [dim for _, dim in self.shapes]
        return f"StoreGrad(dims={dims}, terms={len(self.terms)}, capacity={self.capacity})"


def _with_rows(shapes: Shapes, rows: int) -> Shapes:
    return tuple((rows, dim) for _, dim in shapes)
