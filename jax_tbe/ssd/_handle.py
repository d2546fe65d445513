"""What `Store` and `ShardedStore` share as handles on a directory."""

import abc
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from jax_tbe import _checks


class Handle(abc.ABC):
    """The end of `with` commits, unless it comes by an exception, and always closes."""

    @abc.abstractmethod
    def close(self, *, commit: bool = True) -> None:
        """Stays open if its commit fails, and does nothing once closed."""

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            self.close(commit=kind is None)
        finally:
            self.close(commit=False)


def checked_path(name: str, path: Any) -> Path:
    return Path(_checks.path(name, path)).expanduser().resolve()


def refuse_under_jit(owner: str) -> None:
    if _checks.is_compiling():
        raise TypeError(
            f"of a {owner}'s calls, only lookup, sparse_vjp and apply work under jit. This one "
            "would run once, while the function is traced: call it outside"
        )
