"""The shapes that a saved model declares for its inner tensors, which rewrites rely on.

An exporter's labels say more than inference can, so they are kept until shown to be wrong.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import onnx_ir as ir
from onnx_ir.passes import common

from planforge.graph import queries

_ROUNDS = 8  # a resolved reshape may settle the input of another


def infer(model: ir.Model) -> None:
    common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=True)(model)


def infer_afresh(model: ir.Model) -> None:
    """Inference keeps a name that it once made up for a size, even when it knows better now."""
    given = {dim for value in model.graph.inputs for dim in value.shape or ()}
    for value in _inner(model):
        if value.shape is not None:
            dims = (
                None if str(d).startswith("unk__") and d not in given else d for d in value.shape
            )
            value.shape = ir.Shape(dims)
    infer(model)
    resolve_reshapes(model)


def blank_unknown(model: ir.Model) -> None:
    """Some exporters write -1 or ? for any unknown size, which would make them all look equal."""
    for value in _inner(model):
        if value.shape is not None:
            value.shape = ir.Shape([None if _is_unknown(dim) else dim for dim in value.shape])


def drop_if_wrong(model: ir.Model, runs: Sequence[Mapping[str, Sequence[int]]]) -> None:
    """Takes the shapes of the inputs and outputs in some runs.

    Making an input dynamic by hand leaves labels stale, and an output is often labelled with its
    input's `height` and `width`, whatever its own are.
    """
    mislabelled = [_blank_wrong_outputs(model, shapes) for shapes in runs]
    if any(mislabelled) or not all(_hold_at(model, shapes) for shapes in runs):
        for value in _inner(model):
            value.shape = None
        infer(model)


def _blank_wrong_outputs(model: ir.Model, shapes: Mapping[str, Sequence[int]]) -> bool:
    sizes: dict[str, int] = {}
    changed = False
    for value in (*model.graph.inputs, *model.graph.outputs):
        label, found = value.shape, shapes[queries.name_of(value)]
        if label is None:
            continue
        pairs = zip(label if len(label) == len(found) else (), found, strict=False)
        dims = [dim if _fits(dim, size, sizes) else None for dim, size in pairs]
        if None in dims or len(label) != len(found):
            value.shape, changed = ir.Shape(dims or [None] * len(found)), True
    return changed


def _fits(dim: int | ir.SymbolicDim, size: int, sizes: dict[str, int]) -> bool:
    """`sizes` gathers what each name has stood for."""
    if isinstance(dim, int):
        return dim == size
    return not dim.value or sizes.setdefault(dim.value, size) == size


def resolve_reshapes(model: ir.Model) -> None:
    """Inference leaves a target's -1 open if any size is symbolic, even one that cancels out."""
    reshapes = [node for node in model.graph.all_nodes() if queries.op(node) == "Reshape"]
    for _ in range(_ROUNDS):
        if not sum(map(_resolve, reshapes)):
            return
        infer(model)


def _resolve(reshape: ir.Node) -> bool:
    result = reshape.outputs[0]
    before, after = queries.present_inputs(reshape)[0].shape, result.shape
    if before is None or after is None or before.has_unknown_dim() or result.is_graph_output():
        return False
    old, new = (Counter(d for d in shape if not isinstance(d, int)) for shape in (before, after))
    total, rest = (math.prod(d for d in shape if isinstance(d, int)) for shape in (before, after))
    left = list((new - old).elements())
    if old - new or len(left) != 1 or new[left[0]] != 1 or not rest or total % rest:
        return False
    result.shape = ir.Shape([total // rest if dim == left[0] else dim for dim in after])
    return True


def _inner(model: ir.Model) -> list[ir.Value]:
    values = (value for node in model.graph.all_nodes() for value in node.outputs)
    return [value for value in values if value not in model.graph.outputs]


def _is_unknown(dim: int | ir.SymbolicDim) -> bool:
    return dim < 0 if isinstance(dim, int) else dim.value in ("", "?", "None")


def _hold_at(model: ir.Model, inputs: Mapping[str, Sequence[int]]) -> bool:
    checked = [*model.graph.inputs, *_inner(model)]
    declared = {value: value.shape for value in (*checked, *model.graph.outputs)}
    for value in declared:
        value.shape = ir.Shape(inputs[str(value.name)]) if value.is_graph_input() else None
    # Inference writes this run's sizes into the inputs of a Scan's body too.
    declared |= {value: value.shape for graph in model.graph.subgraphs() for value in graph.inputs}
    infer(model)
    pairs = [(declared[value], value.shape) for value in checked]
    for value, shape in declared.items():
        value.shape = shape
    sizes: dict[str, int] = {}
    return all(
        _fits(dim, size, sizes)
        for label, found in pairs
        for dim, size in zip(label or (), found or (), strict=False)
        if isinstance(size, int)
    )
