"""How library code reaches a user's file."""

from collections.abc import Callable
from pathlib import Path

# Takes a path as the config spells it and returns where the file is. In a stage it also checks
# that the content is the one that the stage is cached under.
Locate = Callable[[str], Path]
