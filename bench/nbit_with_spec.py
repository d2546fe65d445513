"""Times one serving lookup of tables that each have their own rows, dim and bag size."""

import math

from absl import app, flags

from bench import list_flags, seeded, serving, spec
from bench.report import Report, run_program

_ROWS = list_flags.define("rows", "100000", "Each table's rows.", list_flags.count)
_DIMS = list_flags.define("dims", "128", "Each table's dim.", list_flags.count)
_BAGS = list_flags.define("bag_sizes", "20", "Each table's ids a bag.", list_flags.count)
_BATCH = flags.DEFINE_integer("batch_size", 512, "Bags a table.", lower_bound=1)
_PRECISION = flags.DEFINE_enum("precision", "int4", list(seeded.BITS), "Of the tables.")
_OUTPUT = flags.DEFINE_enum("output_dtype", "float16", list(seeded.FLOATS), "Of the output.")
_POOLING = flags.DEFINE_enum("pooling", "sum", ["sum", "mean", "max", "none"], "Of the bags.")
_WEIGHTED = flags.DEFINE_bool("weighted", False, "Give each id a weight.")
_ALPHA = flags.DEFINE_float("alpha", 1.0, "Of the Zipf distribution; 1 or less is uniform.")


def _specs() -> list[spec.TableSpec]:
    lists = _ROWS.value, _DIMS.value, _BAGS.value
    if len(set(lengths := [len(values) for values in lists])) > 1:
        raise app.UsageError(
            f"--rows, --dims and --bag_sizes: expected one entry a table in each, got {lengths}"
        )
    if _POOLING.value == "none" and len(set(_DIMS.value)) > 1:
        raise app.UsageError(f"--dims: expected equal dims with --pooling=none, got {_DIMS.value}")
    if _WEIGHTED.value and _POOLING.value not in ("sum", "mean"):
        raise app.UsageError(f"--weighted: expected sum or mean pooling, got {_POOLING.value}")
    if not 0 <= _ALPHA.value < math.inf:
        raise app.UsageError(f"--alpha: expected a finite number, 0 or more, got {_ALPHA.value}")
    if (ids := _BATCH.value * sum(_BAGS.value)) >= 2**31:
        raise app.UsageError(f"--batch_size and --bag_sizes: expected under 2**31 ids, got {ids}")
    return [spec.TableSpec(*sizes) for sizes in zip(*lists, strict=True)]


def main(_: list[str]) -> None:
    specs, batch, alpha = _specs(), _BATCH.value, _ALPHA.value
    precision, output, pooling = _PRECISION.value, _OUTPUT.value, _POOLING.value
    lines = [
        f"{precision} lookup, {output} output, {'weighted ' * _WEIGHTED.value}{pooling} pooling, "
        f"batch {batch}"
    ]
    for t, table in enumerate(specs):
        ids = f"Zipf {alpha:g}" if alpha > 1 else "drawn uniformly"
        if table.crowded:
            ids = "drawn uniformly, since rows / bag size is under 2"
        ids += "; a bag repeats ids" * (table.bag > table.rows)
        lines.append(f"table {t}: {table.rows} x {table.dim}, bags of {table.bag}, {ids}")
    report = Report("\n".join(lines), serving.CONTENDERS, keep_workers=True)
    tables = tuple(seeded.Table(precision, s.rows, s.dim, t) for t, s in enumerate(specs))
    batches = spec.requests(specs, batch, alpha, _WEIGHTED.value)
    case = serving.Serving(report.machine.platform, tables, batches, batch, pooling, output)
    moved = spec.moved_bytes(specs, batch, tables[0].bits, seeded.FLOATS[output] // 8, case.pooled)
    report.run(f"{moved:,} bytes", (case,), moved, case.tolerance, case.expected())
    report.finish()


if __name__ == "__main__":
    run_program(main)
