"""ONNX models on disk."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir
from google.protobuf.message import DecodeError

from planforge.backends.protocol import ONNX_FILE
from planforge.errors import PlanforgeError
from planforge.graph.reference import Reference
from planforge.io import folders

# Protobuf stops at 2 GB, and needs several copies of a model in memory well before that.
_INLINE_LIMIT = 1 << 30
_SLOW_INLINE = 16 << 20  # a side file is written several times as fast


def load(path: Path) -> ir.Model:
    """Loads a file, or the model in a folder. Weights in side files stay on disk."""
    file = path / ONNX_FILE if path.is_dir() else path
    try:
        model = ir.load(file, format="protobuf")
    except DecodeError:
        model = None
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise PlanforgeError(
            f"{file} is not a valid ONNX model: {cause}.\nFix: export it again. If a name is "
            "used twice, choose other `output_names`, as PyTorch does not keep them apart."
        ) from None
    if model is None or not model.graph.outputs:
        raise PlanforgeError(
            f"{file} is not an ONNX model. If it is a Git LFS pointer, run `git lfs pull`."
        )
    return model


def weights(model: ir.Model) -> list[ir.TensorProtocol]:
    tensors = (v.const_value for graph in model.graphs() for v in graph.initializers.values())
    return [tensor for tensor in tensors if tensor is not None]


def is_large(model: ir.Model) -> bool:
    return sum(tensor.nbytes for tensor in weights(model)) > _INLINE_LIMIT


def save(model: ir.Model, folder: Path, side_file: bool = False) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if side_file or is_large(model):
        # Shape inference reads small tensors, and cannot follow them into a side file.
        ir.save(
            model, folder / ONNX_FILE, external_data=f"{ONNX_FILE}.data", size_threshold_bytes=1024
        )
    else:
        ir.save(ir.external_data.load_to_model(model), folder / ONNX_FILE)


def save_edited(model: ir.Model, origin: Path, folder: Path) -> None:
    """Saves a model that was loaded from `origin`, linking its side file, not rewriting it.

    Until `folder` is deleted, only a runtime can read those weights.
    """
    inline = sum(t.nbytes for t in weights(model) if not isinstance(t, ir.ExternalTensor))
    if inline > (_INLINE_LIMIT if side_files(model) else _SLOW_INLINE):
        save(model, folder, side_file=True)
        return
    for name in side_files(model):
        folders.hard_link(origin / name, folder / name)
    ir.save(model, folder / ONNX_FILE)


def side_files(model: ir.Model) -> list[str]:
    """The files that hold the model's external weights, relative to its folder."""
    return sorted({str(t.location) for t in weights(model) if isinstance(t, ir.ExternalTensor)})


def check_side_files(model: ir.Model, folder: Path) -> None:
    """ONNX refuses weights that could be another file in disguise, but only once they are read."""
    for name in side_files(model):
        file = folder / name
        if not file.is_file():
            raise PlanforgeError(f"the model keeps weights in {file}, which is missing.")
        if file.stat().st_nlink > 1 or not file.resolve().is_relative_to(folder.resolve()):
            raise PlanforgeError(
                f"{file} is a link or lies outside the model's folder, so ONNX will not read it.\n"
                "Fix: put a copy beside the model. If DVC made the link, run "
                "`dvc config cache.type reflink,copy` and `dvc checkout --relink`."
            )


@contextlib.contextmanager
def scratch_reference(model: ir.Model, origin: Path, guide: bool = False) -> Iterator[Reference]:
    """For an edited copy of the model in the folder `origin`."""
    with tempfile.TemporaryDirectory() as scratch:
        save_edited(model, origin, Path(scratch))
        yield Reference(Path(scratch), guide)
