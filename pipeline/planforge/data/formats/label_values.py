"""A label means the same whether a file holds it as text or as a number."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from planforge.data.sample import Row
from planforge.errors import ConfigError, PlanforgeError, choices

# What programs write where a number is missing or could not be computed.
_NO_NUMBER = re.compile(r"(?i)[+-]?(nan|inf|infinity)|n/?a|null|-|#(n/a|[a-z/0]+[!?])")


def number(label: Any) -> int | float | None:
    """The number that `label` is or spells."""
    if not isinstance(label, str):
        return label if isinstance(label, (int, float)) else None
    text = unicodedata.normalize("NFKC", label).strip()  # full-width digits
    if re.fullmatch(r"[+-]?[0-9]{1,18}([.,]0{1,2})?", text):
        return int(re.split("[.,]", text)[0])
    if re.fullmatch(r"[+-]?([0-9]*\.[0-9]+|[0-9]+([.,][0-9]*)?[eE][+-][0-9]{1,2})", text):
        value = float(text.replace(",", "."))
        return int(value) if value.is_integer() else value
    return None


class LabelValues:
    def __init__(self, classes: Sequence[str], all_labels: Callable[[], Iterable[Any]]) -> None:
        self._classes = classes
        self._gap: Row | None = None
        self._has_numbers = False
        places = list(enumerate(classes))[::-1]
        self._exact = {name: place for place, name in places}
        self._folded = {_folded(name): place for place, name in places}
        self._numerals = {n: place for place, name in places if (n := number(name)) is not None}
        # With the classes 1, 2 and 3, the label 1 is a name, unless a 0 shows that none is.
        self._are_places = False
        if any(name != place for name, place in self._numerals.items()):
            seen = {number(label) for label in all_labels()}
            if odd := seen - {None, *self._numerals}:
                self._are_places = True
                if not seen <= {*range(len(classes))}:
                    problem = (
                        f"the label {odd.pop()} is not in the list, and not all are places in it."
                    )
                    fix = "make every label a name in the list, or every label a place in it."
                    raise ConfigError("data.classes", classes[:8], problem, fix)

    def of(self, row: Row) -> Any:
        """Class names and numbers in text become numbers."""
        value = self._value(row)
        if isinstance(value, (str, float)) and _NO_NUMBER.fullmatch(str(value)):
            self._gap = self._gap or row
        self._has_numbers |= isinstance(value, (int, float))
        if self._gap and self._has_numbers:  # among names, "NA" is a name
            raise PlanforgeError(
                f"{self._gap.origin} has the label {self._gap.label!r} where a number is needed. "
                "Mend or remove the sample."
            )
        return value

    def _value(self, row: Row) -> Any:
        value = number(row.label)
        text = row.label.strip() if isinstance(row.label, str) else None
        if text in self._exact and not self._are_places:
            return self._exact[text]
        if value is not None:
            return value if self._are_places else self._numerals.get(value, value)
        if text is None:
            return row.label
        if text and self._classes:
            if _folded(text) in self._folded:
                return self._folded[_folded(text)]
            problem = f"{row.origin} has the label {text!r}, which is not in the list."
            fix = choices(text, self._classes)
            raise ConfigError("data.classes", self._classes[:8], problem, fix)
        return text or None


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
