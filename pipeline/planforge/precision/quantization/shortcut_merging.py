"""One convolution in place of the two that a residual block adds up.

At large batches these layers wait for memory. Reading both inputs side by side spares writing the
shortcut's wide result and reading it back. The inputs then share one scale, so the block's own is
first stretched to the shortcut's range.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from planforge.graph import queries
from planforge.graph.edit import Editor
from planforge.io.frames import Array
from planforge.precision.calibration.statistics import Statistics
from planforge.precision.quantization import rounding
from planforge.precision.quantization.request import Request
from planforge.precision.quantization.sites import Site


def merge(request: Request, method: str) -> Request:
    """The result describes the new graph."""
    editor, old = request.editor, request.statistics
    found = replace(
        old, extremes=dict(old.extremes), histograms=dict(old.histograms), moments=dict(old.moments)
    )
    convs = {s.node.outputs[0]: s for s in request.sites if _is_stored_conv(s.node)}
    sites = {site.node: site for site in request.sites}
    for add in [node for node in editor.model.graph if queries.op(node) == "Add"]:
        terms = [convs[v] for v in add.inputs if v in convs and _can_go(convs[v], add)]
        for main, shortcut in (terms, terms[::-1]) if len(terms) == 2 else ():
            writer = _writer(main, convs)
            own, other = (_limit(found, site.activation, method) for site in (main, shortcut))
            if writer and own and other and set(_strides(main)) == {1} and main != shortcut:
                _store(editor, writer, *(array * other / own for array in _arrays(writer)))
                sites[main.node] = _join(editor, found, add, main, shortcut, other / own)
                del sites[shortcut.node], convs[main.node.outputs[0]]
                break
    editor.finish()
    return replace(request, sites=list(sites.values()), statistics=found)


def _is_stored_conv(node: ir.Node) -> bool:
    stored = (value.const_value is not None for value in queries.present_inputs(node)[1:])
    return node.op_type == "Conv" and all(stored)


def _can_go(site: Site, add: ir.Node) -> bool:
    """It mixes only channels, and `add` neither broadcasts its result nor shares it."""
    attributes, result = site.node.attributes, site.node.outputs[0]
    own, summed = result.shape, add.outputs[0].shape
    return (
        set(site.weights.shape[2:]) == {1}
        and attributes.get_int("group", 1) == 1
        and not any(attributes.get_ints("pads", ()))
        and list(result.consumers()) == [add]
        and not result.is_graph_output()
        and bool(own and summed and all(map(queries.same_size, own, summed)))
    )


def _writer(main: Site, convs: Mapping[ir.Value, Site]) -> Site | None:
    """The convolution whose result reaches only `main`, and through a ReLU."""
    relu = queries.made_by(main.activation, "Relu")
    if relu is None or queries.sole_consumer(main.activation) is not main.node:
        return None
    source = queries.present_inputs(relu)[0]
    return convs.get(source) if queries.sole_consumer(source) is relu else None


def _strides(site: Site) -> list[int]:
    return list(site.node.attributes.get_ints("strides", site.weights.shape[2:]))


def _limit(statistics: Statistics, value: ir.Value, method: str) -> float:
    low, high = statistics.range(queries.name_of(value), method, unsigned=False)
    return max(high, -low)


def _arrays(site: Site) -> tuple[Array, Array]:
    bias = queries.constant(queries.input_at(site.node, 2))
    return site.weights, np.zeros(len(site.weights)) if bias is None else bias


def _store(editor: Editor, site: Site, weights: Array, bias: Array) -> None:
    site.node.resize_inputs(3)
    for slot, (part, array) in enumerate({"weights": weights, "bias": bias}.items(), 1):
        stored = editor.constant(f"{site.name}/merged_{part}", array.astype(np.float32))
        site.node.replace_input_with(slot, stored)


def _join(
    editor: Editor, found: Statistics, add: ir.Node, main: Site, shortcut: Site, stretch: float
) -> Site:
    source, strides, dtype = shortcut.activation, _strides(shortcut), ir.DataType.FLOAT
    if set(strides) != {1}:  # a pool, as TensorRT moves a quantizer up through it
        window = [1] * len(strides)
        source = editor.before(
            add, "MaxPool", source, dtype=dtype, kernel_shape=window, strides=strides
        )
    joined = editor.before(add, "Concat", main.activation, source, dtype=dtype, axis=1)
    add.prepend(main.node)
    main.node.replace_input_with(0, joined)
    parts = [found.moments.get(rounding.moments_key(site) or "") for site in (main, shortcut)]
    (own, own_bias), (other, other_bias) = _arrays(main), _arrays(shortcut)
    _store(editor, main, np.concatenate([own / stretch, other], 1), own_bias + other_bias)
    editor.supersede(add.outputs[0], main.node.outputs[0])
    merged = replace(main, activation=joined)
    for known in (found.extremes, found.histograms):
        known[queries.name_of(joined)] = known[queries.name_of(shortcut.activation)]
    if (key := rounding.moments_key(merged)) and parts[0] is not None and parts[1] is not None:
        apart = np.zeros((len(parts[0]), len(parts[1])))  # how they move together is unknown
        found.moments[key] = np.block([[parts[0] * stretch**2, apart], [apart.T, parts[1]]])
    return merged
