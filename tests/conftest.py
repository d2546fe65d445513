import contextlib

import jax
import pytest

import jax_tbe as tbe

# The library must work for users who run with JAX's strictest settings.
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture(autouse=True)
def no_fault_goes_unseen():
    with contextlib.suppress(tbe.BadValueError):
        tbe.check()
    yield
    tbe.check()
