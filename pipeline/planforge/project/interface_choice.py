"""The `release.interface` that a new project starts with."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from planforge.config.params import Overrides
from planforge.config.schema import Settings
from planforge.data.batches.layout import USUAL_MASKS
from planforge.project.onboarding.model_reading import read_graph
from planforge.shapes.signature import Signature

_FILE = "conf/release/default.yaml"


def allow_packing(
    draft: Path,
    folder: Path,
    signature: Signature | None,
    settings: Settings,
    overrides: Overrides,
    note: Callable[[str], None],
) -> Settings:
    """Writes `loader` for a masked text model, and returns the settings as they then are.

    Without a local file, a tokenizer marks such a model.
    """
    if any(keys == ("release", "interface") for keys, _ in overrides.values):
        return settings
    model, data = settings.model, settings.data
    file = (folder / Path(model.path or "").expanduser()).resolve()
    if model.source == "onnx" and not model.repo and file.is_file():
        inputs = (signature or read_graph(file).signature).inputs
        names = [spec.name for spec in inputs if len(spec.dims) == 2]
        is_masked = any(name.lower() in USUAL_MASKS or name == data.mask for name in names)
    else:
        is_masked = bool(data.tokenizer.path or data.tokenizer.repo)
    if is_masked and data.mask is not None:
        config = draft / _FILE
        config.write_text(config.read_text().replace("interface: plain", "interface: loader"))
        note(
            "release.interface: loader, so that the engine may skip padding. It then runs only "
            f"through planforge.load or Triton's Python backend. For C++, write `plain` in {_FILE}"
        )
        return replace(settings, release=replace(settings.release, interface="loader"))
    return settings
