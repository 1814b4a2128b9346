"""A model's files, read into the settings of `model` and `data`."""

import contextlib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from planforge.errors import PlanforgeError
from planforge.graph import cleanup, default_inputs, interface
from planforge.graph import files as graph_files
from planforge.io import records
from planforge.locating import Locate
from planforge.project.onboarding import image_steps, sentence_modules, text_steps
from planforge.project.onboarding.drafted import Drafted, Spell
from planforge.project.onboarding.model_files import ModelFiles
from planforge.shapes.signature import Signature
from planforge.sources import onnx_file
from planforge.sources.settings import ModelSettings

_GENERATES = re.compile("(ForCausalLM|LMHeadModel|Generation|EncoderDecoderModel|Seq2Seq|ToText)$")


@dataclass(frozen=True)
class ReadModel:
    signature: Signature  # before `model.embedding` or `model.nms`
    graph: Path | None = None
    frozen: tuple[str, ...] = ()  # the inputs that are constants at their default values
    metadata: Mapping[str, str] | None = None


@dataclass(frozen=True)
class ModelReader:
    files: ModelFiles
    given: Mapping[str, Any]  # the overrides of `model`
    found: Drafted
    spell: Spell
    locate: Locate
    scratch: Path

    @property
    def config(self) -> dict[str, Any]:
        """Beside an ONNX file, a config.json may be anyone's."""
        with contextlib.suppress(*[PlanforgeError] * bool(self.files.named_onnx)):
            content = self.files.json("config.json")
            if content.keys() & {"model_type", "architectures", "pretrained_cfg", "id2label"}:
                return dict(content)
        return {}

    @property
    def architecture(self) -> str:
        return str(self.given.get("architecture") or (self.config.get("architectures") or [""])[0])

    def read(self) -> ReadModel:
        files, found, config = self.files, self.found, self.config
        if files.commit and files.commit.is_cached:
            found.note(
                f"warning: the hub cannot be reached, so only the cached files of {files.name} "
                f"were read. Check that they are all: {', '.join(files.files[:20])}"
            )
        is_timm = "pretrained_cfg" in config
        embedding = self._embedding()
        if not (files.named_onnx or embedding):
            self._refuse_loops()
        library = "timm" if is_timm else "transformers"
        graph = files.graph(library)
        if not graph:
            found.model["source"] = library
        if files.commit:
            found.model |= {"repo": files.commit.repo, "revision": files.commit.revision}
        if graph or not files.commit:
            found.model["path"] = graph if files.commit else self.spell(files.fetch(graph or ""))
        image = (
            image_steps.of_timm(config["pretrained_cfg"])
            if is_timm
            else image_steps.of_transformers(files, found)
        )
        if image:
            found.data["image"] = image
        read = self._graph(graph) if graph else self._module(is_timm, bool(embedding))
        if embedding and not any(s.name == "sentence_embedding" for s in read.signature.outputs):
            found.model["embedding"] = embedding
        elif embedding and "dimensions" in embedding:
            found.note(
                f"warning: the model's vectors are meant to be cut to {embedding['dimensions']} "
                "numbers, but its ONNX file returns them whole"
            )
        self._other_items(read.signature, ask_library=not graph)
        if classes := _timm_classes(config) if is_timm else _classes(config):
            found.data["classes"] = classes
        return read

    def _embedding(self) -> dict[str, Any] | None:
        """The user's settings go on top of these, unless they are null."""
        given = self.given.get("embedding", {})
        if not isinstance(given, dict):
            return None
        return (sentence_modules.embedding(self.files, self.spell) or {}) | given or None

    def _refuse_own_code(self, is_pooled: bool) -> None:
        """Transformers would load the nearest class that it has, without the model's own parts."""
        import transformers

        is_plain = is_pooled and "auto_map" not in self.config
        if self.architecture and not (is_plain or hasattr(transformers, self.architecture)):
            raise PlanforgeError(
                f"Transformers {transformers.__version__} has no class {self.architecture}, and "
                f"code from {self.files.name} is never run. Name an ONNX file of the model, wrap "
                "it in a module of your own with model.source=torch, or name a class that "
                "computes the same in model.architecture."
            )

    def _refuse_loops(self) -> None:
        config, name = self.config, self.files.name
        has_decoder = bool(config.get("is_encoder_decoder"))
        is_bare = has_decoder and self.architecture.endswith("Model")
        if not (_GENERATES.search(self.architecture) or is_bare):
            return
        encoders = [file for file in self.files.files if file.endswith("encoder_model.onnx")]
        if has_decoder and self.given.get("encoder"):
            return
        if encoders:
            fix = f"To ship its encoder, which runs once, use --model {name}/{encoders[0]}"
        elif has_decoder:
            fix = "To ship its encoder, which runs once, add model.encoder=true."
        else:
            fix = "It has no encoder to ship. Serve it with TensorRT-LLM or ONNX Runtime GenAI."
        raise PlanforgeError(
            f"{name} ({self.architecture}) generates its output in a loop, a token at a time, and "
            f"an engine is one pass through a graph. {fix}"
        )

    def _graph(self, name: str) -> ReadModel:
        commit = self.files.commit
        if commit:
            return read_graph(onnx_file.download(commit.repo, commit.revision, name, self.scratch))
        return read_graph(self.files.fetch(name))

    def _module(self, is_timm: bool, is_pooled: bool) -> ReadModel:
        """It is loaded and run once, which shows its outputs. The export stage traces it."""
        from planforge.sources import torch_export

        own, config, image = self.found.model, self.config, self.found.data.get("image")
        if not is_timm:
            self._refuse_own_code(is_pooled)
        if is_pooled and config.get("is_encoder_decoder"):
            own["encoder"] = True
        elif is_pooled:  # its config may name the head that it was pretrained with
            own["architecture"] = "AutoModel"
        if is_timm and not config.get("num_classes"):
            own["outputs"] = ["embeddings"]
        if image and not is_timm:
            sides = self.found.data["image"].get("size") or ["height", "width"]
            own["inputs"] = {
                "pixel_values": {"shape": ["batch", config.get("num_channels", 3), *sides]}
            }
            if "size" not in image:
                own["example"] = {"height": 160, "width": 224}
        signature = torch_export.outline(
            records.parse(ModelSettings, own | dict(self.given)), self.locate
        )
        names = [spec.name for spec in signature.outputs]
        heads = [name for name in names if "hidden_state" not in name and name != "pooler_output"]
        kept = names[:1] if is_pooled else heads or names
        if kept != names:
            own["outputs"] = kept
        return ReadModel(
            Signature(signature.inputs, tuple(s for s in signature.outputs if s.name in kept))
        )

    def _other_items(self, signature: Signature, ask_library: bool) -> None:
        sound = self.files.processor("feature_extractor", "audio_processor")
        if "sampling_rate" in sound and len(signature.inputs[0].dims) == 2:
            normalize = bool(sound.get("do_normalize", True))
            self.found.data["audio"] = {"rate": sound["sampling_rate"], "normalize": normalize}
        elif all(len(spec.dims) == 2 for spec in signature.inputs):
            takes_types = any(spec.name == "token_type_ids" for spec in signature.inputs)
            text_steps.tokenizer(self.files, self.found, self.spell, ask_library, takes_types)


def read_graph(path: Path, overridden: Collection[str] = ()) -> ReadModel:
    model: ir.Model = graph_files.load(path)
    metadata = dict(model.metadata_props)
    frozen = default_inputs.freeze(model, overridden)
    cleanup.normalize(model)
    return ReadModel(interface.signature(model), path, frozen, metadata)


def _classes(config: Mapping[str, Any]) -> list[str]:
    labels = config.get("id2label") or {}
    if not (isinstance(labels, dict) and all(index.isdecimal() for index in labels)):
        raise PlanforgeError(
            "id2label in the model's config.json must map each class's number to its name, as in "
            '{"0": "cat", "1": "dog"}. Correct it, or remove it.'
        )
    named = {int(index): str(name) for index, name in labels.items()}
    if all(name == f"LABEL_{index}" for index, name in named.items()):
        return []
    return [named.get(index, f"LABEL_{index}") for index in range(max(named) + 1)]


def _timm_classes(config: Mapping[str, Any]) -> list[str]:
    if names := config.get("label_names") or config["pretrained_cfg"].get("label_names"):
        return list(map(str, names.values() if isinstance(names, dict) else names))
    with contextlib.suppress(ImportError):  # an ONNX file is built without timm
        from timm.data import ImageNetInfo, infer_imagenet_subset

        if subset := infer_imagenet_subset(dict(config)):
            info = ImageNetInfo(subset)
            return [info.index_to_description(index) for index in range(info.num_classes())]
    return []
