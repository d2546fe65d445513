"""Reads from a compiled program what its devices exchange."""

import math
import re
from typing import Any, NamedTuple

_KINDS = "all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute|collective-broadcast"
_CALL = re.compile(rf"= (.*?) ({_KINDS})(?:-start)?\((.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]")


class Collective(NamedTuple):
    kind: str
    result_bytes: int  # On one device.
    group: int  # The devices that take part together.

    @property
    def sent(self) -> float:
        """The bytes that a device sends, which is also what it receives, on a ring."""
        others = (self.group - 1) / self.group
        factors = {"all-reduce": 2 * others, "reduce-scatter": self.group - 1}
        return self.result_bytes * factors.get(self.kind, others if "all" in self.kind else 1)


def _bytes(types: str) -> int:
    return sum(
        math.prod(int(n) for n in sizes.split(",") if n) * int(re.sub(r"\D", "", name) or 8) // 8
        for name, sizes in _ARRAY.findall(types)
    )


def _group(attributes: str, devices: int) -> int:
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", attributes):
        return listed[1].count(",") + 1
    if tiled := re.search(r"replica_groups=\[\d+,(\d+)\]", attributes):
        return int(tiled[1])
    return devices


def collectives(compiled: Any, devices: int) -> list[Collective]:
    """Those of `jax.jit(...).lower(...).compile()`, on the CPU."""
    return [
        Collective(kind, _bytes(types), _group(attributes, devices))
        for types, kind, attributes in _CALL.findall(compiled.as_text())
    ]
