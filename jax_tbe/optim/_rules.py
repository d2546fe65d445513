"""The optimizers. xla_ffi/common/optimizers.h holds their maths.

In the formulas, `w` is a row and `g` its summed gradient; means and norms are over the row; state
starts at zero; and `k` is the step, from 1. Any number may be traced.
"""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias, TypedDict, Unpack

import jax
from jax.typing import ArrayLike

from jax_tbe import _checks
from jax_tbe.optim._optimizer import Optimizer, Rule

# A number, or a function of the steps already taken, such as an Optax schedule.
LearningRate: TypeAlias = ArrayLike | Callable[[jax.Array], ArrayLike]


class Rounding(TypedDict, total=False):
    """How updates are stored in bfloat16 and float16 tables. Every optimizer takes these.

    Attributes:
      stochastic_rounding: round up or down at random, so that updates smaller than the last
        place add up on average. True by default; False rounds to nearest.
      seed: of that noise, which also depends on the step, table, row and column. 0 by default.
    """

    stochastic_rounding: bool
    seed: int


def _optimizer(
    name: str, rounding: Rounding, only_scale: bool = False, **settings: Any
) -> Optimizer:
    if unknown := sorted(rounding.keys() - Rounding.__annotations__.keys()):
        raise TypeError(f"{name}() got an unexpected keyword argument {unknown[0]!r}")
    for key, value in settings.items():
        if key in ("b1", "b2", "momentum"):  # Anything nearer to 1 is 1 in float32.
            settings[key] = _checks.real(
                key, value, "at least 0 and under 1", lambda x: (x >= 0) & (x < 1 - 2**-25)
            )
        elif not (key == "learning_rate" and callable(value)):
            settings[key] = _checks.non_negative(key, value)
    seed = _checks.integer("seed", rounding.get("seed", 0), 0, 2**63 - 1)
    stochastic = bool(rounding.get("stochastic_rounding", True))
    return Optimizer(Rule(name, settings, stochastic, seed, only_scale))


def sgd(learning_rate: LearningRate, **rounding: Unpack[Rounding]) -> Optimizer:
    """`w -= lr * g`."""
    return _optimizer("sgd", rounding, learning_rate=learning_rate)


def adagrad(
    learning_rate: LearningRate, *, eps: ArrayLike = 1e-8, **rounding: Unpack[Rounding]
) -> Optimizer:
    """`s += g**2; w -= lr * g / (sqrt(s) + eps)` (Duchi et al., 2011)."""
    return _optimizer("adagrad", rounding, learning_rate=learning_rate, eps=eps)


def rowwise_adagrad(
    learning_rate: LearningRate,
    *,
    eps: ArrayLike = 1e-8,
    weight_decay: ArrayLike = 0.0,
    weight_decay_mode: Literal["decoupled", "l2"] = "decoupled",
    max_norm: ArrayLike | None = None,
    **rounding: Unpack[Rounding],
) -> Optimizer:
    """Adagrad with one number of state a row.

    `s += mean(g**2); w -= lr * g / (sqrt(s) + eps)`.

    Args:
      learning_rate: a number or a schedule.
      eps: keeps the step finite.
      weight_decay: with the mode "decoupled", a step also subtracts `lr * weight_decay * w`, as
        in Optax. With "l2", `weight_decay * w` is added to `g` first.
      weight_decay_mode: see `weight_decay`.
      max_norm: scales each updated row down to at most this 2-norm.
      **rounding: see `Rounding`.
    """
    _checks.one_of("weight_decay_mode", weight_decay_mode, ("decoupled", "l2"))
    decay = _checks.non_negative("weight_decay", weight_decay)
    limit: ArrayLike = 0.0  # The kernel's "none".
    if max_norm is not None:
        limit = _checks.real("max_norm", max_norm, "a positive number or None", lambda x: x > 0)
    return _optimizer(
        "rowwise_adagrad",
        rounding,
        only_scale=max_norm is None and isinstance(decay, float) and decay == 0,
        learning_rate=learning_rate,
        eps=eps,
        l2=decay if weight_decay_mode == "l2" else 0.0,
        decoupled_decay=decay if weight_decay_mode == "decoupled" else 0.0,
        max_norm=limit,
    )


def _adam_family(name: str, doc: str) -> Callable[..., Optimizer]:
    def make(
        learning_rate: LearningRate,
        *,
        b1: ArrayLike = 0.9,
        b2: ArrayLike = 0.999,
        eps: ArrayLike = 1e-8,
        weight_decay: ArrayLike = 0.0,
        **rounding: Unpack[Rounding],
    ) -> Optimizer:
        return _optimizer(
            name,
            rounding,
            learning_rate=learning_rate,
            b1=b1,
            b2=b2,
            eps=eps,
            weight_decay=weight_decay,
        )

    make.__name__ = make.__qualname__ = name
    make.__doc__ = doc
    return make


adam = _adam_family(
    "adam",
    """Adam (Kingma and Ba, 2015), with decoupled weight decay.

    `m = b1 * m + (1 - b1) * g; v = b2 * v + (1 - b2) * g**2`;
    `u = m / (1 - b1**k) / (sqrt(v / (1 - b2**k)) + eps) + weight_decay * w; w -= lr * u`.
    """,
)
partial_rowwise_adam = _adam_family(
    "partial_rowwise_adam", "`adam` with one `v` a row, which is fed `mean(g**2)`."
)
lamb = _adam_family(
    "lamb",
    """LAMB (You et al., 2020): `adam`'s `u`, then `w -= lr * norm(w) / norm(u) * u`.

    The ratio is 1 where either norm is 0.
    """,
)
partial_rowwise_lamb = _adam_family(
    "partial_rowwise_lamb", "`lamb` with one `v` a row, which is fed `mean(g**2)`."
)


def lars(
    learning_rate: LearningRate,
    *,
    weight_decay: ArrayLike = 0.0,
    trust_coefficient: ArrayLike = 0.001,
    momentum: ArrayLike = 0.9,
    **rounding: Unpack[Rounding],
) -> Optimizer:
    """LARS (You et al., 2017).

    `r = trust_coefficient * norm(w) / (norm(g) + weight_decay * norm(w))`, or 1 where either side
    is 0; `m = momentum * m + lr * r * (g + weight_decay * w); w -= m`.
    """
    return _optimizer(
        "lars",
        rounding,
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        trust_coefficient=trust_coefficient,
        momentum=momentum,
    )


def ftrl(
    learning_rate: LearningRate,
    *,
    l1: ArrayLike = 0.0,
    l2: ArrayLike = 0.0,
    beta: ArrayLike = 0.0,
    **rounding: Unpack[Rounding],
) -> Optimizer:
    """FTRL-Proximal (McMahan et al., 2013), whose `l1` sets weights to exactly zero.

    `z += lr * g - (sqrt(n + g**2) - sqrt(n)) * w; n += g**2`;
    `w = (clip(z, -lr * l1, lr * l1) - z) / (beta + sqrt(n) + lr * l2)`, unchanged where the
    divisor is 0. This `z` is the paper's times `lr`, so a schedule does not rescale the weights.
    """
    return _optimizer("ftrl", rounding, learning_rate=learning_rate, l1=l1, l2=l2, beta=beta)
