"""What xla_ffi/common/optimizers.h says of each optimizer."""

from typing import NamedTuple

from jax_tbe._native import cpu


class Slot(NamedTuple):
    """An array of float32 state."""

    per_row: bool  # One number a row, and not one an element.
    squares: bool  # Never negative, since a step takes its square root.


class Kind(NamedTuple):
    number: int
    elementwise: bool  # It treats each column alone.
    slots: dict[str, Slot]


KINDS = {
    name: Kind(number, elementwise, {slot: Slot(*facts) for slot, *facts in slots})
    for number, (name, elementwise, slots) in enumerate(cpu.optimizers())
}
