"""Key-value engines for rows of float32 weights and one number of optimizer state.

Each takes rows in the form that suits it, and syncs only when told to.
"""

import abc
from collections.abc import Callable
from typing import Any

import numpy as np

from bench.harness import OURS

DIM = 128


class Engine(abc.ABC):
    def pack(self, rows: np.ndarray) -> list[np.ndarray]:
        """`[count, DIM + 1]` rows, in the arrays that `put` takes and `get` returns."""
        return [rows]

    @abc.abstractmethod
    def put(self, keys: np.ndarray, block: list[np.ndarray]) -> None: ...

    @abc.abstractmethod
    def get(self, keys: np.ndarray) -> list[np.ndarray]: ...

    @abc.abstractmethod
    def sync(self) -> None: ...

    @abc.abstractmethod
    def close(self) -> None: ...


class _Ours(Engine):
    """`read` and `write` pass the cache by, so every row goes to and from the files."""

    def __init__(self, directory: str) -> None:
        import jax_tbe as tbe

        optimizer = tbe.optim.rowwise_adagrad(0.1)
        self._store = tbe.ssd.Store(directory, [tbe.ssd.Table(DIM)], optimizer=optimizer)
        self._store.commit()  # Starts JAX.

    def pack(self, rows: np.ndarray) -> list[np.ndarray]:
        return [rows[:, :DIM].copy(), rows[:, DIM].copy()]

    def put(self, keys: np.ndarray, block: list[np.ndarray]) -> None:
        self._store.write(keys, block[0], {"sum_of_squares": block[1]})

    def get(self, keys: np.ndarray) -> list[np.ndarray]:
        rows = self._store.read(keys)
        return [rows.weights, rows.state["sum_of_squares"]]

    def sync(self) -> None:
        self._store.commit()

    def close(self) -> None:
        self._store.close()


def _strings(array: np.ndarray) -> list[bytes]:
    return array.view(f"V{array.nbytes // len(array)}").ravel().tolist()


def _rows(values: list[bytes]) -> list[np.ndarray]:
    return [np.frombuffer(bytearray().join(values), np.float32).reshape(-1, DIM + 1)]


class _RocksDb(Engine):
    """No log and no compression; Bloom filters, large memory tables and batched calls."""

    def __init__(self, directory: str) -> None:
        import rocksdict

        self._module = rocksdict
        table = rocksdict.BlockBasedOptions()
        table.set_bloom_filter(10, False)
        table.set_block_cache(rocksdict.Cache(64 << 20))
        options = rocksdict.Options(raw_mode=True)
        options.create_if_missing(True)
        options.set_block_based_table_factory(table)
        options.set_compression_type(rocksdict.DBCompressionType.none())
        options.set_write_buffer_size(256 << 20)
        options.set_max_bytes_for_level_base(1 << 30)
        options.set_max_write_buffer_number(4)
        options.increase_parallelism(2)
        self._write = rocksdict.WriteOptions()
        self._write.disable_wal = True
        self._db = rocksdict.Rdict(directory, options)

    def put(self, keys: np.ndarray, block: list[np.ndarray]) -> None:
        order = np.argsort(keys)
        batch = self._module.WriteBatch(raw_mode=True)
        pairs = zip(_strings(keys[order].byteswap()), _strings(block[0][order]), strict=True)
        for key, value in pairs:
            batch.put(key, value)
        self._db.write(batch, self._write)

    def get(self, keys: np.ndarray) -> list[np.ndarray]:
        return _rows(self._db.get(_strings(keys.byteswap())))

    def sync(self) -> None:
        self._db.flush(True)

    def close(self) -> None:
        self._db.close()


class _Lmdb(Engine):
    """A writable map, integer keys, sorted batches and no read-ahead."""

    def __init__(self, directory: str) -> None:
        import lmdb

        self._environment = lmdb.open(
            directory, 1 << 36, sync=False, writemap=True, readahead=False, max_dbs=1
        )
        self._db = self._environment.open_db(b"rows", integerkey=True)

    def put(self, keys: np.ndarray, block: list[np.ndarray]) -> None:
        order = np.argsort(keys)
        with self._environment.begin(self._db, write=True) as transaction:
            pairs = zip(_strings(keys[order]), _strings(block[0][order]), strict=True)
            transaction.cursor().putmulti(pairs)

    def get(self, keys: np.ndarray) -> list[np.ndarray]:
        with self._environment.begin(self._db) as transaction:
            get: Any = transaction.get
            return _rows(list(map(get, _strings(keys))))

    def sync(self) -> None:
        self._environment.sync(True)

    def close(self) -> None:
        self._environment.close()


ENGINES: dict[str, Callable[[str], Engine]] = {OURS: _Ours, "rocksdb": _RocksDb, "lmdb": _Lmdb}
