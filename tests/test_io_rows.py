"""FBGEMM's and torch's row layouts, against bytes and a decoder that are written out here."""

import jax.numpy as jnp
import numpy as np
import pytest

import jax_tbe as tbe
from jax_tbe import io

pytestmark = pytest.mark.host_only

BITS = {"int8": 8, "int4": 4, "int2": 2}
SHAPES = [
    ("int8", 1),
    ("int8", 7),
    ("int8", 16),
    ("int4", 2),
    ("int4", 10),
    ("int2", 4),
    ("int2", 36),
]


def raw(values, dtype):
    return np.ascontiguousarray(values, dtype).view(np.uint8)


def padded(rows, alignment, fill=0):
    return np.pad(rows, [(0, 0), (0, -rows.shape[1] % alignment)], constant_values=fill)


def parts(format, dim, rows=6):
    """Random code bytes, and (scale, bias) pairs of either sign that float16 holds."""
    rng = np.random.default_rng(dim)
    codes = rng.integers(0, 256, (rows, dim * BITS[format] // 8), np.uint8)
    return codes, rng.normal(size=(rows, 2)).astype(np.float16).astype(np.float32)


def tbe_rows(codes, header):
    return np.hstack([raw(header, "<f2"), codes])


def fused_rows(codes, header, format):
    return np.hstack([codes, raw(header, "<f4" if format == "int8" else "<f2")])


def decode(codes, header, format):
    bits = BITS[format]
    digits = np.unpackbits(codes, axis=1, bitorder="little").reshape(len(codes), -1, bits)
    return (digits @ 2.0 ** np.arange(bits)) * header[:, :1] + header[:, 1:]


def assert_bytes(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_worked_example():
    table = tbe.quantize(np.float32([[0, 2.5, 3.5, 15]]), "int4")
    assert io.to_fused_rows(table).tobytes().hex(" ") == "20 f4 00 3c 00 00"
    assert io.to_tbe_rows(table).tobytes().hex(" ") == "00 3c 00 00 20 f4"
    table = io.from_tbe_rows(bytes.fromhex("00 3c 00 00 20 f4"), "int4", 4, row_alignment=1)
    assert tbe.dequantize(table).tolist() == [[0, 2, 4, 15]]


@pytest.mark.parametrize(("format", "dim"), SHAPES)
def test_imported_rows_decode(format, dim):
    codes, header = parts(format, dim)
    for table in (
        io.from_tbe_rows(tbe_rows(codes, header), format, dim),
        io.from_fused_rows(fused_rows(codes, header, format), format),
    ):
        np.testing.assert_allclose(tbe.dequantize(table), decode(codes, header, format), 1e-6, 1e-6)


@pytest.mark.parametrize("rows", [0, 1, 6])
@pytest.mark.parametrize(("format", "dim"), SHAPES)
def test_layouts_convert_exactly(format, dim, rows):
    codes, header = parts(format, dim, rows)
    fused = fused_rows(codes, header, format)
    table = io.from_fused_rows(fused, format)
    assert (table.format, table.shape, table.half_scales) == (format, (rows, dim), False)
    assert_bytes(io.to_fused_rows(table), fused)
    for alignment in 1, 7, 16, 128:
        exported = io.to_tbe_rows(table, row_alignment=alignment)
        assert_bytes(exported, padded(tbe_rows(codes, header), alignment))
        dirty = padded(tbe_rows(codes, header), alignment, 0xFF)
        for data, given in [
            (dirty, alignment if alignment == 7 else None),
            (dirty.ravel(), alignment),
            (np.asfortranarray(dirty), alignment),
            (jnp.asarray(dirty), alignment),
        ]:
            back = io.from_tbe_rows(data, format, dim, row_alignment=given)
            assert back.half_scales == (format == "int8")
            assert_bytes(np.asarray(back.data), np.asarray(table.data))


def test_fused_int8_keeps_float32_and_drops_cuda_padding():
    codes, header = parts("int8", 5)
    header /= 3
    table = io.from_fused_rows(fused_rows(padded(codes, 4, 0xFF), header, "int8"), "int8", 5)
    assert_bytes(io.to_fused_rows(table), fused_rows(codes, header, "int8"))
    assert not np.asarray(table.data)[:, 5:8].any()


def test_half_scales_export_even_after_an_update():
    values = np.random.default_rng(0).normal(size=(6, 7)).astype(np.float32)
    with pytest.raises(ValueError, match="half_scales=True"):
        io.to_tbe_rows(tbe.quantize(values, "int8"))
    table = io.from_tbe_rows(
        io.to_tbe_rows(tbe.quantize(values, "int8", half_scales=True)), "int8", 7
    )
    values[2] *= 1.3
    rows = io.to_tbe_rows(tbe.update_rows(table, [2], values[2:3]))
    np.testing.assert_allclose(
        decode(rows[:, 4:], rows[:, :4].view("<f2"), "int8"), values, atol=0.02
    )


@pytest.mark.parametrize(
    ("column", "value", "shown"),
    [(0, 0.1, "scale 0.1"), (0, 1e-9, "scale 1e-09"), (1, -7e4, "bias -70000.0")],
)
def test_tbe_int8_refuses_to_round(column, value, shown):
    codes, header = parts("int8", 4)
    header[3:, column] = value
    table = io.from_fused_rows(fused_rows(codes, header, "int8"), "int8")
    with pytest.raises(ValueError, match=rf"{shown} in row 3.*quantize\(..., half_scales=True\)"):
        io.to_tbe_rows(table)


@pytest.mark.parametrize("format", BITS)
@pytest.mark.parametrize(("column", "field", "value"), [(0, "scale", np.nan), (1, "bias", -np.inf)])
def test_headers_must_be_finite(format, column, field, value):
    codes, header = parts(format, 16)
    header[4, column] = value
    message = f"expected a finite {field}, got {value} in row 4"
    with pytest.raises(ValueError, match=f"data: {message}"):
        io.from_tbe_rows(tbe_rows(codes, header), format, 16)
    with pytest.raises(ValueError, match=f"data: {message}"):
        io.from_fused_rows(fused_rows(codes, header, format), format)
    for export in io.to_tbe_rows, io.to_fused_rows:
        with pytest.raises(ValueError, match=f"table: {message}"):
            export(tbe.QuantizedTable(fused_rows(codes, header, format), format, 16))


def test_every_fp8_code():
    codes = np.arange(256, dtype=np.uint8).reshape(2, 128)[:, :127]
    table = io.from_tbe_rows(padded(codes, 16, 0xFF), "fp8", 127)
    assert_bytes(io.to_tbe_rows(table), codes)
    exponent, mantissa = (codes >> 3 & 15).astype(int), (codes & 7) / 8
    size = np.where(exponent, (1 + mantissa) * 2.0 ** (exponent - 7), mantissa * 2.0**-6)
    np.testing.assert_array_equal(tbe.dequantize(table), size * [[1], [-1]])


@pytest.mark.parametrize("code", [0x7F, 0xFF])
def test_fp8_codes_that_differ_are_refused(code):
    codes = np.zeros((3, 4), np.uint8)
    codes[2, 1] = code
    with pytest.raises(ValueError, match=f"data: .* got {code:#x} in row 2, column 1"):
        io.from_tbe_rows(codes, "fp8", 4)
    table = tbe.QuantizedTable(np.hstack([codes, raw([[1]] * 3, "<f4")]), "fp8", 4)
    with pytest.raises(ValueError, match=f"table: .* got {code:#x} in row 2, column 1"):
        io.to_tbe_rows(table)


@pytest.mark.parametrize("rows", [0, 4])
@pytest.mark.parametrize("alignment", [1, 5, 16])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_float_rows(dtype, alignment, rows):
    values = np.random.default_rng(0).normal(size=(3, rows)).astype(dtype).T
    data = io.to_tbe_rows(values, row_alignment=alignment)
    assert_bytes(data, padded(raw(values, dtype), alignment))
    back = io.from_tbe_rows(data.ravel(), dtype, 3, row_alignment=alignment)
    data[:] = 0  # The table is a copy.
    np.testing.assert_array_equal(np.asarray(back), values, strict=True)


def zeros(*shape):
    return np.zeros(shape, np.uint8)


def blank(format, dim, width=8):
    return tbe.QuantizedTable(zeros(2, width), format, dim)


def pruned():
    return tbe.PrunedTable.from_rows(blank("int4", 8), [1, 3], 5)


REFUSALS = {
    "data: expected uint8, got float64": lambda: io.from_tbe_rows(np.ones((2, 8)), "int8", 4),
    "format: expected one of .* got 'INT8'": lambda: io.from_tbe_rows(zeros(2, 8), "INT8", 4),
    "format: expected one of .* got 'fp8'": lambda: io.from_fused_rows(zeros(2, 12), "fp8"),
    "dim: expected 1 to": lambda: io.from_tbe_rows(zeros(2, 8), "int8", 0),
    "dim: .* multiple of 2, .* got 7": lambda: io.from_tbe_rows(zeros(2, 8), "int4", 7),
    "dim: .* multiple of 4, .* got 6": lambda: io.from_fused_rows(zeros(2, 6), "int2", 6),
    "rows of 12 bytes .* got uint8.2, 8": lambda: io.from_tbe_rows(zeros(2, 8), "int8", 8),
    "rows of 12 bytes .* got uint8.2, 20": lambda: io.from_tbe_rows(zeros(2, 20), "int4", 16),
    "pass row_alignment.* got uint8.16": lambda: io.from_tbe_rows(zeros(16), "int8", 4),
    "16 bytes .* got uint8.24": lambda: io.from_tbe_rows(zeros(24), "int8", 4, row_alignment=16),
    "8 bytes .* got uint8.2, 16": lambda: io.from_tbe_rows(
        zeros(2, 16), "int8", 4, row_alignment=1
    ),
    "row_alignment: expected 1 to": lambda: io.to_tbe_rows(blank("int4", 8), row_alignment=0),
    "more than 8.* got uint8.2, 8": lambda: io.from_fused_rows(zeros(2, 8), "int8"),
    "more than 4.* got uint8.12": lambda: io.from_fused_rows(zeros(12), "int4"),
    "rows of 13 or 16 bytes": lambda: io.from_fused_rows(zeros(2, 14), "int8", 5),
    "rows of 7 bytes": lambda: io.from_fused_rows(zeros(2, 8), "int4", 6),
    "table: .* multiple of 2, .* got 3": lambda: io.to_tbe_rows(blank("int4", 3)),
    "table: .* multiple of 4, .* got 6": lambda: io.to_fused_rows(blank("int2", 6)),
    "table: expected scales of 1.* got 0.0 in row 0": lambda: io.to_tbe_rows(blank("fp8", 4)),
    "table: .* as fused rows hold, got fp8": lambda: io.to_fused_rows(blank("fp8", 4)),
    "table: .* got a PrunedTable": lambda: io.to_tbe_rows(pruned()),
    "Export table.rows": lambda: io.to_fused_rows(pruned()),
    "table: .* got bfloat16": lambda: io.to_tbe_rows(np.ones((2, 4), jnp.bfloat16)),
    "table: .* got float64": lambda: io.to_tbe_rows(np.ones((2, 4))),
    "table: .* got float32.4": lambda: io.to_tbe_rows(np.ones(4, np.float32)),
    "table: expected a QuantizedTable, got": lambda: io.to_fused_rows(np.ones((2, 4), np.float32)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSALS[message]()
