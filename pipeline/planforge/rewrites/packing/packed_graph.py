"""Moving an encoder's layers onto packed rows. Their nodes and tensors keep their names."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from planforge.graph import attention, bounds, cleanup, queries
from planforge.graph.edit import Editor
from planforge.rewrites.packing import content_masks, nan_probe, text_separation
from planforge.rewrites.packing.packed_region import Declined, region
from planforge.rewrites.packing.slot_moves import SlotMoves
from planforge.rewrites.packing.token_axes import (
    BATCH,
    ELEMENTWISE,
    KEYS,
    TOKENS,
    Axis,
    Observation,
    TokenAxes,
    has,
    is_fixed,
)
from planforge.shapes.packing import Packing

Uses = Sequence[tuple[ir.Node, int]]


def pack(editor: Editor, packing: Packing, observations: Sequence[Observation]) -> None:
    _Packed(editor, packing, observations).write()
    editor.finish()
    common.TopologicalSortPass()(editor.model)
    cleanup.infer_types(editor.model)


class _Packed:
    def __init__(
        self, editor: Editor, packing: Packing, observations: Sequence[Observation]
    ) -> None:
        self._editor, model = editor, editor.model
        mask = next(value for value in model.graph.inputs if value.name == packing.mask)
        followed = [name for name in packing.inputs if name != packing.mask]
        self._axes = TokenAxes(model, followed, observations)
        self._nodes = region(model, mask, self._axes)
        self._inside = {value for node in self._nodes for value in node.outputs if value.name}
        self._unpadded = bounds.Analysis({mask: (1, 1)})
        self._mask, self._moves = mask, SlotMoves(editor, mask)

    def write(self) -> None:
        results = [value for node in self._nodes for value in node.outputs if value.name]
        members = set(self._nodes)
        exits = {v: [use for use in v.uses() if use.node not in members] for v in results}
        picks = self._picks(exits)
        unmasked = [node for node in self._nodes if not self._drop_padding_mask(node)]
        model, softmaxes = self._editor.model, list(filter(self._axes.normalizes_keys, unmasked))
        for softmax in softmaxes:
            self._drop_shift(softmax)
        text_separation.check(self._nodes, self._axes, queries.opset(model))
        content_masks.check(model, self._mask, softmaxes)
        for node in unmasked:
            self._rewire(node)
        probed = []
        for value in nan_probe.probed(self._nodes, self._axes, picks):
            # Only the tokens that the head reads, so that `one_token` can skip the others.
            probed += [self._token(value, p) for p in sorted(picks.get(value, ()))] or [value]
        for value, uses in exits.items():
            self._leave(value, uses)
            value.shape = None
        nan_probe.add(self._editor, probed)

    def _picks(self, exits: Mapping[ir.Value, Uses]) -> dict[ir.Value, set[int]]:
        """The positions that the head reads of each tensor. Empty if it reads any tensor whole."""
        picks: dict[ir.Value, set[int]] = {}
        for value, uses in exits.items():
            for reader in (node for node, _ in uses if queries.op(node) != "Shape"):
                if (position := self._picked(reader, value)) is None:
                    return {}
                picks.setdefault(value, set()).add(position)
        return {} if any(value.is_graph_output() for value in exits) else picks

    def _token(self, value: ir.Value, position: int) -> ir.Value:
        """Of each sequence, as [batch, 1, ...]."""
        moves = self._moves
        places = moves.op("Gather", moves.places, moves.constant([position]), axis=1)
        return moves.unpacked(value, self._axes.of[value], places)

    def _drop_padding_mask(self, node: ir.Node) -> bool:
        """A mask that does nothing to a batch without padding. The rows' own takes its place."""
        result, inputs, of = node.outputs[0], queries.present_inputs(node), self._unpadded.of
        kept = None
        if queries.op(node) == "Add":
            pairs = zip(inputs, inputs[::-1], strict=True)
            kept = next((a for a, b in pairs if b not in self._inside and of(b) == (0, 0)), None)
        elif queries.op(node) == "Where" and inputs[0] not in self._inside:
            kept = {(1.0, 1.0): inputs[1], (0.0, 0.0): inputs[2]}.get(of(inputs[0]))
        axes = self._axes.of[result]
        if kept is None or not has(axes, KEYS) or self._axes.of.get(kept) != axes:
            return False
        for reader, index in list(result.uses()):
            reader.replace_input_with(index, kept)
        return True

    def _drop_shift(self, softmax: ir.Node) -> None:
        """Subtracting the greatest score changes nothing, until that is another text's."""
        if shift := queries.made_by(softmax.inputs[0], "Sub"):
            scores, greatest = queries.present_inputs(shift)
            is_one_per_query = greatest in self._axes.of and not has(self._axes.of[greatest], KEYS)
            fits = self._axes.of.get(scores) == self._axes.of[softmax.outputs[0]]
            if is_one_per_query and fits:
                softmax.replace_input_with(0, scores)

    def _rewire(self, node: ir.Node) -> None:
        kind, axes, moves = queries.op(node), self._axes.of[node.outputs[0]], self._moves
        for index, value in enumerate(node.inputs):
            if value is not None and value not in self._inside:
                full = self._axes.of.get(value, axes if kind in ELEMENTWISE else ())
                if full:
                    packed = moves.packed(value, self._axes.shape(value), full)
                    node.replace_input_with(index, packed)
                    self._axes.of[packed] = full
        if kind == "Reshape":
            node.attributes.pop("allowzero", None)
            node.replace_input_with(1, moves.sizes(self._target(node)))
        elif kind == "Expand":
            node.replace_input_with(1, moves.sizes([a if is_fixed(a) else 1 for a in axes]))
        elif self._axes.normalizes_keys(node):
            self._separate_sequences(node)

    def _target(self, reshape: ir.Node) -> list[Axis | int]:
        """With a 0 for each size that stays, so that most need no arithmetic on shapes."""
        before = self._axes.of[queries.present_inputs(reshape)[0]]
        target: list[Axis | int] = []
        for index, axis in enumerate(self._axes.of[reshape.outputs[0]]):
            if not is_fixed(axis) and before[index : index + 1] == (axis,):
                target.append(0)
            else:
                target.append(-1 if len(axis) > 1 and -1 not in target else axis)
        return target

    def _separate_sequences(self, softmax: ir.Node) -> None:
        """Leaves one mask that is added to the scores, which is what runtimes fuse."""
        scores, moves = queries.present_inputs(softmax)[0], self._moves
        if scores.dtype is None:
            raise Declined(f"the type of {scores.name!r} is unknown")
        dtype = scores.dtype.numpy()
        same = moves.same_sequence(scores, self._axes.of[softmax.outputs[0]])
        bias, added = moves.constant(0, dtype), queries.made_by(scores, "Add")
        terms = (
            sorted(queries.present_inputs(added), key=self._inside.__contains__) if added else []
        )
        if terms and terms[0] not in self._inside:
            bias, scores = terms
        least = moves.constant(np.finfo(dtype).min, dtype)
        # Under a finite mask, a guard could only hide the NaN of some text's keys from the probe.
        if guarded := attention.nan_guard(softmax.outputs[0]):
            guarded.replace_all_uses_with(softmax.outputs[0])
            if not attention.leaves_finite(bias, bounds.Analysis()):
                bias = moves.op("Max", bias, least)
        mask = moves.op("Where", same, bias, least)
        softmax.replace_input_with(0, moves.op("Add", scores, mask))

    def _leave(self, value: ir.Value, uses: Uses) -> None:
        axes, moves = self._axes.of[value], self._moves
        for reader, index in uses:
            if queries.op(reader) == "Shape":
                get = reader.attributes.get_int
                sizes = moves.sizes(axes[get("start", 0) : get("end")], packed=False)
                reader.outputs[0].replace_all_uses_with(moves.op("Identity", sizes), True)
            elif (position := self._picked(reader, value)) is not None:
                first = np.zeros(self._axes.shape(reader.inputs[1]), int).tolist()
                reader.replace_input_with(0, self._token(value, position))
                reader.replace_input_with(1, moves.constant(first))
            else:
                reader.replace_input_with(index, moves.unpacked(value, axes, moves.places))
        if value.is_graph_output():
            whole, name = moves.unpacked(value, axes, moves.places), value.name
            outputs = self._editor.model.graph.outputs
            outputs[outputs.index(value)] = whole
            whole.type, whole.shape = value.type, value.shape
            value.name = self._editor.fresh(f"{name}_packed")
            whole.name = name

    def _picked(self, reader: ir.Node, value: ir.Value) -> int | None:
        """The position, if the reader takes one token of each sequence."""
        axes = self._axes.of[value]
        if queries.op(reader) != "Gather" or axes[:2] != ((BATCH,), (TOKENS,)):
            return None
        on_tokens = reader.attributes.get_int("axis", 0) % len(axes) == 1
        position = queries.scalar(reader.inputs[1]) if reader.inputs[0] is value else None
        return int(position) if on_tokens and position is not None else None
