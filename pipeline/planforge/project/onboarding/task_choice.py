"""The gate's checks: from what the model's files call it, or else from its outputs alone."""

import ast
import contextlib
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from planforge.accuracy import checks
from planforge.accuracy.settings import CheckSettings, GateSettings
from planforge.accuracy.tasks.registry import TASKS
from planforge.accuracy.tasks.retrieval import INT8_LIMIT
from planforge.data.batches.layout import Layout
from planforge.errors import PlanforgeError
from planforge.graph import heads
from planforge.graph.reference import Reference
from planforge.processing import box_layouts, decoding
from planforge.processing.slicing import cut
from planforge.project.onboarding import sentence_modules
from planforge.project.onboarding.drafted import Drafted
from planforge.project.onboarding.model_reading import ModelReader, ReadModel
from planforge.shapes.signature import Signature
from planforge.sources.settings import NmsSettings

Checks = dict[str, dict[str, Any]]


def choose(reader: ModelReader, model: ReadModel) -> None:
    """Fills in the checks, and what else follows from the task."""
    found, signature = reader.found, model.signature
    if "embedding" in found.model:
        found.checks = {"embedding": {"output": heads.EMBEDDING, "limit": INT8_LIMIT}}
        return
    found.checks = _by_head(reader, signature) or _by_outputs(signature)
    if reader.config.get("is_encoder_decoder"):  # a decoder reads the tokens one by one
        for name, check in found.checks.items():
            if check.get("metric", name) == "embedding":
                check["pooling"] = "none"
    if "tokenizer" in found.data and [s.name for s in signature.outputs] == ["last_hidden_state"]:
        found.note(
            "the model's files name no pooling, so it returns a vector for each token. For one "
            "for each text, start again with 'model.embedding={pooling:[mean],normalize:true}'"
        )
    layout = box_layouts.recognise(signature)
    if layout and layout.settings.activation == "none" and not _adopt_yolo(found, model, layout):
        found.checks = {}
    if not found.checks and (advice := _advice(signature)):
        found.note(advice)


def _by_head(reader: ModelReader, signature: Signature) -> Checks:
    """Transformers names its classes after their heads, as in `BertForTokenClassification`."""
    config, head = reader.config, reader.architecture.rpartition("For")[2]
    classes, names = reader.found.data.get("classes", []), [s.name for s in signature.outputs]
    if "logits" not in names:
        return {}
    count = signature.outputs[names.index("logits")].dims[-1]
    head = "ImageClassification" if "pretrained_cfg" in config else head  # timm's
    if head == "ObjectDetection" and "pred_boxes" in names:
        # Under a softmax there is one more class, for no object.
        is_softmax = count == (len(config.get("id2label") or ()) or 2) + 1
        return {"detection": {} if is_softmax else {"detection": {"activation": "sigmoid"}}}
    if head == "TokenClassification" and decoding.is_tagging_scheme(classes):
        return {"entities": {"output": "logits", "names": classes}}
    if head == "CTC":
        return {"wer": {"output": "logits", **_letters(reader, int(count))}}
    if "Classification" not in head or head in ("TokenClassification", "AudioFrameClassification"):
        return {}
    problem = config.get("problem_type")
    if count != 1 and problem not in ("regression", "multi_label_classification"):
        return {"classification": {"output": "logits"}}
    activation = sentence_modules.activation(reader.files, config)
    return {"scores": {"output": "logits", "activation": activation}}


def _letters(reader: ModelReader, count: int) -> dict[str, Any]:
    files = reader.files
    vocabulary, own = files.json("vocab.json"), files.json("tokenizer_config.json")
    vocabulary = vocabulary.get(own.get("target_lang"), vocabulary)
    if not vocabulary or not all(isinstance(index, int) for index in vocabulary.values()):
        raise PlanforgeError(
            f"{files.name} has no vocab.json that lists the letters of its classes."
        )
    letters = {index: text for text, index in vocabulary.items()}
    names = [letters.get(index, "<unk>") for index in range(count)]
    names = ["|" if name == own.get("word_delimiter_token") else name for name in names]
    return {
        "blank": reader.config.get("pad_token_id") or 0,
        "names": [name.lower() if own.get("do_lower_case") else name for name in names],
    }


def _by_outputs(signature: Signature) -> Checks:
    usual, proposed = asdict(CheckSettings()), {}
    for metric, task in TASKS.items():
        for index, check in enumerate(task.propose(signature)):
            written = {key: value for key, value in asdict(check).items() if value != usual[key]}
            named = {"metric": metric} if index else {}
            proposed[f"{metric}_{index + 1}" if index else metric] = named | written
    return proposed


def _adopt_yolo(found: Drafted, model: ReadModel, layout: box_layouts.KnownLayout) -> bool:
    """A model of poses has the same shapes, so its scores must look like probabilities."""
    metadata, spec = model.metadata or {}, model.signature.inputs[0]
    if metadata.get("task", "detect") != "detect" or len(spec.dims) != 4 or not model.graph:
        return False
    size = _literal(metadata, "imgsz") or [640, 640]
    sides = iter(size)
    shape = [
        d if isinstance(d, int) else next(sides, 3) if i else 1 for i, d in enumerate(spec.dims)
    ]
    with contextlib.suppress(PlanforgeError):  # plugins, or a fault that the build reports
        outputs = Reference(model.graph).run({spec.name: np.full(shape, 0.5, spec.dtype)}, "grey")
        scores = cut("", outputs[layout.settings.scores][0], layout.settings.scores_slice)
        if not 0 <= scores.min() <= scores.max() <= 1:
            return False
    is_free = any(isinstance(dim, str) for dim in spec.dims[1:])
    found.data.setdefault("image", {"fit": "letterbox", **({"size": size} if is_free else {})})
    if names := _literal(metadata, "names"):
        found.data.setdefault(
            "classes", list(map(str, names.values() if isinstance(names, dict) else names))
        )
    if layout.settings.nms:
        found.model["nms"] = asdict(NmsSettings())
    return True


def _literal(metadata: Mapping[str, str], key: str) -> Any:
    """Ultralytics stores Python's spelling of each value."""
    with contextlib.suppress(KeyError, ValueError, SyntaxError):
        if isinstance(value := ast.literal_eval(metadata[key]), (list, dict)):
            return value
    return None


def _advice(signature: Signature) -> str:
    defaults = checks.expand(GateSettings(), signature, Layout(), ())
    plain = [c.settings.output for c in defaults if c.settings.metric == "relative" and not c.drift]
    if not plain:
        return ""
    likely = [metric for metric, task in TASKS.items() if task.suits(signature)]
    advice = f"the task is not certain, so {', '.join(map(str, plain))} may be off by only 1%, "
    advice += "which INT8 seldom meets"
    if likely:
        advice += f". Likely tasks: {', '.join(likely)}. Name yours in conf/gate/default.yaml, "
        advice += f"as in `checks: {{{likely[0]}: {{}}}}`"
    return advice
