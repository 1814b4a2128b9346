"""A knob: one thing about a build that a search may change."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from planforge.errors import ConfigError, choices

Layer = Literal["graph", "builder", "compiler", "runtime"]
Written = bool | int | float | str  # a knob value as a YAML reader delivers it

ON_OFF = ("on", "off")


@dataclass(frozen=True)
class Offer:
    """The values of a knob that each ready-made space searches."""

    quick: tuple[str, ...] = ()
    thorough: tuple[str, ...] = ()  # if it has more
    first: str | None = None  # the value that is usually best
    when: dict[str, tuple[str, ...]] = field(default_factory=dict)


FIRST_GUESS, QUICK, THOROUGH = Offer(ON_OFF, first="on"), Offer(ON_OFF), Offer(thorough=ON_OFF)


@dataclass(frozen=True)
class Knob:
    name: str
    layer: Layer
    default: str
    values: tuple[str, ...]  # empty for an open knob
    help: str
    needs: tuple[str, ...] = ()  # model traits, without any of which the knob cannot matter
    ruled_out_by: tuple[str, ...] = ()  # model traits that allow only the default
    unavailable: str = ""  # why this runtime allows only the default
    offer: Offer = field(default_factory=Offer)
    is_integer: bool = False  # an open compiler knob that the database gives such a type

    def read(self, key: str, written: Written) -> str:
        """The canonical text of a value. YAML 1.1 turns `on` and `off` into booleans."""
        text = str(written)
        if isinstance(written, bool):
            text = ON_OFF[not written]
            if text not in self.values and str(written).lower() in self.values:
                text = str(written).lower()
        if self.values and text not in self.values:
            problem = f"knob {self.name} has no value {text!r}."
            raise ConfigError(key, text, problem, choices(text, self.values))
        if not self.values and self.layer == "compiler":
            if text.split() != [text]:
                raise ConfigError(key, text, "a value is one word.", "remove the spaces.")
            if self.lacks_a_number(text):
                problem = f"knob {self.name} takes a whole number."
                raise ConfigError(key, text, problem, f"write one, such as {self.default}.")
        elif not self.values and text != self.default and not (text.isascii() and text.isdigit()):
            problem = f"knob {self.name} takes a whole number."
            raise ConfigError(key, text, problem, f"write a number, or {self.default}.")
        return text

    def lacks_a_number(self, text: str) -> bool:
        return self.is_integer and text != self.default and not re.fullmatch(r"-?[0-9]+", text)

    def obstacle(self, traits: Collection[str]) -> str:
        """Why only the default can be used with this runtime and model, or an empty string."""
        found = [trait.replace("_", " ") for trait in self.ruled_out_by if trait in traits]
        return self.unavailable or (f"the model has {' and '.join(found)}" if found else "")

    def matters(self, traits: Collection[str]) -> bool:
        return not self.needs or any(trait in traits for trait in self.needs)


def choice(name: str, values: str, text: str, offer: Offer | None = None, needs: str = "") -> Knob:
    """A builder knob whose default is the first of `values`."""
    listed, traits = tuple(values.split()), tuple(needs.split())
    return Knob(name, "builder", listed[0], listed, text, traits, offer=offer or Offer())


def with_defaults(knobs: Iterable[Knob], values: Mapping[str, str]) -> dict[str, str]:
    return {knob.name: knob.default for knob in knobs} | dict(values)
