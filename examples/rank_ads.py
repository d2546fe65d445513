"""Scores the ads of ranking requests from int4 tables, with one compilation for every batch.

A request has features of its own (the user's), and a bag of each ad feature for each of its ads.
Requests arrive one after another, but a lookup reads feature by feature, so the ids are reordered.
"""

import argparse
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_tbe as tbe

ROWS = 50_000  # Of each table.
DIM = 32
USER_FEATURES, AD_FEATURES = 4, 8
MAX_BAG = 4
MAX_REQUESTS = 8  # In a batch.
MAX_ADS = 1024  # In a batch.


class Features(NamedTuple):
    lengths: np.ndarray  # Of the bags: [features, examples] in a request, and flat in a batch.
    ids: np.ndarray  # Every bag's, in the same order.


class Request(NamedTuple):
    user: Features  # One example.
    ads: Features  # An example for each ad.


class Model(NamedTuple):
    user_tables: list[Any]
    ad_tables: list[Any]
    projection: jax.Array  # From a user's pooled rows to an ad's.


def init_model(rng: np.random.Generator, rows: int = ROWS) -> Model:
    def normal(*shape: int) -> jax.Array:
        return jnp.asarray(0.1 * rng.standard_normal(shape, np.float32))

    tables = [tbe.quantize(normal(rows, DIM), "int4") for _ in range(USER_FEATURES + AD_FEATURES)]
    projection = normal(USER_FEATURES * DIM, AD_FEATURES * DIM)
    return Model(tables[:USER_FEATURES], tables[USER_FEATURES:], projection)


def generate(rng: np.random.Generator, rows: int = ROWS) -> list[Request]:
    """A batch, with varying numbers of requests, of ads in a request, and of ids in a bag."""

    def features(count: int, examples: int) -> Features:
        lengths = rng.integers(MAX_BAG + 1, size=(count, examples), dtype=np.int32)
        return Features(lengths, rng.integers(rows, size=lengths.sum(), dtype=np.int32))

    ads = rng.integers(1, MAX_ADS // MAX_REQUESTS + 1, size=rng.integers(1, MAX_REQUESTS + 1))
    return [Request(features(USER_FEATURES, 1), features(AD_FEATURES, count)) for count in ads]


def join(parts: Sequence[Features], bags: int) -> Features:
    """The requests' features end to end, padded with empty bags to one shape."""
    lengths = np.concatenate([part.lengths.ravel() for part in parts])
    ids = np.concatenate([part.ids for part in parts])
    return Features(
        np.pad(lengths, (0, bags - len(lengths))), np.pad(ids, (0, bags * MAX_BAG - len(ids)))
    )


def reorder(features: Features, batch_offsets: jax.Array, size: int) -> tbe.Bags:
    """From [request][feature][example] order to bags of `size` examples for each feature."""
    lengths = tbe.reorder_batched_ad_lengths(
        features.lengths, batch_offsets, size, max_batch_size=size
    )
    before = jnp.cumulative_sum(features.lengths, include_initial=True)
    after = jnp.cumulative_sum(lengths, include_initial=True)
    ids = tbe.reorder_batched_ad_indices(
        before, features.ids, after, batch_offsets, size, max_batch_size=size
    )
    return tbe.Bags(ids, after, batch_size=size)


class Ranker:
    """Pads each batch to the same shapes, so that the first call's compilation serves them all."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.traces = 0
        self._compiled = jax.jit(self._score)

    def __call__(self, requests: Sequence[Request]) -> list[np.ndarray]:
        """For each request, the scores of its ads."""
        users = join([request.user for request in requests], USER_FEATURES * MAX_REQUESTS)
        ads = join([request.ads for request in requests], AD_FEATURES * MAX_ADS)
        ends = np.cumsum([request.ads.lengths.shape[1] for request in requests], dtype=np.int32)
        # The requests that fill the batch have no ads.
        batch_offsets = np.full(MAX_REQUESTS + 1, ends[-1])
        batch_offsets[: len(ends) + 1] = 0, *ends
        scores = self._compiled(self.model, users, ads, batch_offsets)
        return np.split(np.asarray(scores), ends)[:-1]

    def _score(
        self, model: Model, users: Features, ads: Features, batch_offsets: jax.Array
    ) -> jax.Array:
        self.traces += 1  # Python runs this line only while JAX traces.
        # A user is pooled once a request, however many ads it has.
        user_bags = reorder(users, jnp.arange(MAX_REQUESTS + 1), MAX_REQUESTS)
        queries = jnp.tanh(tbe.lookup(model.user_tables, user_bags) @ model.projection)
        queries = jnp.repeat(queries, jnp.diff(batch_offsets), 0, total_repeat_length=MAX_ADS)
        pooled = tbe.lookup(model.ad_tables, reorder(ads, batch_offsets, MAX_ADS))
        return jax.nn.sigmoid(jnp.sum(queries * pooled, axis=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=1000, help="default: %(default)s")
    batches = parser.parse_args().batches
    if batches < 1:
        parser.error(f"--batches: expected at least 1, got {batches}")

    rng = np.random.default_rng(0)
    rank = Ranker(init_model(rng))
    rank(generate(rng))  # Compiles, as a server would before it takes requests.
    seconds, ads = [], []
    for _ in range(batches):
        requests = generate(rng)
        start = time.perf_counter()
        scores = rank(requests)
        seconds.append(time.perf_counter() - start)
        ads.append(sum(map(len, scores)))
    tbe.check()
    median, tail = 1e3 * np.percentile(seconds, [50, 99])
    print(f"{batches:,} batches of {min(ads):,} to {max(ads):,} ads, compilations: {rank.traces}")
    print(f"latency with padding: median {median:.3f} ms, 99th percentile {tail:.3f} ms")


if __name__ == "__main__":
    main()
