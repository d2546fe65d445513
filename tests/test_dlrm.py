"""examples/dlrm.py, and its reader of Criteo files."""

import gzip
import re

import numpy as np
import pytest

from tests import cases

pytest.importorskip("pyarrow")
criteo = pytest.importorskip("examples.criteo")

pytestmark = pytest.mark.host_only

NAMES = ["label", *criteo.COUNTS, *criteo.CATEGORIES]
ROWS = [
    ["1", "3", "", "-1", *["1382"] * 10, "68fd1e64", "", *["0000000a"] * 23, ""],
    ["0", *["0"] * 13, *["ffffffff"] * 26],
]
TEXT = "".join("\t".join(row) + "\n" for row in ROWS)
HEADER = "\t".join(NAMES) + "\n"


def read(folder, text, encoding="utf-8", limit=None):
    (folder / "day").write_bytes(text.encode(encoding))
    return criteo.read(folder / "day", 101, limit)


def assert_is_the_sample(data):
    assert data.clicked.tolist() == [1, 0]
    np.testing.assert_allclose(np.expm1(data.counts), [[3, 0, 0, *[1382] * 10], [0] * 13], 1e-5)
    assert data.ids.tolist() == [[1 + 0x68FD1E64 % 100, 0, *[11] * 23, 0], [96] * 26]


@pytest.mark.parametrize(
    "resave",
    [
        str,
        str.upper,
        lambda text: "\t".join(map(str, range(40))) + "\n" + text,
        lambda text: text.replace("\t", ", ").replace("1382", "1382.0"),
        lambda text: text.replace("\t", ";").replace("1382", "1382,00"),
        lambda text: re.sub("[^\t\n]+", r'"\g<0>"', text).replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\t\n\n\t\t\n"),
        lambda text: "\ufeffClicks, 2014\n\n" + HEADER + text.rstrip("\n"),
        lambda text: "".join("\t".join(row[::-1]) + "\n" for row in [NAMES, *ROWS]),
    ],
)
def test_files_as_people_save_them(tmp_path, resave):
    assert_is_the_sample(read(tmp_path, resave(TEXT)))


def test_gzip_blocks_and_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(criteo, "_LINES_AT_ONCE", 1)
    (tmp_path / "day.gz").write_bytes(gzip.compress((TEXT.replace("\n", "\n\n") + "bad").encode()))
    assert_is_the_sample(criteo.read(tmp_path / "day.gz", 101, limit=2))
    with pytest.raises(criteo.DataError, match="line 5: expected 40 fields, got 1"):
        criteo.read(tmp_path / "day.gz", 101)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected UTF-8 lines of a label"),
        (HEADER, "expected UTF-8 lines of a label"),
        (TEXT[2:], "line 1: expected 40 fields, got 39"),
        (TEXT + TEXT.replace("\n", "\tx\n"), "line 3: expected 40 fields, got 41"),
        (HEADER + "2" + TEXT[1:], "line 2: expected 0 or 1 for label, got '2'"),
        (TEXT.replace("1382", "1.382"), "expected a whole number or nothing for I4, got '1.382'"),
        (TEXT.replace("68fd1e64", "6.8E+65"), "up to 8 hexadecimal digits for C1"),
    ],
)
def test_errors_name_the_cause(tmp_path, text, message):
    with pytest.raises(criteo.DataError, match=message):
        read(tmp_path, text)


@pytest.mark.subprocess
def test_the_example_learns_and_resumes_with_the_same_bits(tmp_path, monkeypatch):
    # On a GPU, XLA's own kernels for the dense layers may differ between processes otherwise.
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=true --xla_gpu_autotune_level=0")
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    checkpoints = pytest.importorskip("jax_tbe.checkpoint").Checkpoints(tmp_path)
    flags = "--rows=100", "--examples=20000", "--batch=128", "--every=100"
    first = cases.run_python("examples/dlrm.py", *flags, "--checkpoints", tmp_path).stdout
    assert float(first.split()[-1]) > 0.8
    assert checkpoints.steps() == [100, 141]
    expected = checkpoints.restore()
    checkpoints.delete(141)
    second = cases.run_python("examples/dlrm.py", *flags, "--checkpoints", tmp_path).stdout
    assert "resuming after step 100" in second
    for name, array in checkpoints.restore().items():
        cases.assert_same_bits(array, expected[name])
