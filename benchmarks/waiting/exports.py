"""The models as a user would bring them: ONNX files from `torch.onnx.export`."""

import shutil
from pathlib import Path

from planforge.io import folders

# The repository, the class that loads it, and the output to keep.
MODELS = {
    "dinov2": ("facebook/dinov2-small", "AutoModel", "pooler_output"),
    "distilbert": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "AutoModelForSequenceClassification",
        "logits",
    ),
    "resnet50": ("microsoft/resnet-50", "AutoModelForImageClassification", "logits"),
    "vit": ("google/vit-base-patch16-224", "AutoModelForImageClassification", "logits"),
    "reranker": (
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "AutoModelForSequenceClassification",
        "logits",
    ),
    "bert": ("google-bert/bert-base-uncased", "AutoModel", "last_hidden_state"),
}


def exported(name: str, models: Path) -> Path:
    """The model's folder, which is written if it is missing."""
    if not (models / name).exists():
        with folders.atomic(models / name) as folder:
            _export(*MODELS[name], folder)
    return models / name


def _export(repo: str, loader: str, output: str, folder: Path) -> None:
    import huggingface_hub
    import torch
    import transformers

    model = getattr(transformers, loader).from_pretrained(repo, attn_implementation="eager")
    feed, axes = {"pixel_values": torch.randn(2, 3, 224, 224)}, {0: "batch"}
    if model.main_input_name == "input_ids":
        ids, axes = torch.ones(2, 16, dtype=torch.long), {0: "batch", 1: "sequence"}
        feed = {"input_ids": ids, "attention_mask": ids.triu()}
        feed |= {"token_type_ids": ids * 0} if hasattr(model.config, "type_vocab_size") else {}
        for file in ("vocab.txt", "tokenizer_config.json"):
            shutil.copyfile(huggingface_hub.hf_hub_download(repo, file), folder / file)

    class OneOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
            return self.model(**dict(zip(feed, inputs, strict=True)))[output]

    own_axes = axes if output == "last_hidden_state" else {0: "batch"}
    torch.onnx.export(
        OneOutput().eval(),
        tuple(feed.values()),
        folder / "model.onnx",
        input_names=list(feed),
        output_names=[output],
        dynamic_axes=dict.fromkeys(feed, axes) | {output: own_axes},
        opset_version=17,
        dynamo=False,
    )
