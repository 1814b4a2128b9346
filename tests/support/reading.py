"""Reading a user's files without a project around them."""

from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers, processors

from planforge.data.formats.readers import Reader
from planforge.data.settings import DataSettings
from planforge.shapes.signature import Signature, TensorSpec

WORDS = ["[PAD]", "[UNK]", "[SEP]", "good", "bad", "film", "café", ",", ";", '"']


def signature(**shapes):
    """Inputs named `*_ids` or `*_mask` are integers."""
    inputs = (
        TensorSpec(name, "int64" if name.endswith(("ids", "mask")) else "float32", shape)
        for name, shape in shapes.items()
    )
    return Signature(tuple(inputs), (TensorSpec("y", "float32", ("N", 2)),))


def read(path, model, **settings):
    path = path and str(path)
    return list(Reader(DataSettings(path, **settings), Path, model).read(path))


def save_tokenizer(path):
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(
        "$A", "$A [SEP] $B:1", [("[SEP]", WORDS.index("[SEP]"))]
    )
    tokenizer.save(str(path))
    return str(path)
