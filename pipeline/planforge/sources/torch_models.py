"""A PyTorch module with its weights: the user's own, or one from the hub."""

import json
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from planforge import hub, user_code
from planforge.errors import ConfigError, PlanforgeError
from planforge.io import digests
from planforge.locating import Locate
from planforge.sources.settings import InputSettings, ModelSettings

_AUDIO_SAMPLES = "samples"
_EXAMPLE_SIZES = {_AUDIO_SAMPLES: 8000}  # convolutions shorten a recording some hundred times


@dataclass(frozen=True)
class TorchModel:
    module: Any
    inputs: dict[str, InputSettings]
    origin: dict[str, str]
    outputs: tuple[str, ...] = ()
    example: dict[str, int] = field(default_factory=dict)
    unset: dict[str, Any] = field(default_factory=dict)  # parameters that the files lack


def load(settings: ModelSettings, locate: Locate) -> TorchModel:
    torch.manual_seed(0)  # weights that no checkpoint sets must not differ from run to run
    model = {"torch": _own, "transformers": _transformers, "timm": _timm}[settings.source](
        settings, locate
    )
    if settings.checkpoint:
        path = locate(settings.checkpoint)
        _restore(model.module, path)
        model.unset.clear()
        model.origin.update(checkpoint=path.name, sha256=digests.of_file(path))
    if settings.repo:
        model.origin.update(repo=settings.repo, revision=str(settings.revision))
    model.module.float().eval()
    return model


def _own(settings: ModelSettings, locate: Locate) -> TorchModel:
    name = str(settings.module)
    make = user_code.load("model.module", name)
    module = (
        make
        if isinstance(make, torch.nn.Module)
        else user_code.call(name, lambda: make(**settings.args))
    )
    if not isinstance(module, torch.nn.Module):
        problem = f"it gives a {type(module).__name__}."
        raise ConfigError("model.module", name, problem, "name an nn.Module, or what makes one.")
    return TorchModel(module, settings.inputs, {"module": name})


def _transformers(settings: ModelSettings, locate: Locate) -> TorchModel:
    import transformers

    transformers.logging.disable_progress_bar()
    name = settings.repo or str(locate(str(settings.path)))
    pinned = {"revision": settings.revision, "trust_remote_code": False}

    def fetch() -> Any:
        config = transformers.AutoConfig.from_pretrained(name, **pinned)
        kind = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModel)
        kind = getattr(transformers, settings.architecture) if settings.architecture else kind
        # Eager attention exports as the plain ops that runtimes know how to fuse.
        return kind.from_pretrained(
            name,
            output_loading_info=True,
            **{"attn_implementation": "eager", **pinned, **settings.args},
        )

    module, report = user_code.call(f"loading {name}", fetch)
    unset = {key: one for key, one in module.named_parameters() if key in report["missing_keys"]}
    origin = {"class": type(module).__name__}
    if settings.encoder:
        if not module.config.is_encoder_decoder:
            problem = f"{origin['class']} is no encoder-decoder model."
            raise ConfigError("model.encoder", True, problem, "remove it.")
        module = module.get_encoder()
    inputs = settings.inputs
    if not inputs and module.main_input_name == "input_ids":
        names = ["input_ids", "attention_mask"]
        names += ["token_type_ids"] * (getattr(module.config, "type_vocab_size", 0) > 1)
        inputs = dict.fromkeys(names, InputSettings(["batch", "sequence"], "int64"))
    elif not inputs and module.main_input_name == "pixel_values":
        size = getattr(module.config, "image_size", 224)
        size = [size, size] if isinstance(size, int) else list(size)
        inputs = {
            "pixel_values": InputSettings(
                ["batch", getattr(module.config, "num_channels", 3), *size]
            )
        }
    elif not inputs and module.main_input_name == "input_values":
        inputs = {"input_values": InputSettings(["batch", _AUDIO_SAMPLES])}
    elif not inputs and hasattr(module.config, "num_mel_bins"):
        frames = 2 * getattr(module.config, "max_source_positions", 0) or "frames"
        shape = ["batch", module.config.num_mel_bins, frames]
        inputs = {module.main_input_name: InputSettings(shape)}
    elif not inputs:
        raise ConfigError("model.inputs", {}, "this model has no default.", "describe its inputs.")
    if hasattr(module.config, "use_cache"):
        module.config.use_cache = False
    return TorchModel(module, inputs, origin, example=_EXAMPLE_SIZES, unset=unset)


def _timm(settings: ModelSettings, locate: Locate) -> TorchModel:
    import timm

    def file(name: str) -> Path:
        if settings.repo:
            return hub.download(settings.repo, settings.revision, name)
        return locate(str(settings.path)) / name

    config, weights = json.loads(file("config.json").read_bytes()), file("model.safetensors")
    pretrained = config["pretrained_cfg"]
    arguments = {
        "num_classes": config["num_classes"],
        **config.get("model_args", {}),
        **settings.args,
    }
    name = ".".join(filter(None, (config["architecture"], pretrained.get("tag"))))
    module = user_code.call(
        f"creating {name}", lambda: timm.create_model(name, exportable=True, **arguments)
    )
    if not settings.checkpoint:
        _restore(module, weights)
    inputs = settings.inputs or {"image": InputSettings(["batch", *pretrained["input_size"]])}
    return TorchModel(module, inputs, {"architecture": name}, ("logits",))


def _restore(module: Any, path: Path) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        if path.suffix == ".safetensors":
            state = load_file(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, SafetensorError, RuntimeError, EOFError, LookupError):
        raise PlanforgeError(
            f"{path} is damaged or holds Python objects, which are never loaded. "
            "Save just the weights: torch.save(model.state_dict(), path)."
        ) from None
    for key in ("state_dict", "model_state_dict", "model"):  # as training loops wrap them
        if isinstance(state, dict) and isinstance(state.get(key), dict):
            state = state[key]
    if isinstance(state, dict) and not state.keys() & module.state_dict().keys():
        state = {k.removeprefix("module.").removeprefix("_orig_mod."): v for k, v in state.items()}
    try:
        module.load_state_dict(state)
    except (RuntimeError, TypeError) as error:
        raise PlanforgeError(f"{path} does not fit the model. {error}") from None
