"""The `release.interface` that a new project starts with."""

from collections.abc import Callable
from pathlib import Path

from planforge.config.params import Overrides
from planforge.config.schema import Settings
from planforge.data.batches.layout import USUAL_MASKS
from planforge.graph import files

_FILE = "conf/release/default.yaml"


def allow_packing(
    draft: Path,
    folder: Path,
    settings: Settings,
    overrides: Overrides,
    note: Callable[[str], None],
) -> None:
    """Writes `loader` for a masked text model. Without a local file, a tokenizer marks one."""
    if any(keys == ("release", "interface") for keys, _ in overrides.values):
        return
    model, data = settings.model, settings.data
    file = (folder / Path(model.path or "").expanduser()).resolve()
    if model.source == "onnx" and not model.repo and file.is_file():
        inputs = (v for v in files.load(file).graph.inputs if len(v.shape or ()) == 2)
        is_masked = any(str(v.name).lower() in USUAL_MASKS or v.name == data.mask for v in inputs)
    else:
        is_masked = bool(data.tokenizer.path or data.tokenizer.repo)
    if is_masked and data.mask is not None:
        config = draft / _FILE
        config.write_text(config.read_text().replace("interface: plain", "interface: loader"))
        note(
            "release.interface: loader, so that the engine may skip padding. It then runs only "
            f"through planforge.load or Triton's Python backend. For C++, write `plain` in {_FILE}"
        )
