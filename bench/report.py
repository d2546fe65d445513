"""The flags that all benchmarks share, and their results as a table and as JSON."""

import dataclasses
import json
import pathlib
import statistics
from collections.abc import Mapping
from typing import Any

from absl import app, flags

from bench import harness, machine
from bench.harness import OURS, Timing

_SECONDS = flags.DEFINE_float(
    "seconds", 2.0, "Time for each contender on each case.", lower_bound=0
)
_PEERS = flags.DEFINE_list("peers", None, "The peers to run. By default, all.")
_JSON = flags.DEFINE_string("json", None, "Also write the results to this file.")


@dataclasses.dataclass
class Row:
    case: str
    bytes: int
    timings: dict[str, Timing]

    def ratio(self, peer: str) -> float | None:
        """How many times faster than the peer we are."""
        ours, theirs = self.timings[OURS].seconds, self.timings[peer].seconds
        return theirs / ours if ours and theirs else None


class Report:
    """Runs cases and prints a line for each as it ends."""

    def __init__(self, title: str, contenders: Mapping[str, str]) -> None:
        known = [name for name in contenders if name != OURS]
        self._peers = known if _PEERS.value is None else _PEERS.value
        if unknown := set(self._peers) - set(known):
            raise app.UsageError(f"--peers: expected some of {known}, got {sorted(unknown)}")
        self._contenders = {name: contenders[name] for name in (OURS, *self._peers)}
        self._title = title
        self._rows: list[Row] = []
        self.machine = found = machine.measure()
        versions = ", ".join(
            f"{name} {version}" for name, version in sorted(found.versions.items())
        )
        print(f"{title}\n{found.description}, {found.bandwidth / 1e9:.1f} GB/s; {versions}\n")
        peers = [f"{peer} ms (ratio)" for peer in self._peers]
        _print_line("case", f"{OURS} ms", "GB/s", "of limit", peers)

    def run(self, name: str, case: tuple[Any, ...], moved: int, tolerance: float) -> None:
        """Times one case, which has to move `moved` bytes."""
        row = Row(name, moved, harness.compare(self._contenders, case, _SECONDS.value, tolerance))
        self._rows.append(row)
        seconds = row.timings[OURS].seconds or 0.0
        ratios = [row.ratio(peer) for peer in self._peers]
        peers = [
            f"{ratio * seconds * 1e3:.3f} ({ratio:.2f}x)" if ratio else "-" for ratio in ratios
        ]
        rate = moved / seconds
        share = rate / self.machine.bandwidth
        _print_line(name, f"{seconds * 1e3:.3f}", f"{rate / 1e9:.1f}", f"{share:.0%}", peers)

    def finish(self) -> None:
        means = {}
        for peer in self._peers:
            if ratios := [ratio for row in self._rows if (ratio := row.ratio(peer))]:
                means[peer] = statistics.geometric_mean(ratios)
        cells = [f"({means[peer]:.2f}x)" if peer in means else "-" for peer in self._peers]
        _print_line("geometric mean", "", "", "", cells)
        for peer in self._peers:
            for reason in sorted({row.timings[peer].absent or "" for row in self._rows} - {""}):
                print(f"{peer}: {reason}")
        if _JSON.value:
            results = {
                "title": self._title,
                "machine": dataclasses.asdict(self.machine),
                "rows": [dataclasses.asdict(row) for row in self._rows],
                "geometric_mean_ratios": means,
            }
            pathlib.Path(_JSON.value).write_text(json.dumps(results, indent=2) + "\n")


def _print_line(case: str, ours: str, rate: str, share: str, peers: list[str]) -> None:
    print(
        f"{case:<24}{ours:>11}{rate:>8}{share:>9}", *(f"{cell:>21}" for cell in peers), flush=True
    )
