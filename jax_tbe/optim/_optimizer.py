"""What all optimizers share: state, argument checks and the update call."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jax_tbe import _checks, _manual, _ops
from jax_tbe._checks import AnyArray, describe
from jax_tbe._native import cpu
from jax_tbe._primitive import Aval
from jax_tbe._sparse_grad import SparseGrad
from jax_tbe._tables import PlacedTables, float_tables, with_arrays
from jax_tbe.optim._kinds import KINDS

Tables = TypeVar("Tables", bound=Sequence[AnyArray] | PlacedTables)


class State(NamedTuple):
    """All of an optimizer's state.

    Attributes:
      count: the steps taken, an int32 scalar.
      slots: for each table, its float32 arrays by name, each `[rows]` or `[rows, dim]`. For
        `ShardedTables`, these are for each of its `arrays`.
    """

    count: jax.Array  # type: ignore[assignment]  # Optax's name; it hides tuple.count.
    slots: tuple[dict[str, jax.Array], ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """An optimizer's name and settings. The settings are in the order of its C++ fields."""

    name: str
    settings: dict[str, float | jax.Array | Callable[[jax.Array], Any]]
    stochastic_rounding: bool
    seed: int
    # Whether a row's step is its gradient, times a function of that one's norm and state.
    only_scale: bool = False

    def slot_shapes(self, table: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        slots = KINDS[self.name].slots
        return {name: table[:1] if slot.per_row else table for name, slot in slots.items()}


@dataclasses.dataclass(frozen=True, eq=False)
class Optimizer:
    """A sparse optimizer, made by the functions of `jax_tbe.optim`. It holds no state."""

    rules: Rule | tuple[Rule | None, ...]

    def init(self, tables: Sequence[AnyArray] | PlacedTables) -> State:
        """The state before the first step: all zeros, on the devices of its table."""
        shapes, _, arrays, plan = float_tables(tables)
        slots = tuple(
            {
                name: _zeros_beside(array, len(slot_shape))
                for name, slot_shape in (rule.slot_shapes(array.shape) if rule else {}).items()
            }
            for rule, array in zip(self._rule_of_each_array(len(shapes), plan), arrays, strict=True)
        )
        return State(_zero_count(arrays), slots)

    def apply(self, grad: SparseGrad, state: State, tables: Tables) -> tuple[Tables, State]:
        """Takes one step.

        The step is in place only under `jit` with `tables` and `state` donated. Otherwise JAX
        has to keep the old values, and copies them first.

        A batch with a bad id or offset changes nothing, not even the step count. A row whose
        gradient is NaN or infinite is left as it was. An eager call raises `BadValueError` for
        either; compiled code records it for `jax_tbe.check`.

        Inside `shard_map`, it refuses anything that could make replicas of the tables differ.

        Returns:
          `(tables, state)`.
        """
        if not isinstance(grad, SparseGrad):
            raise TypeError(
                f"grad: expected the SparseGrad from sparse_vjp's pullback, got {describe(grad)}"
            )
        if isinstance(tables, State):
            raise TypeError(
                "tables: expected the tables, got a State. The order is apply(grad, state, tables)"
            )
        op, operands = self.update_call(grad, state, tables)
        arrays = jax.tree.leaves(tables)
        if _manual.manual_axes():
            settings = operands[-2 - len(op.arrays)]
            trained = list(itertools.compress(arrays, op.training))
            _manual.refuse_drift(trained, grad=grad.terms, state=state, optimizer=settings)
        _, count, *updated = op(*operands)
        results, slots = iter(updated), list(state.slots)
        for a, rule in enumerate(self._rule_of_each_array(len(op.shapes), op.plan)):
            if rule:
                arrays[a] = next(results)
                slots[a] = {name: next(results) for name in rule.slot_shapes(arrays[a].shape)}
        state = State(_manual.common_count(count, state.count), with_arrays(state.slots, slots))
        return with_arrays(tables, arrays), state

    def update_call(
        self, grad: SparseGrad, state: State, tables: Sequence[AnyArray] | PlacedTables
    ) -> tuple[_ops.Update, list[Any]]:
        """The kernel call that `apply` makes, and its operands."""
        shapes, _, stored, plan = float_tables(tables)
        if shapes != grad.shapes:
            raise ValueError(
                f"tables: expected the shapes that grad is for, {list(grad.shapes)}, "
                f"got {list(shapes)}"
            )
        rules = self._rule_of_each_array(len(shapes), plan)
        slot_shapes = [
            r.slot_shapes(x.shape) if r else {} for r, x in zip(rules, stored, strict=True)
        ]
        _check_state(state, slot_shapes)

        numbers = {rule: i for i, rule in enumerate(dict.fromkeys(filter(None, rules)))}
        training = tuple(
            _ops.Training(KINDS[r.name].number, numbers[r], r.seed, r.stochastic_rounding)
            if r
            else None
            for r in rules
        )
        trained = [t for t, rule in enumerate(rules) if rule]
        arrays = [
            jnp.asarray(array)
            for t in trained
            for array in (stored[t], *(state.slots[t][name] for name in slot_shapes[t]))
        ]
        avals = tuple(Aval(array.shape, array.dtype) for array in arrays)
        only_scale = tuple(i for rule, i in numbers.items() if rule.only_scale)
        op = _ops.Update(shapes, grad.readings, len(numbers), training, avals, plan, only_scale)
        settings = _settings(list(numbers), state.count)
        return op, [*grad.operands(), settings, state.count, *arrays]

    def rule_of_each(self, tables: int) -> tuple[Rule | None, ...]:
        """Each table's rule, or None if it is frozen."""
        if isinstance(self.rules, Rule):
            return (self.rules,) * tables
        if len(self.rules) != tables:
            raise ValueError(
                f"tables: expected one for each of per_table's {len(self.rules)} optimizers, "
                f"got {tables}"
            )
        return self.rules

    def _rule_of_each_array(
        self, tables: int, plan: _ops.Stacking | None
    ) -> tuple[Rule | None, ...]:
        rules = self.rule_of_each(tables)
        for first, *others in plan.members if plan else ():
            if unlike := [t for t in others if rules[t] is not rules[first]]:
                raise ValueError(
                    f"tables: expected one optimizer for tables {first} and {unlike[0]}, which "
                    "their plan stacks in one array, got two. Place the tables by "
                    "sharding.plan(tables, mesh, optimizer=optim.per_table([...]))"
                )
        return tuple(rules[members[0]] for members in plan.members) if plan else rules


def per_table(optimizers: Sequence[Optimizer | None]) -> Optimizer:
    """Trains each table with its own optimizer, all in one call. None freezes a table."""
    if not isinstance(optimizers, list | tuple):
        raise TypeError(f"optimizers: expected a list, one a table, got {describe(optimizers)}")
    rules: list[Rule | None] = []
    for t, optimizer in enumerate(optimizers):
        if optimizer is None:
            rules.append(None)
        elif isinstance(optimizer, Optimizer) and isinstance(optimizer.rules, Rule):
            rules.append(optimizer.rules)
        else:
            raise TypeError(
                f"optimizers[{t}]: expected None or one optimizer from jax_tbe.optim, "
                f"got {describe(optimizer)}"
            )
    if not any(rules):
        raise ValueError(f"optimizers: expected at least one that is not None, got {optimizers}")
    return Optimizer(tuple(rules))


def _zeros_beside(table: Any, ndim: int) -> jax.Array:
    """Zeros of the first `ndim` of the table's dimensions, split over devices as those are."""
    mesh = jax.typeof(table).sharding.mesh
    if mesh.empty or mesh.manual_axes:
        return jnp.zeros_like(table, jnp.float32, shape=table.shape[:ndim])
    if _checks.is_traced(table):
        return _traced_zeros(table, ndim)
    sharding = table.sharding.update(spec=PartitionSpec(*table.sharding.spec[:ndim]))
    return jnp.zeros(table.shape[:ndim], jnp.float32, device=sharding)


def _traced_zeros(table: jax.Array, ndim: int) -> jax.Array:
    """With Auto axes, only a value computed from the table inherits its sharding."""
    never = (table < 0) & (table > 0)
    return (never if ndim == 2 else never.any(axis=1)).astype(jnp.float32)


def _zero_count(tables: Sequence[Any]) -> jax.Array:
    """On the tables' mesh, as every later count is, so that a step compiles only once."""
    table = tables[0]
    sharding = None if _checks.is_traced(table) else getattr(table, "sharding", None)
    if isinstance(sharding, NamedSharding):
        return jnp.zeros((), jnp.int32, device=NamedSharding(sharding.mesh, PartitionSpec()))
    return jnp.zeros((), jnp.int32)


def _settings(rules: list[Rule], count: jax.Array) -> AnyArray:
    """Every rule's settings at this step, as `[rules, MAX_SETTINGS]`."""
    known = np.zeros((len(rules), cpu.MAX_SETTINGS), np.float32)
    traced = {}
    for i, rule in enumerate(rules):
        for j, (name, value) in enumerate(rule.settings.items()):
            number = (
                _checks.non_negative(f"{name}(count)", value(count)) if callable(value) else value
            )
            if isinstance(number, float):
                known[i, j] = number
            else:
                traced[i, j] = number
    if not traced:
        return known
    return (
        jnp.asarray(known).at[tuple(np.transpose(list(traced)))].set(jnp.stack([*traced.values()]))
    )


def _check_state(state: State, slot_shapes: list[dict[str, tuple[int, ...]]]) -> None:
    if not isinstance(state, State):
        raise TypeError(
            f"state: expected the State from this optimizer's init, got {describe(state)}"
        )
    if describe(state.count) != "int32[]":
        raise TypeError(f"state.count: expected int32[], got {describe(state.count)}")
    if len(state.slots) != len(slot_shapes):
        raise ValueError(
            f"state: expected that of {len(slot_shapes)} tables, got {len(state.slots)}"
        )
    for t, (slots, shapes) in enumerate(zip(state.slots, slot_shapes, strict=True)):
        expected = {name: f"float32{list(shape)}" for name, shape in shapes.items()}
        found = {name: describe(array) for name, array in slots.items()}
        if found != expected:
            raise ValueError(
                f"state.slots[{t}]: expected {expected}, got {found}. Make the state with this "
                "optimizer's init, on these tables"
            )
