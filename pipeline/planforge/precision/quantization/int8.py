"""INT8, in the form that the backend fuses."""

from dataclasses import replace

import onnx_ir as ir

from planforge.backends.protocol import Dialect
from planforge.precision.quantization import (
    channel_splitting,
    shortcut_merging,
    sites,
    smoothing,
    unsigned,
)
from planforge.precision.quantization.request import Request
from planforge.precision.quantization.sites import Site
from planforge.precision.quantization.symmetric import SymmetricQuantizer


def suits(site: Site, dialect: Dialect) -> bool:
    return dialect.quantization != "unsigned" or unsigned.suits(site)


def quantize(request: Request) -> None:
    editor, knobs = request.editor, request.knobs
    if knobs.get("smoothing", "off") != "off":
        in_blocks = [s for block in request.blocks for s in block.sites if s in request.sites]
        layers = channel_splitting.find(editor.model, in_blocks)
        statistics = channel_splitting.split(editor, layers, request.statistics)
        strength = float(knobs["smoothing"])
        smoother = smoothing.Smoother(editor, statistics, strength, bool(request.blocks))
        nodes = {site.node for site in request.sites}
        # Fused attention quantizes its own result, so no node may come between them.
        fused = {site.node for block in request.blocks for site in block.output}
        smoother.smooth(sites.find(editor.model), nodes - fused - {x.down.node for x in layers})
        chosen = [site for site in sites.find(editor.model) if site.node in nodes]
        request = replace(request, sites=chosen, statistics=smoother.statistics)
    method = knobs.get("calibration", "max")
    if request.dialect.quantization == "unsigned":
        quantizer = unsigned.UnsignedQuantizer(editor, request.statistics, method)
        quantizer.quantize(request.sites, dynamic=knobs.get("activations") == "dynamic")
    else:
        if knobs.get("shortcuts") == "merged":
            request = shortcut_merging.merge(request, method)
        SymmetricQuantizer(request, ir.DataType.INT8, 127, method).quantize()
