"""Tuned, validated inference engines. The names in `__all__` are the whole Python API."""

from typing import TYPE_CHECKING, Any

from planforge.errors import PlanforgeError
from planforge.version import __version__

if TYPE_CHECKING:
    from planforge.runtime.engine import Engine, load

__all__ = ["Engine", "PlanforgeError", "__version__", "load"]


def __getattr__(name: str) -> Any:
    """The loader is imported on first use, so that a command handles Ctrl-C from its start."""
    if name not in __all__:
        raise AttributeError(f"module 'planforge' has no attribute {name!r}")
    from planforge.runtime import engine

    return getattr(engine, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
