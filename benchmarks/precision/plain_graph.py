"""Writes a project's FP32 graph into a folder, in the opset that TensorRT 8.6 takes."""

import sys
from pathlib import Path

from planforge.graph import files, opset
from planforge.project.workspace import Workspace

if __name__ == "__main__":
    model = files.load(Workspace().export("main").graph)
    files.save(opset.convert(model, 11, 17), Path(sys.argv[1]))
