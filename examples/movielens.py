"""Ratings for the examples: read from MovieLens files, or generated."""

import csv
import dataclasses
import itertools
import re
from pathlib import Path

import numpy as np
import pandas as pd

_SEPARATORS = ",;\t|"
_LINES_TO_SEARCH = 50
_ENCODING = "utf-8-sig"


class DataError(Exception):
    """A file cannot be read as MovieLens data. The message says why."""


@dataclasses.dataclass
class Ratings:
    """Users, items and genres are numbered from 0."""

    users: np.ndarray  # [ratings]
    items: np.ndarray  # [ratings]
    liked: np.ndarray  # [ratings], whether the rating is at least 4
    genres: np.ndarray  # [items, the most that one item has], padded with -1
    user_ids: np.ndarray  # [users], the raw id of each
    item_ids: np.ndarray  # [items]


def generate(seed: int, users: int = 3000, items: int = 2000, count: int = 300_000) -> Ratings:
    """Users with hidden tastes for genres, rating items of skewed popularity."""
    rng = np.random.default_rng(seed)
    genres = rng.permuted(np.tile(np.arange(18), (items, 1)), axis=1)[:, :3]
    genres[np.arange(3) > rng.integers(3, size=(items, 1))] = -1
    user, item = rng.integers(users, size=count), (items * rng.random(count) ** 2).astype(int)
    tastes = rng.normal(size=(users, 3)) @ rng.normal(size=(3, 18))
    match = np.mean(tastes[user[:, None], genres[item]], axis=1, where=genres[item] >= 0)
    score = match + rng.normal(size=users)[user] + rng.normal(size=items)[item]
    liked = score + rng.logistic(size=count) > 0
    raw = (rng.integers(2**64, size=size, dtype=np.uint64) for size in (users, items))
    return Ratings(user, item, liked, genres, *raw)


def read(path: Path) -> Ratings:
    """A ratings.csv, with genres from the movies.csv beside it if there is one."""
    table = _read_columns(path, ["userId", "movieId", "rating"])
    rating = _numbers(path, table["rating"], "a rating from 0 to 5", whole=False, most=5)
    raw, users = np.unique(_numbers(path, table["userId"], "a whole number"), return_inverse=True)
    movies, items = np.unique(
        _numbers(path, table["movieId"], "a whole number"), return_inverse=True
    )
    beside = sorted(file for file in path.parent.iterdir() if file.name.lower() == "movies.csv")
    if not beside:
        print(f"No movies.csv beside {path}: training without genres.")
    genres = _read_genres(beside[0], movies) if beside else np.full((len(movies), 1), -1)
    return Ratings(users, items, rating >= 4, genres, raw.astype(int), movies.astype(int))


def _read_genres(path: Path, movies: np.ndarray) -> np.ndarray:
    table = _read_columns(path, ["movieId", "genres"])
    ids = _numbers(path, table["movieId"], "a whole number")
    texts = table["genres"].fillna("").astype(str).str.normalize("NFKC").str.casefold()
    names = {
        movie: {name.strip(" .") for name in text.split("|")} - {"", "(no genres listed)"}
        for movie, text in zip(ids, texts, strict=True)
    }
    numbers = {name: i for i, name in enumerate(sorted(set().union(*names.values())))}
    lists = [sorted(numbers[name] for name in names.get(movie, ())) for movie in movies]
    width = max(1, *map(len, lists))
    return np.array([row + [-1] * (width - len(row)) for row in lists])


def _plain(name: str) -> str:
    return re.sub("[^a-z]", "", name.lower())


def _find_header(path: Path, columns: list[str]) -> tuple[int, str, list[str]]:
    """The number of the line that names the columns, its separator, and its names."""
    with path.open(encoding=_ENCODING, errors="replace") as file:
        lines = list(itertools.islice(file, _LINES_TO_SEARCH))
    for (number, line), separator in itertools.product(enumerate(lines, 1), _SEPARATORS):
        names = [_plain(name) for name in next(csv.reader([line], delimiter=separator), [])]
        if all(_plain(column) in names for column in columns):
            return number, separator, names
    raise DataError(
        f"{path}: expected UTF-8 text with a header line that names {', '.join(columns)}, "
        f"got a file that starts with {''.join(lines[:1])[:80]!r}"
    )


def _read_columns(path: Path, columns: list[str]) -> pd.DataFrame:
    """The named columns of every row that is not empty, indexed by line number."""
    try:
        header, separator, names = _find_header(path, columns)
        table = pd.read_csv(
            path,
            sep=separator,
            skiprows=header,
            # The spare column shows a row with too many fields, and absorbs a trailing separator.
            names=range(len(names) + 1),
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
            encoding=_ENCODING,
            encoding_errors="replace",
        )
    except (OSError, csv.Error, pd.errors.ParserError) as error:
        raise DataError(f"{path}: {error}") from None
    if not isinstance(table.index, pd.RangeIndex):
        raise DataError(f"{path}, line {header + 1}: expected {len(names)} fields, got more")
    table.index += header + 1
    table = table.replace(r"^\s*$", np.nan, regex=True).dropna(how="all")
    if (line := table[len(names)].first_valid_index()) is not None:
        raise DataError(f"{path}, line {line}: expected {len(names)} fields, got more")
    if table.empty:
        raise DataError(f"{path}: expected rows under the header, got none")
    return pd.DataFrame({column: table[names.index(_plain(column))] for column in columns})


def _numbers(
    path: Path, column: pd.Series, expected: str, whole: bool = True, most: float = 2**53
) -> np.ndarray:
    text = column
    if not pd.api.types.is_numeric_dtype(column):
        # A comma is a decimal mark, except before three digits, where it might group thousands.
        text = column.astype(str).str.strip().str.replace(r",(?!\d{3}$)", ".", regex=True)
    values = pd.to_numeric(text, errors="coerce").to_numpy(np.float64)
    good = (values >= 0) & (values <= most) & ((values == np.floor(values)) | (not whole))
    if not good.all():
        line = column.index[np.argmin(good)]
        found = "nothing" if pd.isna(column[line]) else f"'{column[line]}'"
        raise DataError(f"{path}, line {line}: expected {expected} for {column.name}, got {found}")
    return values
