"""Times each kind of call on a GPU, alone and back to back, beside the time its bytes need."""

import collections
import functools
import itertools
import pathlib
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from absl import app, flags

import jax_tbe as tbe
from bench import machine, reorder_cases, workloads
from bench.workloads import Workload

_WORKLOADS = flags.DEFINE_list("workloads", ["gpu"], "Workloads or suites; see bench/workloads.py.")
_ONLY = flags.DEFINE_string("only", "", "A regular expression for the cases to time.")
_CALLS = flags.DEFINE_integer("calls", 40, "Calls that are timed, each way.", lower_bound=1)
_KERNELS = flags.DEFINE_bool("kernels", False, "Show each kernel's time, from JAX's profiler.")


class Case(NamedTuple):
    call: Callable[[], Any]  # Starts the work, and returns an array that is ready when it ends.
    least_bytes: int


def _tables(workload: Workload, dtype: Any = jnp.float32) -> list[jax.Array]:
    keys = jax.random.split(jax.random.key(0), workload.tables)
    return [jax.random.uniform(key, (workload.rows, workload.dim), dtype) for key in keys]


def _bags(workload: Workload) -> Iterator[tbe.Bags]:
    batches = [tbe.Bags(*batch, batch_size=workload.batch) for batch in workload.batches]
    return itertools.cycle(jax.device_put(batches))


def _pooling(workload: Workload) -> Any:
    return "sum" if workload.pooled else None


def _lookup(workload: Workload, format: Any) -> Case:
    tables: list[Any]
    if format in ("int8", "int4"):
        tables = [tbe.quantize(table, format) for table in _tables(workload)]
    else:
        tables = _tables(workload, format)
    bags = _bags(workload)
    lookup = jax.jit(functools.partial(tbe.lookup, pooling=_pooling(workload)))
    row = jax.tree.leaves(tables)[0].nbytes // workload.rows
    output = jax.eval_shape(lookup, tables, next(bags))
    return Case(
        lambda: lookup(tables, next(bags)), workload.least_bytes(row, 1, output.dtype.itemsize)
    )


def _step(workload: Workload, name: str, dtype: Any = jnp.float32) -> Case:
    optimizer, bags = getattr(tbe.optim, name)(0.01), _bags(workload)
    tables = _tables(workload, dtype)
    state = optimizer.init(tables)
    cotangent = jax.random.uniform(jax.random.key(1), workload.output_shape, dtype)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(tables: Any, state: Any, bags: tbe.Bags, cotangent: jax.Array) -> Any:
        output, pullback = tbe.sparse_vjp(tables, bags, pooling=_pooling(workload), out_dtype=dtype)
        return output, *optimizer.apply(pullback(cotangent), state, tables)

    def call() -> jax.Array:
        nonlocal tables, state
        output, tables, state = step(tables, state, next(bags), cotangent)
        return output

    # A row is read by the lookup; then it and its state are read and written.
    slots = sum(array.nbytes for array in jax.tree.leaves(state)) // workload.tables
    row = (3 * tables[0].nbytes + 2 * slots) // workload.rows
    return Case(call, workload.least_bytes(row, 2, cotangent.itemsize))


def _quantize(format: Any) -> Case:
    table = jax.random.uniform(jax.random.key(0), (1_600_000, 128))
    quantize = jax.jit(lambda table: tbe.quantize(table, format).data)
    return Case(lambda: quantize(table), table.nbytes + quantize(table).nbytes)


def _reorder(broadcast: bool) -> Case:
    ads = reorder_cases.Ads("indices", "gpu", 1, (100,) * 4096, 20, 2, False, broadcast, "int32")
    settings: dict[str, Any] = {"num_ads": ads.num_ads, "broadcast": broadcast, "size": ads.size}
    reorder = jax.jit(functools.partial(tbe.reorder_batched_ad_indices, **settings))
    arguments = jax.device_put(ads.arguments(0))
    return Case(lambda: reorder(*arguments), ads.moved_bytes())


def _nothing() -> Case:
    add, one = jax.jit(lambda x: x + 1), jnp.ones(1)
    return Case(lambda: add(one), 8)


def cases(chosen: list[Workload]) -> Iterator[tuple[str, Callable[[], Case]]]:
    partial = functools.partial
    yield "an empty jit", _nothing
    for workload in chosen:
        for format in ("float32", "bfloat16", "int8", "int4"):
            yield f"{workload.name} {format} lookup", partial(_lookup, workload, format)
        for name in ("sgd", "rowwise_adagrad", "adam"):
            yield f"{workload.name} {name} step", partial(_step, workload, name)
        yield f"{workload.name} bfloat16 sgd step", partial(_step, workload, "sgd", jnp.bfloat16)
    for format in ("int8", "int4"):
        yield f"quantize to {format}", partial(_quantize, format)
    yield "reorder indices", partial(_reorder, False)
    yield "reorder indices, broadcast", partial(_reorder, True)


def seconds_each(case: Case, calls: int) -> float:
    """With one wait, after the last call."""
    start = time.perf_counter()
    for _ in range(calls - 1):
        case.call()
    case.call().block_until_ready()
    return (time.perf_counter() - start) / calls


def kernel_times(case: Case, calls: int) -> str:
    totals: dict[str, float] = collections.defaultdict(float)
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory):
            seconds_each(case, calls)
        (path,) = pathlib.Path(directory).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(path))
    for plane in profile.planes:
        for line in plane.lines:
            for event in line.events if "GPU" in plane.name and "Stream" in line.name else ():
                name = re.findall(r"\w+", re.split(r"[<(](?!anonymous)", event.name)[0])[-1]
                totals[name] += event.duration_ns / calls / 1e3
    each = ", ".join(f"{name} {spent:.0f}" for name, spent in totals.items())
    return f"{sum(totals.values()):.0f} in kernels: {each}"


def main(_: list[str]) -> None:
    measured = machine.here()
    print(f"{measured.description}, {measured.bandwidth / 1e9:.0f} GB/s; microseconds a call")
    print(f"{'':36}{'alone':>8}{'back to back':>14}{'least':>8}")
    for name, make in cases(workloads.select(_WORKLOADS.value)):
        if not re.search(_ONLY.value, name):
            continue
        case, calls = make(), _CALLS.value
        seconds_each(case, workloads.BATCHES)
        alone = statistics.median(seconds_each(case, 1) for _ in range(calls))
        queued = statistics.median(seconds_each(case, calls) for _ in range(3))
        least = case.least_bytes / measured.bandwidth
        print(f"{name:36}{alone * 1e6:8.0f}{queued * 1e6:14.0f}{least * 1e6:8.0f}")
        if _KERNELS.value:
            print("   ", kernel_times(case, calls))
        del case  # The next case's tables may not fit beside these.
    tbe.check()


if __name__ == "__main__":
    app.run(main)
