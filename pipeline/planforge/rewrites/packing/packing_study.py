"""Running a model to learn its shapes, and to see that packing it changes no result.

The structure shows that the layers treat sequences apart. Only a run shows that the mask really
hides the padding, and that the head does not read it.
"""

import contextlib
import itertools
import tempfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from planforge.backends.local_tools import PlainSession
from planforge.backends.protocol import ONNX_FILE, Refused
from planforge.data.formats.synthetic import feed_at
from planforge.graph import files, interface, queries
from planforge.graph.edit import Editor
from planforge.io.frames import Arrays
from planforge.rewrites.packing import packed_graph
from planforge.rewrites.packing.head_trace import HeadTrace
from planforge.rewrites.packing.packed_comparison import Case, Comparison, Run
from planforge.rewrites.packing.packed_region import Declined, find_mask
from planforge.rewrites.packing.token_axes import Observation, TokenAxes
from planforge.shapes.packing import PLACES, SLOTS, Packing
from planforge.shapes.profile import Profile
from planforge.shapes.signature import Signature, TensorSpec

_SIZES = ((5, 11), (7, 13))  # primes, so that no other size is a multiple by chance
_LONG_ROWS, _OTHER_SIZE = 5, 2


@dataclass(frozen=True)
class Study:
    packing: Packing
    observations: tuple[Observation, ...]


def study(model: ir.Model, profiles: Sequence[Profile] = ()) -> Study:
    """Raises `Declined` unless the packed graph gives the same results, up to their longest."""
    signature, mask_input = interface.signature(model), find_mask(model)
    mask = queries.name_of(mask_input)
    _check_suits(model, signature, mask)
    inputs = _with_tokens(signature, mask)
    feeds = [_feed(signature, mask, inputs, sizes) for sizes in _SIZES]
    if longest := max((profile.shapes[mask].max[1] for profile in profiles), default=0):
        feeds.append(_long_feed(signature, mask, inputs, longest))
    emptied = feeds[0] | {mask: feeds[0][mask].copy()}
    emptied[mask][1] = 0
    shortest = min((profile.shapes[mask].min[1] for profile in profiles), default=_SIZES[0][1])
    narrow = _feed(signature, mask, inputs, (_SIZES[0][0], max(shortest, 1)))
    narrow[mask][:, 0] = 1
    try:
        observations = _observe(model, mask, feeds)
        per_token = frozenset(
            name
            for name in observations[0].shapes
            if all(o.shapes[name][:2] == (o.batch, o.length) for o in observations)
        )
        outputs = tuple(spec.name for spec in signature.outputs)
        packing = Packing(mask, inputs, tuple(name for name in outputs if name in per_token))
        axes = TokenAxes(model, [name for name in inputs if name != mask], observations)
        trace = HeadTrace(model, mask_input, axes)
        shown = _showing(model, trace.compared)
        with _opened(shown) as run:
            *cases, of_narrow, of_emptied = ((f, run(f)) for f in (*feeds, narrow, emptied))
        packed_graph.pack(Editor(shown), packing, observations)
        with _opened(shown) as run:
            comparison = Comparison(run, outputs, per_token, trace)
            short, long = cases[: len(_SIZES)], cases[len(_SIZES) :]
            packing = _settle(packing, comparison, short, long)
            extendable = _is_extendable(packing, comparison, [of_narrow, *short], longest)
            packing = replace(packing, extendable=extendable)
            takes_empty = comparison.takes_empty(packing, of_emptied)
            return Study(replace(packing, takes_empty=takes_empty), observations)
    except Refused as error:
        raise Declined(f"it does not run on generated inputs: {error}") from None


def _check_suits(model: ir.Model, signature: Signature, mask: str) -> None:
    for node in model.graph:
        if queries.is_plugin(node) or queries.bodies(node) or queries.makes_noise(node):
            raise Declined(f"node {node.name!r} is a plugin, control flow or a random op")
    if any(spec.is_shape_tensor or spec.name in (SLOTS, PLACES) for spec in signature.inputs):
        raise Declined(f"it has a shape tensor as an input, or one called {SLOTS} or {PLACES}")
    batch, length = next(spec.dims for spec in signature.inputs if spec.name == mask)
    if batch == 1 or (isinstance(length, int) and length < 4):
        raise Declined(f"its batches are fixed at [{batch}, {length}], too small to pack")


def _with_tokens(signature: Signature, mask: str) -> tuple[str, ...]:
    dims = next(spec.dims for spec in signature.inputs if spec.name == mask)

    def follows(spec: TensorSpec, axis: int) -> bool:
        is_unnamed = isinstance(dims[axis], str) and spec.dims[axis] == f"{spec.name}_dim{axis}"
        return spec.dims[axis] == dims[axis] or is_unnamed

    inputs = (spec for spec in signature.inputs if len(spec.dims) > 1)
    return tuple(spec.name for spec in inputs if follows(spec, 0) and follows(spec, 1))


def _feed(
    signature: Signature, mask: str, inputs: tuple[str, ...], sizes: tuple[int, int]
) -> Arrays:
    """Short sequences, with padding on the right, on the left and in between."""
    leading = (zip(s.dims, sizes, strict=False) for s in signature.inputs if s.name in inputs)
    named = dict(itertools.chain(*leading))
    shapes = {
        spec.name: tuple(d if isinstance(d, int) else named.get(d, _OTHER_SIZE) for d in spec.dims)
        for spec in signature.inputs
    }
    feed = feed_at(signature.inputs, shapes, {}, seed=sizes[0])
    length = shapes[mask][1]
    feed[mask][:] = 0
    for index, row in enumerate(feed[mask]):
        count = max(length // (2 + index % 3), 2)
        right, left, gaps = slice(count), slice(-count, None), slice(1, 2 * count, 2)
        row[(right, left, gaps, right, slice(None))[index % 5]] = 1
    return feed


def _long_feed(signature: Signature, mask: str, inputs: tuple[str, ...], length: int) -> Arrays:
    """A window or a slice acts only on long batches. Any threshold lies between these texts."""
    feed = _feed(signature, mask, inputs, (_LONG_ROWS, length))
    feed[mask][:] = 0
    place = np.arange(feed[mask].shape[1])
    first, last = place == 0, place == place[-1]
    texts = first, last, ~last, ~first, place % 5 != 1
    for row, tokens in zip(feed[mask], itertools.cycle(texts)):
        row[tokens] = 1
    return feed


@contextlib.contextmanager
def _opened(model: ir.Model) -> Iterator[Run]:
    with tempfile.TemporaryDirectory() as scratch:
        files.save(model, Path(scratch))
        yield PlainSession(Path(scratch) / ONNX_FILE).run


def _observe(model: ir.Model, mask: str, feeds: list[Arrays]) -> tuple[Observation, ...]:
    editor, names = Editor(model.clone()), dict[str, str]()
    graph = editor.model.graph
    for value in [*graph.inputs, *(value for node in graph for value in node.outputs)]:
        if value.name and not isinstance(value.type, ir.SequenceType | ir.OptionalType):
            node = editor.node("observed", "Shape", [value], ir.DataType.INT64)
            graph.append(node)
            graph.outputs.append(node.outputs[0])
            names[queries.name_of(node.outputs[0])] = value.name
    with _opened(editor.model) as run:
        results = [run(feed) for feed in feeds]
    shapes = [{name: tuple(r[own].tolist()) for own, name in names.items()} for r in results]
    return tuple(Observation(*seen[mask], seen) for seen in shapes)  # type: ignore


def _showing(model: ir.Model, names: Collection[str]) -> ir.Model:
    """A copy with these tensors as further outputs."""
    copy = model.clone()
    results = (value for node in copy.graph for value in node.outputs if value.name in names)
    copy.graph.outputs.extend([value for value in results if not value.is_graph_output()])
    return copy


def _settle(
    packing: Packing, comparison: Comparison, short: list[Case], long: list[Case]
) -> Packing:
    """Finds which padding the head reads."""
    differing = comparison.differing
    for kept in ((), (0,), (-1,), (0, -1)):
        if output := differing(attempt := replace(packing, kept=kept), short):
            continue
        if output := differing(attempt, [*short, *long]):
            if kept != (0,) or differing(attempt, [*short, *long], rows=lambda real: real[:, 0]):
                continue
            attempt = replace(attempt, needs_first=True)
        return attempt
    why = f"its output {output!r} depends on the padding"
    if not differing(packing, short, rows=lambda real: np.all(real[:, 1:] <= real[:, :-1], 1)):
        why += ", unless that is on the right"
    raise Declined(why)


def _is_extendable(
    packing: Packing, comparison: Comparison, cases: list[Case], longest: int
) -> bool:
    """The narrowest cases are also made the widest, which crosses any threshold on the length."""
    packing = replace(packing, needs_first=False)
    wider = max(feed[packing.mask].shape[1] for feed, _ in cases) + 3
    try:
        trials = ((cases, wider), (cases[:2], longest))
        return not any(comparison.differing(packing, *trial) for trial in trials)
    except Refused:  # the length is fixed
        return False
