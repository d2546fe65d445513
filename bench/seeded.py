"""Serving tables that every process makes from a seed, with no quantizer and without JAX."""

import dataclasses
import functools
from typing import NamedTuple

import ml_dtypes
import numpy as np

INTEGERS = {"int8": 8, "int4": 4, "int2": 2}
QUANTIZED = INTEGERS | {"fp8": 8}
FLOATS = {"float32": 32, "float16": 16, "bfloat16": 16}
BITS = QUANTIZED | FLOATS
_BLOCK_ROWS = 4093  # A prime, so that a row found with a wrong stride is a different row.


class Block(NamedTuple):
    codes: np.ndarray  # Packed uint8 for integers; otherwise the elements, in their own dtype.
    scale: np.ndarray  # float16 [rows, 1], which every library holds exactly.
    bias: np.ndarray


@dataclasses.dataclass(frozen=True)
class Table:
    """One small block of random rows, copied over and over to fill the table's memory."""

    format: str
    rows: int
    dim: int
    seed: int = 0

    @property
    def bits(self) -> int:
        return BITS[self.format]

    @property
    def code_bytes(self) -> int:
        return (self.dim * self.bits + 7) // 8

    @property
    def row_bytes(self) -> int:
        """Codes and header, with no padding."""
        return self.code_bytes + {"int8": 8, "int4": 4, "int2": 4, "fp8": 4}.get(self.format, 0)

    @property
    def block(self) -> Block:
        return _block(self)

    def header(self) -> np.ndarray:
        """The bytes that follow the block's codes, in torch's rows and in ours."""
        _, scale, bias = self.block
        fields = np.hstack([scale] if self.format == "fp8" else [scale, bias])
        return fields.astype(np.float32 if self.bits == 8 else np.float16).view(np.uint8)

    def tile(self, *columns: np.ndarray) -> np.ndarray:
        """The block's `columns` side by side, for every row of the table."""
        block = np.hstack(columns)
        return np.tile(block, (-(-self.rows // len(block)), 1))[: self.rows]

    def decode(self, ids: np.ndarray) -> np.ndarray:
        """The float64 rows that `ids` stand for."""
        codes, scale, bias = (part[ids % _BLOCK_ROWS] for part in self.block)
        if self.format in INTEGERS:
            byte, shift = np.divmod(np.arange(self.dim) * self.bits, 8)
            codes = (codes[:, byte] >> shift.astype(np.uint8)) & (2**self.bits - 1)
        return codes.astype(np.float64) * scale + bias

    def floats(self) -> np.ndarray:
        """A float32 table of this shape, to quantize."""
        values = np.random.default_rng(self.seed).random((self.rows, self.dim), np.float32)
        return np.subtract(values, 0.5, out=values)


@functools.lru_cache(1)
def _block(table: Table) -> Block:
    rng, rows = np.random.default_rng([3, table.seed]), min(table.rows, _BLOCK_ROWS)
    if table.format in INTEGERS:
        codes = rng.integers(256, size=(rows, table.code_bytes), dtype=np.uint8)
        codes[:, -1] >>= -table.dim * table.bits % 8  # Bits past the last element are zero.
        scale = rng.uniform(1, 2, (rows, 1)) / (2**table.bits - 1)
        bias = rng.uniform(-1, -0.5, (rows, 1))
    else:  # FBGEMM's fp8 rows have no scale, and stop at 240.
        limit, dtype = (240, ml_dtypes.float8_e4m3fn) if table.bits == 8 else (1, table.format)
        codes = rng.uniform(-limit, limit, (rows, table.dim)).astype(dtype)
        scale, bias = np.ones((rows, 1)), np.zeros((rows, 1))
    return Block(codes, scale.astype(np.float16), bias.astype(np.float16))


def checksums(rows: np.ndarray) -> np.ndarray:
    """A number for each row of bytes, which changes with any one of them."""
    return np.einsum("ij,j->i", rows, np.random.default_rng(4).integers(1, 1 << 24, rows.shape[1]))
