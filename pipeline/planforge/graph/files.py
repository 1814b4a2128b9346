"""ONNX models on disk."""

from pathlib import Path

import onnx_ir as ir
from google.protobuf.message import DecodeError

from planforge import folders
from planforge.backends.protocol import ONNX_FILE
from planforge.errors import PlanforgeError

# Protobuf stops at 2 GB, and needs several copies of a model in memory well before that.
_INLINE_LIMIT = 1 << 30


def load(path: Path) -> ir.Model:
    """Loads a file, or the model in a folder. Weights in side files stay on disk."""
    file = path / ONNX_FILE if path.is_dir() else path
    try:
        model = ir.load(file, format="protobuf")
    except DecodeError:
        model = None
    if model is None or not model.graph.outputs:
        raise PlanforgeError(
            f"{file} is not an ONNX model. If it is a Git LFS pointer, run `git lfs pull`."
        )
    return model


def save(model: ir.Model, folder: Path, side_file: bool = False) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    weights = [value for graph in model.graphs() for value in graph.initializers.values()]
    size = sum(value.const_value.nbytes for value in weights if value.const_value)
    if side_file or size > _INLINE_LIMIT:
        # Shape inference reads small tensors, and cannot follow them into a side file.
        ir.save(
            model, folder / ONNX_FILE, external_data=f"{ONNX_FILE}.data", size_threshold_bytes=1024
        )
    else:
        ir.save(ir.external_data.load_to_model(model), folder / ONNX_FILE)


def save_edited(model: ir.Model, origin: Path, folder: Path) -> None:
    """Saves a model that was loaded from `origin`, sharing its side file instead of rewriting it."""
    tensors = [v.const_value for graph in model.graphs() for v in graph.initializers.values()]
    inline = sum(
        t.nbytes for t in tensors if t is not None and not isinstance(t, ir.ExternalTensor)
    )
    if inline > _INLINE_LIMIT:
        save(model, folder)
        return
    for name in side_files(model):
        folders.link_file(origin / name, folder / name)
    ir.save(model, folder / ONNX_FILE)


def side_files(model: ir.Model) -> list[str]:
    """The files that hold the model's external weights, relative to its folder."""
    tensors = [v.const_value for graph in model.graphs() for v in graph.initializers.values()]
    return sorted({str(t.location) for t in tensors if isinstance(t, ir.ExternalTensor)})
