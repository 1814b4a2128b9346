"""Tuned, validated inference engines. The names in `__all__` are the whole Python API."""

from planforge.errors import PlanforgeError
from planforge.runtime.engine import Engine, load
from planforge.version import __version__

__all__ = ["Engine", "PlanforgeError", "__version__", "load"]
