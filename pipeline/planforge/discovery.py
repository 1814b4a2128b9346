"""Finding the parts that a package's modules declare, so that a new one needs no list."""

import importlib
import pkgutil
from collections.abc import Iterator
from typing import Any


def defined_in(package: str, base: type) -> Iterator[Any]:
    """Each public subclass of `base` that a module of `package` defines."""
    for found in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        for name, member in list(vars(importlib.import_module(found.name)).items()):
            is_own = getattr(member, "__module__", None) == found.name and not name.startswith("_")
            if is_own and isinstance(member, type) and base in member.__mro__[1:]:
                yield member
