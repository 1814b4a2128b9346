"""The least and greatest element that a tensor can hold, whatever the model's inputs are."""

import math
from collections.abc import Mapping

import onnx_ir as ir

from planforge.graph import queries

Bounds = tuple[float, float]
_ANY, _TRUE, _FALSE, _EITHER = (-math.inf, math.inf), (1.0, 1.0), (0.0, 0.0), (0.0, 1.0)
_SELECTING = frozenset(
    "Expand Flatten Gather GatherND Identity Reshape Slice Squeeze Tile Transpose Unsqueeze".split()
)
_LARGEST = 1 << 24  # elements of a constant that is worth reading
_DEEPEST = 64  # nodes behind a tensor. Masks need fewer, and the stack is finite


class Analysis:
    """It knows the ops that exporters build masks from. Any other result can be anything."""

    def __init__(self, assumed: Mapping[ir.Value, Bounds] | None = None) -> None:
        self._known = dict(assumed or {})
        self._depth = 0

    def of(self, value: ir.Value) -> Bounds:
        if value not in self._known and self._depth < _DEEPEST:
            self._depth += 1
            self._known[value] = self._find(value)
            self._depth -= 1
        return self._known.get(value, _ANY)

    def _find(self, value: ir.Value) -> Bounds:
        is_large = value.const_value is not None and value.const_value.size > _LARGEST
        if is_large or value.dtype == ir.DataType.STRING:
            return _ANY
        if (array := queries.constant(value)) is not None:
            found = (float(array.min()), float(array.max())) if array.size else _ANY
        else:
            found = self._result(node) if (node := value.producer()) else _ANY
        if not found[0] <= found[1]:  # NaN
            found = _ANY
        return _EITHER if value.dtype == ir.DataType.BOOL and found == _ANY else found

    def _result(self, node: ir.Node) -> Bounds:
        kind, inputs, of = queries.op(node), queries.present_inputs(node), self.of
        if queries.is_noise_lookup(node):
            return _ANY
        if kind in _SELECTING or (kind == "Resize" and _only_repeats(node)):
            return of(inputs[0])
        match kind:
            case "ConstantOfShape":
                return (float(queries.fill(node)),) * 2
            case "Range" if of(inputs[2])[0] > 0:
                return of(inputs[0])[0], math.inf
            case "Cast" if set(of(inputs[0])) <= {0, 1} and self._is_whole(inputs[0]):
                return of(inputs[0])
            case "Add" if (number := queries.scalar(inputs[1])) is not None:
                return of(inputs[0])[0] + number, of(inputs[0])[1] + number
            case "Sub" if (number := queries.scalar(inputs[0])) is not None:
                return number - of(inputs[1])[1], number - of(inputs[1])[0]
            case "Mul" if (number := queries.scalar(inputs[1])) and math.isfinite(number):
                low, high = sorted(end * number for end in of(inputs[0]))
                return low, high
            case "GreaterOrEqual" if of(inputs[0])[0] >= of(inputs[1])[1]:
                return _TRUE
            case "And" if of(inputs[0]) == of(inputs[1]) == _TRUE:
                return _TRUE
            case "Not":
                return 1 - of(inputs[0])[1], 1 - of(inputs[0])[0]
            case "Equal" if of(inputs[0])[0] > of(inputs[1])[1]:
                return _FALSE
            case "Where":
                sides = {_TRUE: inputs[1:2], _FALSE: inputs[2:]}.get(of(inputs[0]), inputs[1:])
                return min(of(side)[0] for side in sides), max(of(side)[1] for side in sides)
        return _ANY

    def _is_whole(self, value: ir.Value) -> bool:
        """Then a cast of 0s and 1s changes none."""
        low, high = self.of(value)
        return low == high or value.dtype == ir.DataType.BOOL


def _only_repeats(resize: ir.Node) -> bool:
    get = resize.attributes.get_string
    crops = get("coordinate_transformation_mode") == "tf_crop_and_resize"
    return get("mode", "nearest") == "nearest" and not crops
