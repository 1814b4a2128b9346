"""Running a model to learn its shapes, and to see that packing it changes no result.

The structure shows that the layers treat sequences apart. Only a run shows that the mask really
hides the padding, and that the head does not read it.
"""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from planforge import progress
from planforge.backends.protocol import Refused
from planforge.graph import interface, queries, running
from planforge.graph.edit import Editor
from planforge.io.frames import Arrays
from planforge.rewrites.packing import packed_graph, study_feeds
from planforge.rewrites.packing.head_trace import HeadTrace
from planforge.rewrites.packing.packed_comparison import Case, Comparison
from planforge.rewrites.packing.packed_region import Declined, find_mask
from planforge.rewrites.packing.token_axes import Observation, TokenAxes
from planforge.shapes.packing import PLACES, PROBE, SLOTS, Packing
from planforge.shapes.profile import Profile
from planforge.shapes.signature import Signature, TensorSpec

_SIZES = ((5, 11), (7, 13))  # primes, so that no other size is a multiple by chance
_PARTS = 4  # of the study, for its estimate: each runs the longest batch


@dataclass(frozen=True)
class Study:
    packing: Packing
    observations: tuple[Observation, ...]


def study(model: ir.Model, profiles: Sequence[Profile] = ()) -> Study:
    """Raises `Declined` unless the packed graph gives the same results, up to their longest."""
    with progress.step("checking that packing changes no result", _PARTS) as shown:
        return _study(model, profiles, shown)


def _study(model: ir.Model, profiles: Sequence[Profile], step: progress.Step) -> Study:
    signature, mask_input = interface.signature(model), find_mask(model)
    mask = queries.name_of(mask_input)
    _check_suits(model, signature, mask)
    inputs = _with_tokens(signature, mask)
    feeds = functools.partial(study_feeds.feeds, signature, mask, inputs)
    longest = max((profile.shapes[mask].max[1] for profile in profiles), default=0)
    shortest = min((profile.shapes[mask].min[1] for profile in profiles), default=_SIZES[0][1])
    small, larger = (feeds(sizes, study_feeds.short_texts) for sizes in _SIZES)
    long = feeds((_SIZES[0][0], longest), study_feeds.long_texts) if longest else []
    narrow = feeds((_SIZES[0][0], max(shortest, 1)), study_feeds.short_texts)
    for feed in narrow:
        feed[mask][:, 0] = 1
    emptied = small[0] | {mask: small[0][mask].copy()}
    emptied[mask][1] = 0
    try:
        observations = _observe(model, mask, [small[0], larger[0], *long[:1]])
        step.done += 1
        per_token = frozenset(
            name
            for name in observations[0].shapes
            if all(o.shapes[name][:2] == (o.batch, o.length) for o in observations)
        )
        outputs = tuple(spec.name for spec in signature.outputs)
        by_token = tuple(name for name in outputs if name in per_token)
        packing = Packing(mask, inputs, by_token, has_probe=True)
        axes = TokenAxes(model, [name for name in inputs if name != mask], observations)
        trace = HeadTrace(model, mask_input, axes)
        shown = _showing(model, trace.compared)
        with running.opened(shown) as run:
            of_small, of_larger, of_long, of_narrow, (of_emptied,) = (
                [(feed, run(feed)) for feed in group]
                for group in (small, larger, long, narrow, [emptied])
            )
        step.done += 1
        packed_graph.pack(Editor(shown), packing, observations)
        with running.opened(shown) as run:
            comparison = Comparison(run, outputs, per_token, trace)
            packing = _settle(packing, comparison, of_small + of_larger, of_long)
            step.done += 1
            narrowest = of_narrow + of_small
            extendable = _is_extendable(packing, comparison, narrowest, of_larger, longest)
            packing = replace(packing, extendable=extendable)
            takes_empty = comparison.takes_empty(packing, of_emptied)
            return Study(replace(packing, takes_empty=takes_empty), observations)
    except Refused as error:
        raise Declined(f"it does not run on generated inputs: {error}") from None


def _check_suits(model: ir.Model, signature: Signature, mask: str) -> None:
    for node in model.graph:
        if queries.is_plugin(node) or queries.bodies(node) or queries.makes_noise(node):
            raise Declined(f"node {node.name!r} is a plugin, control flow or a random op")
    if any(spec.is_shape_tensor for spec in signature.inputs):
        raise Declined("it has a shape tensor as an input")
    for value in (*model.graph.inputs, *(v for node in model.graph for v in node.outputs)):
        if value.name in (SLOTS, PLACES, PROBE.name):
            raise Declined(f"it has a tensor called {value.name}, a name that packing needs")
    batch, length = next(spec.dims for spec in signature.inputs if spec.name == mask)
    for spec in signature.inputs:
        if spec.dims[1:].count(length) > 1:
            raise Declined(f"{spec.name!r} has values for pairs of tokens, as a second mask would")
    if batch == 1 or (isinstance(length, int) and length < 4):
        raise Declined(f"its batches are fixed at [{batch}, {length}], too small to pack")


def _with_tokens(signature: Signature, mask: str) -> tuple[str, ...]:
    dims = next(spec.dims for spec in signature.inputs if spec.name == mask)

    def follows(spec: TensorSpec, axis: int) -> bool:
        is_unnamed = isinstance(dims[axis], str) and spec.dims[axis] == f"{spec.name}_dim{axis}"
        return spec.dims[axis] == dims[axis] or is_unnamed

    inputs = (spec for spec in signature.inputs if len(spec.dims) > 1)
    return tuple(spec.name for spec in inputs if follows(spec, 0) and follows(spec, 1))


def _observe(model: ir.Model, mask: str, feeds: list[Arrays]) -> tuple[Observation, ...]:
    editor, names = Editor(model.clone()), dict[str, str]()
    graph = editor.model.graph
    for value in [*graph.inputs, *(value for node in graph for value in node.outputs)]:
        if value.name and not isinstance(value.type, ir.SequenceType | ir.OptionalType):
            node = editor.node("observed", "Shape", [value], ir.DataType.INT64)
            graph.append(node)
            graph.outputs.append(node.outputs[0])
            names[queries.name_of(node.outputs[0])] = value.name
    with running.opened(editor.model) as run:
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
    packing: Packing,
    comparison: Comparison,
    narrowest: list[Case],
    others: list[Case],
    longest: int,
) -> bool:
    """The narrowest cases are also made the widest, which crosses any threshold on the length."""
    packing = replace(packing, needs_first=False)
    cases = narrowest + others
    wider = max(feed[packing.mask].shape[1] for feed, _ in cases) + 3
    try:
        trials = ((cases, wider), (narrowest, longest))
        return not any(comparison.differing(packing, *trial) for trial in trials)
    except Refused:  # the length is fixed
        return False
