"""Texts to a model's inputs."""

import json
from pathlib import Path

import numpy as np
from tokenizers import BertWordPieceTokenizer, Tokenizer

from planforge import hub
from planforge.data.sample import Row, Sample
from planforge.data.settings import VOCABULARY_CONFIG, TokenizerSettings
from planforge.errors import ConfigError, PlanforgeError
from planforge.io.records import plain
from planforge.locating import Locate
from planforge.shapes.signature import Signature

# A word in an input's name -> the part of the encoding that it takes.
_PARTS = {
    "mask": "attention_mask",
    "type": "type_ids",
    "segment": "type_ids",
    "position": "position",
}


class TextEncoder:
    def __init__(self, settings: TokenizerSettings, locate: Locate, signature: Signature) -> None:
        self._tokenizer = _load(_find(settings, locate))
        self._parts = {
            spec.name: next((p for word, p in _PARTS.items() if word in spec.name.lower()), "ids")
            for spec in signature.inputs
        }
        ids = [spec for spec in signature.inputs if self._parts[spec.name] == "ids"]
        if len(ids) != 1 or any(len(spec.dims) != 2 for spec in signature.inputs):
            raise PlanforgeError(
                "texts can fill token ids, an attention mask, token types and positions, but the "
                f"model takes {', '.join(map(str, signature.inputs))}. Save its inputs as .npz."
            )
        known = (self._tokenizer.token_to_id(token) for token in ("[PAD]", "<pad>"))
        pad = (self._tokenizer.padding or {}).get("pad_id", next(filter(None, known), 0))
        self._pad_values = {ids[0].name: pad}
        length = ids[0].dims[1]
        if isinstance(length, int):
            self._tokenizer.enable_padding(length=length, pad_id=pad)
            self._tokenizer.enable_truncation(min(length, settings.max_length))
        else:
            self._tokenizer.no_padding()
            self._tokenizer.enable_truncation(settings.max_length)

    def encode(self, row: Row, text: str, pair: str | None = None) -> Sample:
        encoding = self._tokenizer.encode(text, pair and pair.strip())
        feed = {
            name: np.array(
                [range(len(encoding.ids)) if part == "position" else getattr(encoding, part)]
            )
            for name, part in self._parts.items()
        }
        return Sample(feed, (row,), tuple(feed), pad_values=self._pad_values)


def _find(settings: TokenizerSettings, locate: Locate) -> Path:
    if settings.repo:
        path = hub.download(settings.repo, settings.revision, settings.path or "tokenizer.json")
        if path.suffix == ".txt":
            hub.download(settings.repo, settings.revision, VOCABULARY_CONFIG)
        return path
    if not settings.path:
        fix = "set data.tokenizer.path to a tokenizer.json, or its `repo` and `revision`."
        raise ConfigError("data.tokenizer", plain(settings), "texts need a tokenizer.", fix)
    return locate(settings.path)


def _load(path: Path) -> Tokenizer:
    try:
        if path.suffix != ".txt":
            return Tokenizer.from_file(str(path))
        config = json.loads(path.with_name(VOCABULARY_CONFIG).read_bytes())
        tokenizer = BertWordPieceTokenizer(
            str(path),
            lowercase=config.get("do_lower_case", True),
            strip_accents=config.get("strip_accents"),
            handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        )
        return Tokenizer.from_str(tokenizer.to_str())
    except Exception as error:  # the library raises nothing narrower
        raise PlanforgeError(
            f"{path} is neither a tokenizer.json nor a vocab.txt beside its "
            f"{VOCABULARY_CONFIG}: {error}"
        ) from None
