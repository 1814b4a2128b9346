"""Each task's score for a project's release, and for a spoilt engine.

    python benchmarks/task_limits.py PROJECT...

Build each project with `precision=int8` first. The spoilt engine is the FP32 graph with its weights
rounded to 5 bits, with one scale for each tensor.
"""

import functools
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx_ir as ir

import planforge
from planforge.accuracy.gate import Gate
from planforge.data.batches import batching
from planforge.graph import files
from planforge.io.frames import Arrays
from planforge.project.slices import ValidateSlice, read_slice
from planforge.project.workspace import Workspace
from planforge.runtime.verify import verify

LEVELS = 15


def spoil(model: ir.Model) -> ir.Model:
    for node in model.graph:
        weight = node.inputs[1] if node.op_type in ("MatMul", "Gemm", "Conv") else None
        if weight is not None and weight.const_value is not None:
            values = weight.const_value.numpy()
            step = np.abs(values).max() / LEVELS
            weight.const_value = ir.tensor(np.round(values / step) * step, name=weight.name)
    return model


def report(project: Path) -> None:
    workspace = Workspace(project)
    config = read_slice(ValidateSlice, workspace.slice("validate", "main"))
    export, samples = workspace.export("main"), workspace.sample_set("main", "acceptance")
    facts, profiles = samples.facts(), verify(workspace.release("main")).profiles
    gate = Gate.of(config.gate, export.facts().signature, facts.layout, facts.class_outputs)
    # One at a time, so that the stored outputs hold for every model.
    single = [batching.stack([sample], facts.layout) for sample in samples.samples]
    assert not any(profiles[0].misfit(sample.feed) for sample in single)

    def show(name: str, run: Callable[[Arrays], Arrays]) -> None:
        for result in gate.judge(gate.measure(single, run), "acceptance", "int8"):
            print(f"{project.name}, {name}: {result}; {result.samples} samples, {result.verdict}")

    with planforge.load(workspace.release("main")) as engine:
        show(str(engine.manifest["precision_share"]), engine.run)
    with files.scratch_reference(spoil(files.load(export.graph)), export.graph) as spoilt:
        show("spoilt", functools.partial(spoilt.run, what="a sample"))


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        report(Path(folder))
