"""jax_tbe, through its public calls and with its defaults."""

import functools
from typing import Any

import jax

import jax_tbe as tbe
from bench.contenders import jax_runners
from bench.harness import Runner
from bench.options import EPS, LEARNING_RATE, Options
from bench.workloads import Workload


def _bags(workload: Workload) -> list[tbe.Bags]:
    return [tbe.Bags(*batch, batch_size=workload.batch) for batch in workload.batches]


def _arguments(how: Options) -> dict[str, Any]:
    return {"pooling": how.pooling, "out_dtype": how.dtype}


def lookup(workload: Workload, how: Options) -> Runner:
    function = functools.partial(tbe.lookup, **_arguments(how))
    return jax_runners.lookup_runner(
        function, jax_runners.make_tables(workload, how), _bags(workload)
    )


def dense_gradient(workload: Workload, how: Options) -> Runner:
    function = functools.partial(tbe.lookup, **_arguments(how))
    return jax_runners.gradient_runner(function, _bags(workload), workload, how)


def step(workload: Workload, how: Options) -> Runner:
    settings = {} if how.optimizer == "sgd" else {"eps": EPS}
    optimizer = getattr(tbe.optim, how.optimizer)(LEARNING_RATE, **settings)

    def one_step(tables: Any, state: Any, bags: tbe.Bags, cotangent: jax.Array) -> Any:
        output, pullback = tbe.sparse_vjp(tables, bags, **_arguments(how))
        return output, *optimizer.apply(pullback(cotangent), state, tables)

    return jax_runners.step_runner(one_step, optimizer.init, _bags(workload), workload, how)
