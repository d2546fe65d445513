"""One optimizer for a model's tables and its dense layers."""

from collections.abc import Mapping
from typing import Any

from flax import nnx

from jax_tbe import optim
from jax_tbe._checks import describe
from jax_tbe.nnx._embeddings import one_for_each, trainable_modules
from jax_tbe.nnx._gradients import Grads, dense_filter


class Optimizer(nnx.Pytree):
    """Updates a model's tables sparsely, and its other parameters through Optax.

    Args:
      model: holds one or more `Embeddings`.
      dense: an Optax transformation. It never sees the tables.
      sparse: an optimizer from `jax_tbe.optim`; or by table name, one for every table, where None
        freezes it.
      wrt: the dense variables to update, as given to `grad`.

    Attributes:
      dense: the `nnx.Optimizer` of the dense variables. `dense.step` counts the updates.
      states: by path, the `optim.State` of each `Embeddings`.
    """

    def __init__(
        self,
        model: Any,
        dense: Any,
        sparse: optim.Optimizer | Mapping[str, optim.Optimizer | None],
        *,
        wrt: nnx.filterlib.Filter = nnx.Param,
    ) -> None:
        modules = trainable_modules(model)
        if not modules:
            raise ValueError(
                f"model: expected it to hold an Embeddings with float tables, got {describe(model)}"
            )
        if not (hasattr(dense, "init") and hasattr(dense, "update")):
            raise TypeError(f"dense: expected an Optax transformation, got {describe(dense)}")
        if not isinstance(sparse, optim.Optimizer | Mapping):
            raise TypeError(
                "sparse: expected an optimizer from jax_tbe.optim, or a dict of them by table "
                f"name, got {describe(sparse)}"
            )
        one_for_each(
            "sparse", sparse, [n for module in modules.values() for n in module.table_names]
        )
        rules = {path: _for_tables(sparse, module.table_names) for path, module in modules.items()}
        self.sparse = tuple(rules.items())
        self.dense = nnx.Optimizer(model, dense, wrt=dense_filter(wrt))
        self.states = nnx.data(
            {
                path: nnx.OptState(rule.init(modules[path].tables.get_value()))
                for path, rule in rules.items()
                if rule
            }
        )

    def update(self, model: Any, grads: Grads, /, **kwargs: Any) -> None:
        """Takes one step, which is in place under `jit_step`. `kwargs` go to Optax."""
        if not isinstance(grads, Grads):
            raise TypeError(
                "grads: expected the Grads from jax_tbe.nnx.grad or value_and_grad, got "
                f"{describe(grads)}. Flax's own nnx.grad makes table-sized gradients"
            )
        modules, rules = trainable_modules(model), dict(self.sparse)
        if modules.keys() != rules.keys() or not grads.sparse.keys() <= rules.keys():
            raise ValueError(
                f"model, grads: expected Embeddings at {list(rules)}, as when this optimizer was "
                f"made, got them at {list(modules)} and {list(grads.sparse)}"
            )
        # An eager update raises on a bad value, so nothing is stored until all have been made.
        results = {
            path: rule.apply(grad, self.states[path].get_value(), modules[path].tables.get_value())
            for path, grad in grads.sparse.items()
            if (rule := rules[path])
        }
        self.dense.update(model, grads.dense, **kwargs)
        for path, (tables, state) in results.items():
            self.states[path].set_value(state)
            modules[path].tables.set_value(tables)


def _for_tables(sparse: Any, names: tuple[str, ...]) -> optim.Optimizer | None:
    if not isinstance(sparse, Mapping):
        return sparse
    each = [sparse[name] for name in names]
    return optim.per_table(each) if any(rule is not None for rule in each) else None
