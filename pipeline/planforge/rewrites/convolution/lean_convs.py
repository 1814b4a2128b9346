import numpy as np
import onnx_ir as ir

from planforge.graph import queries
from planforge.graph.edit import Editor
from planforge.rewrites.rewrite import Rewrite
from planforge.routes.knob import FIRST_GUESS

_ALIGNMENT = 8  # channels. With others, cuDNN's fused bias kernel is several times slower


class LeanConvs(Rewrite):
    """Pool before the ReLU, take an image's mean by pooling, and give reshapes constant targets."""

    name, order, offers, needs = "lean_convs", 50, {"gpu": FIRST_GUESS}, ("conv",)

    def rewrite(self, editor: Editor) -> None:
        steps = {"MaxPool": _pool_first, "ReduceMean": _mean_as_pool, "Reshape": _constant_target}
        for node in list(editor.model.graph):
            if step := steps.get(queries.op(node)):
                step(editor, node)


def _pool_first(editor: Editor, pool: ir.Node) -> None:
    """A ReLU and a bias keep the order of a channel's values, so they can follow the maximum."""
    relu = queries.made_by(pool.inputs[0], "Relu")
    if relu is None or len(pool.outputs) > 1 or len(relu.outputs[0].uses()) > 1:
        return
    source, result = queries.present_inputs(relu)[0], pool.outputs[0]
    conv = queries.made_by(source, "Conv") if queries.sole_consumer(source) else None
    pooled = editor.before(pool, "MaxPool", source, dtype=result.dtype, **pool.attributes)
    if conv and not relu.outputs[0].is_graph_output():
        weights, bias = (queries.constant(queries.input_at(conv, index)) for index in (1, 2))
        if weights is not None and bias is not None and weights.shape[1] % _ALIGNMENT:
            conv.resize_inputs(2)
            shaped = bias.reshape(-1, *[1] * (weights.ndim - 2))
            operand = editor.constant(f"{conv.name}/bias", shaped)
            pooled = editor.before(pool, "Add", pooled, operand, dtype=result.dtype)
    editor.supersede(result, editor.before(pool, "Relu", pooled))


def _mean_as_pool(editor: Editor, mean: ir.Node) -> None:
    """Channels-last, the reduction's kernel is far slower than the pool's."""
    source, axes = queries.present_inputs(mean)[0], queries.reduced_axes(mean)
    is_float = source.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16)
    if not is_float or len(source.shape or ()) != 4 or sorted(a % 4 for a in axes) != [2, 3]:
        return
    pooled = editor.before(mean, "GlobalAveragePool", source, dtype=source.dtype)
    if not mean.attributes.get_int("keepdims", 1):
        pooled = editor.before(mean, "Flatten", pooled)
    editor.supersede(mean.outputs[0], pooled)


def _constant_target(editor: Editor, reshape: ir.Node) -> None:
    """Channels-last, arithmetic on shapes leaves copies that no CUDA graph can capture."""
    before, after = queries.present_inputs(reshape)[0].shape, reshape.outputs[0].shape
    if before is None or after is None or queries.constant(reshape.inputs[1]) is not None:
        return
    sizes = []
    for axis, dim in enumerate(after):
        kept = axis < len(before) and queries.same_size(dim, before[axis])
        if not (kept or (isinstance(dim, int) and dim > 0)):
            return
        sizes.append(0 if kept else dim)  # 0 copies the input's size
    reshape.attributes.pop("allowzero", None)
    reshape.replace_input_with(
        1, editor.constant(f"{reshape.name}/sizes", np.array(sizes, np.int64))
    )
