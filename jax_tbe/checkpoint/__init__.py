"""Checkpoints through Orbax. `import jax_tbe` does not import this, or Orbax."""

from jax_tbe.checkpoint._checkpoints import Checkpoints

__all__ = ["Checkpoints"]
