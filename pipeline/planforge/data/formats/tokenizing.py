"""The tokenizer that the config names."""

import json
from pathlib import Path

from tokenizers import BertWordPieceTokenizer, Tokenizer

from planforge import hub
from planforge.data.settings import VOCABULARY_CONFIG, TokenizerSettings
from planforge.errors import ConfigError, PlanforgeError
from planforge.io.records import plain
from planforge.locating import Locate


def find(settings: TokenizerSettings, locate: Locate) -> Path:
    if settings.repo:
        path = hub.download(settings.repo, settings.revision, settings.path or "tokenizer.json")
        if path.suffix == ".txt":
            hub.download(settings.repo, settings.revision, VOCABULARY_CONFIG)
        return path
    if not settings.path:
        fix = "set data.tokenizer.path to a tokenizer.json, or its `repo` and `revision`."
        raise ConfigError("data.tokenizer", plain(settings), "texts need a tokenizer.", fix)
    return locate(settings.path)


def as_json(path: Path) -> str:
    """In the form of a tokenizer.json, whatever the file is."""
    try:
        if path.suffix != ".txt":
            return str(Tokenizer.from_file(str(path)).to_str())
        config = json.loads(path.with_name(VOCABULARY_CONFIG).read_bytes())
        tokenizer = BertWordPieceTokenizer(
            str(path),
            lowercase=config.get("do_lower_case", True),
            strip_accents=config.get("strip_accents"),
            handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        )
        return str(tokenizer.to_str())
    except Exception as error:  # the library raises nothing narrower
        raise PlanforgeError(
            f"{path} is neither a tokenizer.json nor a vocab.txt beside its "
            f"{VOCABULARY_CONFIG}: {error}"
        ) from None
