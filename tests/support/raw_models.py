"""Tiny models that take texts, images or audio, with the files that lie beside such models."""

import json

import numpy as np
import onnx

from support import graphs, reading

WORDS = reading.WORDS[3:7]
TABLE = graphs.normal(len(reading.WORDS), 16)
TEXTS = [" ".join(np.random.default_rng(n).choice(WORDS, 1 + n % 7)) for n in range(40)]


def text_encoder(output="last_hidden_state", width=16, opset=17, batch="N"):
    """Each token's row of TABLE."""
    shape = f"int64[{batch},T]"
    return graphs.model(
        f"""g ({shape} input_ids, {shape} attention_mask) => (float[{batch},T,{width}] {output}) {{
            {output} = Gather(table, input_ids)
        }}""",
        opset,
        table=TABLE[:, :width],
    )


def rows_of(text):
    return TABLE[[reading.WORDS.index(word) for word in text.split()]]


def save_folder(folder, model, files=()):
    """As Optimum saves a model. `files` maps names to what their JSON holds."""
    folder.mkdir(parents=True)
    onnx.save(model, folder / "model.onnx")
    if model.graph.input[0].name == "input_ids":
        reading.save_tokenizer(folder / "tokenizer.json")
    for name, content in dict(files).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def sentence_modules(*more, **pooling):
    kinds = ("Transformer", "Pooling", *more)
    modules = [
        {"path": f"{index}_{kind}" if index else "", "type": f"sentence_transformers.models.{kind}"}
        for index, kind in enumerate(kinds)
    ]
    return {
        "modules.json": modules,
        "1_Pooling/config.json": pooling or {"pooling_mode_mean_tokens": True},
        "sentence_bert_config.json": {"max_seq_length": 12},
    }


def yolo(found, numbers_first=True, side=32):
    """It finds the same in every image, moved right by its mean. `found` is [candidates, 4 + n]."""
    found = np.asarray(found, np.float32)
    moved = np.zeros_like(found)
    moved[:, 0] = 1
    found, moved = (a.T[None] if numbers_first else a[None] for a in (found, moved))
    return graphs.model(
        f"""g (float[N,3,{side},{side}] images) => (float[N,{found.shape[1]},{found.shape[2]}] y) {{
            flat = Reshape(images, rows)
            mean = ReduceMean<axes=[2]>(flat)
            shift = Mul(mean, moved)
            y = Add(found, shift)
        }}""",
        rows=np.array([0, 1, -1]),
        found=found,
        moved=moved,
    )
