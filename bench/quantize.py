"""Times `quantize` beside torch's prepack ops, and checks that every row's bytes are the same."""

import itertools
from typing import NamedTuple

from bench import list_flags, seeded
from bench.harness import OURS
from bench.report import Report, run_program

CONTENDERS = {
    OURS: "bench.contenders.ours:quantize",
    "torch": "bench.contenders.torch_loop:quantize",
}


class _Shape(NamedTuple):
    rows: int
    dim: int

    def __str__(self) -> str:
        return f"{self.rows}x{self.dim}"


def _shape(text: str) -> _Shape:
    rows, times, dim = text.partition("x")
    if not times:
        raise ValueError(f"expected shapes such as 1000x64, got {text!r}")
    return _Shape(list_flags.count(rows), list_flags.count(dim))


_SHAPES = list_flags.define(
    "shapes", "1000000x32,500000x128,50000x1000,10000x64", "Of the float32 tables.", _shape
)
_FORMATS = list_flags.choices("formats", "int8,int4,int2", "To quantize to.", seeded.QUANTIZED)


def main(_: list[str]) -> None:
    report = Report("quantize float32 tables", CONTENDERS, keep_workers=True)
    for format, shape in itertools.product(_FORMATS.value, _SHAPES.value):
        table = seeded.Table(format, *shape)
        moved = shape.rows * (4 * shape.dim + table.row_bytes)
        report.run(f"{format} {shape}", (table, report.machine.platform), moved, tolerance=0)
    report.finish()


if __name__ == "__main__":
    run_program(main)
