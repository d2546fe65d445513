"""docs/api.md says what the docstrings do, and so every public name has one."""

import runpy
from pathlib import Path

import pytest

import jax_tbe
from tests import cases

pytestmark = pytest.mark.host_only


def test_the_reference_is_current():
    page = runpy.run_path(str(cases.ROOT / "docs" / "make_api.py"))["page"]
    current = page(Path(jax_tbe.__file__).parents[1])
    assert (cases.ROOT / "docs" / "api.md").read_text("utf-8") == current, (
        "run `python docs/make_api.py`"
    )
