"""Comma-separated flags, whose entries are checked as the command line is parsed."""

import sys
from collections.abc import Callable, Collection
from typing import Any

from absl import flags


class _Parser(flags.ArgumentParser):  # type: ignore[misc]
    def __init__(self, entry: Callable[[str], Any]) -> None:
        self._entry = entry

    def parse(self, argument: str) -> list[Any]:
        return [self._entry(text.strip()) for text in argument.split(",")]


def define(name: str, default: str, help: str, entry: Callable[[str], Any]) -> Any:
    """`entry` turns the text between two commas into a value, or raises ValueError."""
    serializer = flags.ListSerializer(",")
    return flags.DEFINE(
        _Parser(entry), name, default, help, serializer=serializer, module_name=sys.argv[0]
    )


def choices(name: str, default: str, help: str, known: Collection[str] = ()) -> Any:
    """Some of `known`, or if there is none, of `default`."""
    known = known or default.split(",")

    def entry(text: str) -> str:
        if text not in known:
            raise ValueError(f"expected some of {', '.join(known)}, got {text!r}")
        return text

    return define(name, default, f"{help} Some of {', '.join(known)}.", entry)


def count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise ValueError(f"expected whole numbers from 1 to {2**31 - 1}, got {text!r}")
    return int(text)
