"""The flags that all benchmarks share, and their results as a table and as JSON."""

import atexit
import dataclasses
import json
import pathlib
import statistics
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from absl import app, flags

from bench import harness, machine
from bench.harness import OURS, Timing

_SECONDS = flags.DEFINE_float(
    "seconds", 2.0, "Time for each contender on each case.", lower_bound=0
)
_PEERS = flags.DEFINE_list("peers", None, "The peers to run. By default, all.")
_JSON = flags.DEFINE_string("json", None, "Also write the results to this file.")


def run_program(main: Callable[[list[str]], None]) -> None:
    """`app.run`, with the shared flags shown by --help, and no stray arguments."""

    def checked(arguments: list[str]) -> None:
        if arguments[1:]:
            raise app.UsageError(f"expected only flags, with commas in lists; got {arguments[1:]}")
        main(arguments)

    for flag in (_SECONDS, _PEERS, _JSON):
        flags.FLAGS.register_key_flag_for_module(sys.argv[0], flags.FLAGS[flag.name])
    app.run(checked)


@dataclasses.dataclass
class Row:
    case: str
    bytes: int
    timings: dict[str, Timing]
    facts: dict[str, Any]  # Whatever else the benchmark records about the case.

    @property
    def seconds(self) -> float:
        return self.timings[OURS].seconds or 0.0

    def ratio(self, peer: str) -> float | None:
        """How many times faster than the peer we are."""
        theirs = self.timings[peer].seconds if peer in self.timings else None
        return theirs / self.seconds if self.seconds and theirs else None


class Report:
    """Runs cases and prints a line for each as it ends.

    Args:
      title: the first line.
      contenders: as for `harness.compare`.
      keep_workers: use one process for all of a contender's cases, which saves seconds a case.
      unit: of the times printed, "ms" or "us".
      width: of the cases' names.
      columns: more of them, each a heading and what to print for a row.
    """

    def __init__(
        self,
        title: str,
        contenders: Mapping[str, str],
        *,
        keep_workers: bool = False,
        unit: str = "ms",
        width: int = 24,
        columns: Mapping[str, Callable[[Row], str]] | None = None,
    ) -> None:
        known = [name for name in contenders if name != OURS]
        self._peers = known if _PEERS.value is None else _PEERS.value
        if unknown := set(self._peers) - set(known):
            raise app.UsageError(f"--peers: expected some of {known}, got {sorted(unknown)}")
        self._contenders = {name: contenders[name] for name in (OURS, *self._peers)}
        self._title, self._width, self._columns = title, width, columns or {}
        self._scale = {"ms": 1e3, "us": 1e6}[unit]
        self._workers = harness.Workers() if keep_workers else None
        if self._workers:
            atexit.register(self._workers.close)
        self.rows: list[Row] = []
        self.machine = found = machine.measure(self._workers)
        versions = ", ".join(
            f"{name} {version}" for name, version in sorted(found.versions.items())
        )
        print(f"{title}\n{found.description}, {found.bandwidth / 1e9:.1f} GB/s; {versions}\n")
        peers = [f"{peer} {unit} (ratio)" for peer in self._peers]
        self._print("case", f"{OURS} {unit}", "GB/s", "of limit", *peers, *self._columns)

    def run(
        self,
        name: str,
        case: tuple[Any, ...],
        moved: int,
        tolerance: float,
        expected: np.ndarray | None = None,
        **facts: Any,
    ) -> None:
        """Times one case, which has to move `moved` bytes."""
        timings = harness.compare(
            self._contenders, case, _SECONDS.value, tolerance, expected, self._workers
        )
        row = Row(name, moved, timings, facts)
        self.rows.append(row)
        peers = [
            f"{self._time(timings[peer])} ({ratio:.2f}x)" if (ratio := row.ratio(peer)) else "-"
            for peer in self._peers
        ]
        rate = moved / row.seconds
        share = rate / self.machine.bandwidth
        more = [column(row) for column in self._columns.values()]
        ours = self._time(timings[OURS])
        self._print(name, ours, f"{rate / 1e9:.1f}", f"{share:.0%}", *peers, *more)

    def finish(self, **summary: Any) -> None:
        """Prints the last lines, and writes the JSON with `summary` in it."""
        means = {}
        for peer in self._peers:
            if ratios := [ratio for row in self.rows if (ratio := row.ratio(peer))]:
                means[peer] = statistics.geometric_mean(ratios)
        if cells := [f"({means[peer]:.2f}x)" if peer in means else "-" for peer in self._peers]:
            self._print("geometric mean", "", "", "", *cells)
        for peer in self._peers:
            for reason in sorted({row.timings[peer].absent or "" for row in self.rows} - {""}):
                print(f"{peer}: {reason}")
        for repeats in {t.repeats for row in self.rows for t in row.timings.values()} - {1}:
            print(f"* One of {repeats} calls inside a single jit, which leaves out JAX's dispatch.")
        if _JSON.value:
            results = {
                "title": self._title,
                "machine": dataclasses.asdict(self.machine),
                "rows": [dataclasses.asdict(row) for row in self.rows],
                "geometric_mean_ratios": means,
            }
            pathlib.Path(_JSON.value).write_text(json.dumps(results | summary, indent=2) + "\n")

    def _time(self, timing: Timing) -> str:
        return f"{'*' * (timing.repeats > 1)}{(timing.seconds or 0) * self._scale:.3f}"

    def _print(self, case: str, ours: str, rate: str, share: str, *cells: str) -> None:
        start = f"{case:<{self._width}}{ours:>11}{rate:>8}{share:>9}"
        print(start, *(f"{cell:>21}" for cell in cells), flush=True)
