"""The models as a user would bring them: ONNX files from `torch.onnx.export`.

python -m benchmarks.waiting.exports MODELS NAME...   writes them ahead of a run.
"""

import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from planforge.io import folders


@dataclass(frozen=True)
class Model:
    repo: str
    loader: str  # a class of Transformers
    outputs: tuple[str, ...] = ("logits",)
    image_size: tuple[int, int] = (224, 224)


MODELS = {
    "dinov2": Model("facebook/dinov2-small", "AutoModel", ("pooler_output",)),
    "distilbert": Model(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "AutoModelForSequenceClassification",
    ),
    "resnet50": Model("microsoft/resnet-50", "AutoModelForImageClassification"),
    "vit": Model("google/vit-base-patch16-224", "AutoModelForImageClassification"),
    "bert": Model("google-bert/bert-base-uncased", "AutoModel", ("last_hidden_state",)),
    "reranker": Model("cross-encoder/ms-marco-MiniLM-L6-v2", "AutoModelForSequenceClassification"),
    "detr": Model(
        "facebook/detr-resnet-50",
        "AutoModelForObjectDetection",
        ("logits", "pred_boxes"),
        (480, 640),
    ),
}


def exported(name: str, models: Path) -> Path:
    """The model's folder, which is written if it is missing."""
    if not (models / name).exists():
        with folders.atomic(models / name) as folder:
            _export(name, folder)
    return models / name


def pretrained(name: str, attention: str | None) -> Any:
    import transformers

    loader = getattr(transformers, MODELS[name].loader)
    return loader.from_pretrained(MODELS[name].repo, attn_implementation=attention).eval()


def _export(name: str, folder: Path) -> None:
    import huggingface_hub
    import torch

    model, outputs = pretrained(name, "eager"), MODELS[name].outputs
    feed, axes = {"pixel_values": torch.randn(2, 3, *MODELS[name].image_size)}, {0: "batch"}
    if model.main_input_name == "input_ids":
        ids, axes = torch.ones(2, 16, dtype=torch.long), {0: "batch", 1: "sequence"}
        feed = {"input_ids": ids, "attention_mask": ids.triu()}
        feed |= {"token_type_ids": ids * 0} if hasattr(model.config, "type_vocab_size") else {}
        for file in ("vocab.txt", "tokenizer_config.json"):
            shutil.copyfile(huggingface_hub.hf_hub_download(MODELS[name].repo, file), folder / file)

    class ChosenOutputs(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
            found = self.model(**dict(zip(feed, inputs, strict=True)))
            return tuple(found[output] for output in outputs)

    own_axes = {o: axes if o == "last_hidden_state" else {0: "batch"} for o in outputs}
    torch.onnx.export(
        ChosenOutputs().eval(),
        tuple(feed.values()),
        folder / "model.onnx",
        input_names=list(feed),
        output_names=list(outputs),
        dynamic_axes=dict.fromkeys(feed, axes) | own_axes,
        opset_version=17,
        dynamo=False,
    )


if __name__ == "__main__":
    for chosen in sys.argv[2:]:
        print(exported(chosen, Path(sys.argv[1])))
