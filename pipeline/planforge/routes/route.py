"""A route: a value for every knob."""

from collections.abc import Iterator, Mapping


class Route(Mapping[str, str]):
    """Holds only the values that differ from their defaults, so equal builds compare equal.

    `Space.route` makes them. The empty route is the default route.
    """

    def __init__(self, changes: Mapping[str, str] | None = None) -> None:
        self._changes = dict(sorted((changes or {}).items()))

    def __getitem__(self, name: str) -> str:
        return self._changes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._changes)

    def __len__(self) -> int:
        return len(self._changes)

    def __hash__(self) -> int:
        return hash(tuple(self._changes.items()))

    def __repr__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self._changes.items()) or "default"
