"""Errors that a user can act on. Anything else that is raised is a bug in planforge."""

import difflib
from collections.abc import Iterable


class PlanforgeError(Exception):
    """Any failure that a user can mend. Its message names the cause and the fix."""


class ConfigError(PlanforgeError):
    def __init__(self, key: str, value: object, problem: str, fix: str) -> None:
        super().__init__(f"{key} = {value!r}: {problem}\nFix: {fix}")
        self.key = key


def choices(wrong: object, valid: Iterable[str]) -> str:
    """The fix for a name that is not among the valid ones."""
    names = sorted(valid)
    if not names:
        return "remove it."
    close = difflib.get_close_matches(str(wrong), names, n=1)
    listed = ", ".join(names[:40]) + (", ..." if len(names) > 40 else "")
    return (f"did you mean {close[0]}? Use" if close else "use") + f" one of: {listed}."
