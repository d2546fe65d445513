"""The inputs of `bench.reorder`, the results that NumPy gives, and the bytes that must move."""

import abc
import dataclasses
import functools

import numpy as np

BATCHES = 4  # Calls take turns among this many.
_OFFSET_BYTES = 4
Arrays = tuple[np.ndarray, ...]


def _offsets(lengths: np.ndarray) -> np.ndarray:
    return np.append(0, np.cumsum(lengths)).astype(np.int32)


def _positions(offsets: np.ndarray, bags: np.ndarray) -> np.ndarray:
    """Where the values of these bags are, in order."""
    lengths = np.diff(offsets)[bags]
    return np.repeat(offsets[bags] - _offsets(lengths)[:-1], lengths) + np.arange(lengths.sum())


def _draw(seed: int, end: int, shape: int | tuple[int, ...], dtype: str = "int32") -> np.ndarray:
    return np.random.default_rng(seed).integers(end, size=shape).astype(dtype)


def joined(arrays: Arrays) -> np.ndarray:
    """A call's results as one array, to compare."""
    return np.concatenate([np.asarray(array).ravel() for array in arrays])


@dataclasses.dataclass(frozen=True)
class Case(abc.ABC):
    operation: str
    platform: str
    threads: int

    @abc.abstractmethod
    def arguments(self, batch: int) -> Arrays:
        """The operation's arrays. All batches have the same shapes."""

    @abc.abstractmethod
    def results(self, batch: int) -> Arrays:
        """What the operation returns."""

    @abc.abstractmethod
    def read_bytes(self) -> int:
        """The fewest that any implementation reads."""

    def moved_bytes(self) -> int:
        return self.read_bytes() + sum(array.nbytes for array in self.results(0))


@dataclasses.dataclass(frozen=True)
class Ads(Case):
    """For "lengths" and "indices"."""

    ads: tuple[int, ...]  # Of each request.
    features: int
    bag: int
    ragged: bool  # Bags hold from 0 to `2 * bag` ids, in place of `bag`.
    broadcast: bool
    dtype: str

    @property
    def num_ads(self) -> int:
        return sum(self.ads)

    @functools.cached_property
    def _lengths(self) -> np.ndarray:
        bags = self.features * (len(self.ads) if self.broadcast else self.num_ads)
        if self.ragged or self.operation == "lengths":  # Equal lengths would pass in any order.
            return _draw(0, 2 * self.bag + 1, bags)
        return np.full(bags, self.bag, np.int32)

    @functools.cached_property
    def _sources(self) -> np.ndarray:
        """The input's bag for each of the output's."""
        bags = np.arange(len(self._lengths))
        if self.broadcast:
            return bags.reshape(-1, self.features).T.repeat(self.ads, axis=1).ravel()
        requests = np.split(bags, self.features * np.cumsum(self.ads)[:-1])
        return np.hstack([request.reshape(self.features, -1) for request in requests]).ravel()

    @property
    def size(self) -> int:
        """The ids in the output."""
        return int(self._lengths[self._sources].sum())

    def arguments(self, batch: int) -> Arrays:
        lengths, batch_offsets = self._lengths, _offsets(np.array(self.ads))
        if self.operation == "lengths":
            return np.roll(lengths, batch), batch_offsets
        indices = _draw(batch, 2**31, int(lengths.sum()), self.dtype)
        return _offsets(lengths), indices, _offsets(lengths[self._sources]), batch_offsets

    def results(self, batch: int) -> Arrays:
        first, second, *_ = self.arguments(batch)
        if self.operation == "lengths":
            return (first[self._sources],)
        return (second[_positions(first, self._sources)],)

    def read_bytes(self) -> int:
        arguments = self.arguments(0)
        if self.operation == "lengths":
            return sum(array.nbytes for array in arguments)
        # A request's ids for one feature stay together, so only their ends are looked up.
        ends = len(self.ads) * self.features + 1
        return arguments[1].nbytes + 2 * ends * _OFFSET_BYTES + arguments[-1].nbytes


@dataclasses.dataclass(frozen=True)
class Jagged(Case):
    """For "to_padded" and "to_jagged" of float32 rows, and "select" of ids."""

    features: int  # Only for "select".
    batch: int
    width: int  # Bags hold from 0 to this many values.
    dim: int
    dtype: str

    @property
    def chosen(self) -> tuple[int, ...]:
        """Every other feature, last first."""
        return tuple(range(self.features)[::-2])

    @functools.cached_property
    def _lengths(self) -> np.ndarray:
        features = self.features if self.operation == "select" else 1
        return _draw(0, self.width + 1, (features, self.batch))

    @functools.cached_property
    def _kept(self) -> np.ndarray:
        """The bags that reach the output."""
        features = np.array(self.chosen if self.operation == "select" else [0])
        return (features[:, None] * self.batch + np.arange(self.batch)).ravel()

    @property
    def size(self) -> int:
        """The rows or ids that are copied."""
        return int(self._lengths.ravel()[self._kept].sum())

    def arguments(self, batch: int) -> Arrays:
        offsets = _offsets(self._lengths)
        if self.operation == "select":
            return _draw(batch, 2**31, int(offsets[-1]), self.dtype), offsets
        rows = (self.size,) if self.operation == "to_padded" else (self.batch, self.width)
        return _draw(batch, 2**24, (*rows, self.dim), "float32"), offsets

    def results(self, batch: int) -> Arrays:
        values, offsets = self.arguments(batch)
        lengths = np.diff(offsets)[self._kept]
        if self.operation == "select":
            return values[_positions(offsets, self._kept)], _offsets(lengths)
        used = np.arange(self.width) < lengths[:, None]
        if self.operation == "to_jagged":
            return (values[used],)
        padded = np.zeros((*used.shape, self.dim), values.dtype)
        padded[used] = values
        return (padded,)

    def read_bytes(self) -> int:
        each = np.dtype(self.dtype).itemsize if self.operation == "select" else 4 * self.dim
        return self.size * each + (len(self._kept) + 1) * _OFFSET_BYTES
