"""The range to propose for each size: what users will send, as far as the model accepts it."""

import bisect
import contextlib
import math
import statistics
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from planforge.data.batches import resizing
from planforge.data.batches.layout import Layout
from planforge.data.sample import Sample
from planforge.errors import PlanforgeError
from planforge.graph.reference import Reference
from planforge.processing.description import Preparation
from planforge.shapes import ties
from planforge.shapes.dimensions import Dimensions, Point, Sizes, Slot, sizes_in
from planforge.shapes.signature import Signature, TensorSpec


class Proposed(NamedTuple):
    min: int
    opt: int
    max: int
    why: str


BATCH_GUESS = "a guess: set your batch sizes"
_BATCH = Proposed(1, 8, 32, BATCH_GUESS)
# What the largest batch may hold, so that validating it takes seconds and not hours.
_MOST_TOKENS, _MOST_PIXEL_VALUES = 4096, 32 * 3 * 224 * 224
_SECONDS = (0.25, 30)  # of a recording


def propose(
    signature: Signature, samples: Iterable[Sample], reference: Reference, longest_text: int
) -> dict[Slot, Proposed]:
    """`longest_text` is the most tokens that the tokenizer gives, or 0 without one."""
    specs = {spec.name: spec for spec in signature.inputs}
    shape_tensors = [spec.name for spec in signature.inputs if spec.is_shape_tensor]
    seen, studied, stacked = [], list[Sample](), set[Slot]()
    for sample in samples:
        seen.append(sizes_in(sample.feed, shape_tensors))
        stacked.update(Slot(name, 0) for name in sample.batched)
        if len(studied) < resizing.STUDIED:
            studied.append(sample)
        elif all(_only_rows_vary(spec, sample) for spec in signature.inputs):
            break  # the rest would tell nothing new, and decoding images takes long
    if not seen:
        return {}
    dimensions = _dimensions(specs, seen)
    columns = [sorted(sizes) for sizes in zip(*dimensions.seen, strict=True)]
    low, high = tuple(sizes[0] for sizes in columns), tuple(sizes[-1] for sizes in columns)
    opt: Point = tuple(map(statistics.median_high, columns))
    roles = [
        "guessed" if stacked.intersection(slots) else _role(specs, slots, low[dim] < high[dim])
        for dim, slots in enumerate(dimensions.slots)
    ]
    rows, tokens, lengths = (
        [dim for dim, role in enumerate(roles) if role == wanted]
        for wanted in ("rows", "tokens", "length")
    )
    growing = {dim: longest_text for dim in tokens if longest_text > high[dim]}
    # These stand if the model cannot be tried.
    least = tuple(1 if dim in rows else size for dim, size in enumerate(low))
    most = tuple(growing.get(dim, size) for dim, size in enumerate(high))
    if set(roles) - {"guessed"}:
        with contextlib.suppress(PlanforgeError):  # plugins, or a fault that the build reports
            accepts = resizing.trials(studied, dimensions, Layout(), reference)
            rules = ties.learn(dimensions.seen, accepts)
            least = _least(rules, low, [*rows, *tokens, *lengths], accepts)
            most = _most(rules, high, growing, accepts, {dim: least[dim] for dim in rows})
            opt = next(iter(rules.nearest(opt, least, most)), opt)
    found: dict[Slot, Proposed] = {}
    for dim, slots in enumerate(dimensions.slots):
        why = f"the samples have {low[dim]}" + f" to {high[dim]}" * (low[dim] < high[dim])
        own = Proposed(min(least[dim], low[dim]), opt[dim], max(most[dim], high[dim]), why)
        found |= dict.fromkeys(slots, _BATCH if roles[dim] == "guessed" else own)
    return dict(sorted(found.items(), key=lambda item: item[0].index))


def for_any_item(
    ranges: dict[Slot, Proposed], signature: Signature, preparation: Preparation, was_tried: bool
) -> dict[Slot, Proposed]:
    """Wide enough for what `predict` will be given. `was_tried` if the model could be run."""
    text, image, audio = preparation.text, preparation.image, preparation.audio
    ranges = dict(ranges)
    for slot, own in ranges.items():
        if not slot.index:
            continue
        low, high = own.min, own.max
        if text and not was_tried:
            low = 2
        elif audio:
            low, high = (int(seconds * audio.rate) for seconds in _SECONDS)
        elif image and image.fit == "scale" and image.resize:
            low, high = image.resize // 8, image.longest or 4 * image.resize
        ranges[slot] = own._replace(min=min(low, own.min), max=max(high, own.max))
    first = signature.inputs[0]
    sizes = (
        ranges.get(Slot(first.name, axis)) or dim for axis, dim in enumerate(first.dims) if axis
    )
    row = math.prod(size.max if isinstance(size, Proposed) else int(size) for size in sizes)
    room = _MOST_TOKENS if text else _MOST_PIXEL_VALUES if image else 0  # recordings seldom stack
    most = min(max(round(room / row), 1), _BATCH.max)
    batch = _BATCH._replace(opt=min(_BATCH.opt, most), max=most)
    return {slot: batch if own == _BATCH else own for slot, own in ranges.items()}


def _only_rows_vary(spec: TensorSpec, sample: Sample) -> bool:
    return spec.name in sample.batched and all(isinstance(dim, int) for dim in spec.dims[1:])


def _dimensions(specs: dict[str, TensorSpec], seen: Sequence[Sizes]) -> Dimensions:
    """Exporters often give one size several names. Sizes that never vary may agree by chance."""
    first_axis: dict[int | str, int] = {}

    def kind(slot: Slot) -> Hashable | None:
        name = None if slot.is_value else specs[slot.input].dims[slot.index]
        if isinstance(name, int):
            return None
        if any(sizes[slot] != seen[0][slot] for sizes in seen):
            return "varying"
        return slot if name is None else first_axis.setdefault(name, slot.index)

    return Dimensions(seen, kind)


def _role(specs: dict[str, TensorSpec], slots: Sequence[Slot], varies: bool) -> str | None:
    """None for a size that should stay as the samples have it."""
    axes = [(specs[slot.input], slot.index) for slot in slots if not slot.is_value]
    if any(index == 0 for _, index in axes):
        return "rows"
    if any(len(spec.dims) == 2 and "float" not in spec.dtype for spec, _ in axes):
        return "tokens"
    # Images are resized before they get to a model, so the samples have the sizes that occur.
    sides = ({d for d in s.dims[1:] if isinstance(d, str)} for s, _ in axes if len(s.dims) > 3)
    if any(len(names) > 1 for names in sides):
        return None
    return "length" if any(varies or index == 1 for _, index in axes) else None


def _least(rules: ties.Rules, low: Point, dims: Sequence[int], accepts: ties.Accepts) -> Point:
    point = rules.moved(low, {})
    if not accepts(point):
        return low
    for dim in filter(rules.steps.__contains__, dims):
        sizes = rules.between(dim, 1, point[dim])
        point = _furthest(rules, point, dim, sizes, accepts)
    return point


def _most(
    rules: ties.Rules,
    high: Point,
    limits: dict[int, int],
    accepts: ties.Accepts,
    few_rows: dict[int, int],
) -> Point:
    """Tried with `few_rows`, which is quicker."""
    point = rules.moved(high, few_rows)
    if not accepts(point):
        return high
    for dim in limits.keys() & rules.steps.keys():
        sizes = rules.between(dim, point[dim], limits[dim])[::-1]
        point = _furthest(rules, point, dim, sizes, accepts)
    return rules.moved(point, {dim: high[dim] for dim in few_rows})


def _furthest(
    rules: ties.Rules, point: Point, dim: int, sizes: range, accepts: ties.Accepts
) -> Point:
    """`point` at the first of `sizes` that the model accepts. The last is the one that it has."""

    def works(size: int) -> bool:
        moved = rules.moved(point, {dim: size})
        return all(n > 0 or not old for n, old in zip(moved, point, strict=True)) and accepts(moved)

    if len(sizes) < 2:
        return point
    index = 0 if works(sizes[0]) else bisect.bisect_left(sizes[:-1], True, key=works)
    return rules.moved(point, {dim: sizes[index]})
