"""The sizes of a model's inputs, as a few numbers that can be varied."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

from planforge.io.frames import Arrays
from planforge.shapes.signature import Shape

Point = tuple[int, ...]  # a size for each dimension


@dataclass(frozen=True)
class Slot:
    """An axis of an input, or one of the values of a shape tensor."""

    input: str
    index: int
    is_value: bool = False


Sizes = dict[Slot, int]


def sizes_of(shapes: Mapping[str, Shape], values: Mapping[str, Shape]) -> Sizes:
    return {
        Slot(name, index, is_value): size
        for is_value, group in ((False, shapes), (True, values))
        for name, sizes in group.items()
        for index, size in enumerate(sizes)
    }


def sizes_in(feed: Arrays, shape_tensors: Collection[str]) -> Sizes:
    values = {name: tuple(feed[name].reshape(-1).tolist()) for name in shape_tensors}
    return sizes_of({name: array.shape for name, array in feed.items()}, values)


class Dimensions:
    """Slots that are equal in every sample, and of one `kind`, move together as a dimension.

    A slot whose kind is None is fixed.
    """

    def __init__(self, seen: Sequence[Sizes], kind: Callable[[Slot], Hashable | None]) -> None:
        groups: dict[Hashable, list[Slot]] = {}
        for slot in seen[0]:
            if (own := kind(slot)) is not None:
                groups.setdefault((own, *(sizes[slot] for sizes in seen)), []).append(slot)
        self._first = seen[0]
        self.slots = list(groups.values())
        self.seen = [self.point(sizes) for sizes in seen]

    def point(self, sizes: Sizes) -> Point:
        return tuple(sizes[slots[0]] for slots in self.slots)

    def sizes(self, point: Point) -> Sizes:
        moved = zip(self.slots, point, strict=True)
        return self._first | {slot: size for slots, size in moved for slot in slots}


def shapes_and_values(sizes: Sizes) -> tuple[dict[str, Shape], dict[str, Shape]]:
    """The inverse of `sizes_of`, less the shapes of scalars."""
    shapes: dict[str, Shape] = {}
    values: dict[str, Shape] = {}
    for slot, size in sizes.items():
        group = values if slot.is_value else shapes
        group[slot.input] = (*group.get(slot.input, ()), size)
    return shapes, values
