"""Clicks for examples/dlrm.py: read from a file in Criteo's format, or generated."""

import dataclasses
import gzip
import itertools
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

COUNTS = [f"I{i}" for i in range(1, 14)]
CATEGORIES = [f"C{i}" for i in range(1, 27)]
_COLUMNS = ["label", *COUNTS, *CATEGORIES]
_SEPARATORS = "\t,;|"
_LINES_AT_ONCE = 50_000
_SPACE = ' \t\r\n"\u00a0'
_NO_FRACTION = r"([.,]00?)?"  # Three zeros might group thousands.


class DataError(Exception):
    """A file cannot be read as Criteo data. The message says why."""


@dataclasses.dataclass
class Clicks:
    clicked: np.ndarray  # float32 [examples], 0 or 1
    counts: np.ndarray  # float32 [examples, 13], as log(1 + count); 0 if missing or negative
    ids: np.ndarray  # int32 [examples, 26], hashed into the tables' rows; 0 if missing


def generate(rows: int, examples: int, seed: int) -> Clicks:
    """Skewed ids with hidden effects on the chance of a click, alone and in pairs."""
    rng = np.random.default_rng(seed)
    sizes = np.geomspace(min(10, rows), rows, len(CATEGORIES))
    ids = (sizes ** rng.random((examples, len(CATEGORIES))) - 1).astype(np.int32)
    counts = np.log1p(rng.geometric(0.2, (examples, len(COUNTS))) - 1, dtype=np.float32)
    effects = np.stack([rng.normal(size=rows)[column] for column in ids.T], axis=1)
    score = 0.4 * effects.sum(axis=1) + effects[:, 0] * effects[:, 1] + counts[:, 0] - counts[:, 1]
    score += rng.logistic(size=examples)
    return Clicks((score > np.quantile(score, 0.75)).astype(np.float32), counts, ids)


def read(path: Path, rows: int, limit: int | None = None) -> Clicks:
    """The first `limit` lines that hold a label, 13 whole numbers and 26 hexadecimal ids."""
    parts, total = [], 0
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            for numbers, columns in _blocks(file):
                room = None if limit is None else limit - total
                parts.append(_parse(numbers[:room], [column[:room] for column in columns], rows))
                total += len(parts[-1][0])
                if total == limit:
                    break
    except (OSError, EOFError, zlib.error, DataError) as error:
        raise DataError(f"{path}: {error}") from None
    if not total:
        raise DataError(f"{path}: expected lines of data, got none")
    return Clicks(*map(np.concatenate, zip(*parts, strict=True)))


def _blocks(file: Iterator[str]) -> Iterator[tuple[np.ndarray, list[Any]]]:
    """For some lines at a time, their numbers and the text of each column."""
    lines = list(itertools.islice(file, _LINES_AT_ONCE))
    first, separator, order = _layout(lines)
    lines, width = lines[first:], len(_COLUMNS)
    while lines:
        text = pa.array(lines, pa.large_string())
        filled = pc.not_equal(pc.utf8_trim(text, _SPACE + separator), "")
        numbers = first + 1 + np.flatnonzero(filled)
        fields = pc.split_pattern(text.filter(filled), separator)
        found, spare = pc.list_value_length(fields).to_numpy(), pc.list_slice(fields, width)
        # A separator at the end of a line adds an empty field, which does no harm.
        extra = pc.not_equal(pc.utf8_trim(pc.list_flatten(spare), _SPACE), "")
        wrong = found < width
        wrong[pc.list_parent_indices(spare).filter(extra).to_numpy()] = True
        if wrong.any():
            at = wrong.argmax()
            raise DataError(f"line {numbers[at]}: expected {width} fields, got {found[at]}")
        yield numbers, [pc.utf8_trim(pc.list_element(fields, i), _SPACE) for i in order]
        first, lines = first + len(lines), list(itertools.islice(file, _LINES_AT_ONCE))


def _layout(lines: list[str]) -> tuple[int, str, list[int]]:
    """Where the data starts, after any title and header; its separator; each column's place."""
    order = list(range(len(_COLUMNS)))
    for at, line in enumerate(lines[:50]):
        separator = max(_SEPARATORS, key=line.count)
        fields = [field.strip(_SPACE) for field in line.split(separator)]
        names = [re.sub(r"[\W_]", "", field).lower() for field in fields]
        if all(column.lower() in names for column in _COLUMNS):
            order = [names.index(column.lower()) for column in _COLUMNS]
            if max(order) >= len(_COLUMNS):
                raise DataError(f"line {at + 1}: expected only the columns label, I1-13 and C1-26")
        elif fields != [str(i) for i in range(len(_COLUMNS))]:  # The header that pandas makes up.
            # A title has few bare numbers, so a damaged first line is not taken for one.
            numbers = sum(bool(re.fullmatch(r"[\d.,]+|[\da-fA-F]{8}", field)) for field in fields)
            if numbers >= (1 if len(fields) >= len(_COLUMNS) else 4):
                return at, separator, order
    raise DataError(
        "expected UTF-8 lines of a label, 13 counts and 26 hexadecimal ids, with tabs or commas "
        f"between them, got a file that starts with {''.join(lines[:1])[:80]!r}"
    )


def _parse(numbers: np.ndarray, columns: list[Any], rows: int) -> list[np.ndarray]:
    def checked(i: int, pattern: str, expected: str) -> Any:
        good = np.asarray(pc.match_substring_regex(columns[i], f"^({pattern})$"))
        if not good.all():
            at = int(good.argmin())
            raise DataError(
                f"line {numbers[at]}: expected {expected} for {_COLUMNS[i]}, "
                f"got {columns[i][at].as_py()[:40]!r}"
            )
        return columns[i]

    def count(i: int) -> np.ndarray:
        text = checked(i, r"(-?\d{1,15}" + _NO_FRACTION + ")?", "a whole number or nothing")
        text = pc.replace_substring(pc.if_else(pc.equal(text, ""), "0", text), ",", ".")
        return np.log1p(text.cast(pa.float32()).to_numpy().clip(0))

    def category(i: int) -> np.ndarray:
        text = checked(i, "[0-9a-fA-F]{0,8}", "up to 8 hexadecimal digits")
        # Arrow reads hexadecimal after "0x".
        padded = pc.binary_replace_slice(pc.utf8_lpad(text, 1, "0"), 0, 0, "0x")
        hashed = 1 + padded.cast(pa.uint32()).to_numpy() % (rows - 1)
        return np.where(pc.equal(text, ""), 0, hashed).astype(np.int32)

    clicked = pc.starts_with(checked(0, "[01]" + _NO_FRACTION, "0 or 1"), "1")
    counts = [count(1 + i) for i in range(len(COUNTS))]
    ids = [category(1 + len(COUNTS) + i) for i in range(len(CATEGORIES))]
    return [np.asarray(clicked, np.float32), np.stack(counts, axis=1), np.stack(ids, axis=1)]
