"""`data.tokenizer`, from a model's files."""

import re
from typing import Any

from planforge import user_code
from planforge.data.formats import tokenizing
from planforge.data.settings import VOCABULARY_CONFIG
from planforge.errors import PlanforgeError
from planforge.project.onboarding import sentence_modules
from planforge.project.onboarding.drafted import Drafted, Spell
from planforge.project.onboarding.model_files import ModelFiles, is_installed

_CONVERTED = "tokenizer.json"
_LEFT = ("left", "Left")
_PROBES = (
    ("Héllo,  WORLD! It's 3.14 km to Zürich's café_1 東京 😀", None),
    ("Who wrote it?", "Nobody knows; unpronounceable."),
    (" A space first,\ta tab\nand a new line ", " and spaces around a second "),
)


def tokenizer(
    files: ModelFiles, found: Drafted, spell: Spell, ask_library: bool, takes_types: bool
) -> None:
    """With `ask_library`, the file must tokenize as Transformers does, which may amend it."""
    name = "tokenizer.json" if "tokenizer.json" in files.files else None
    if not name and {"vocab.txt", VOCABULARY_CONFIG} <= set(files.files):
        name = "vocab.txt"
    own: dict[str, Any] = {}
    is_there = name or {"vocab.txt", "vocab.json", VOCABULARY_CONFIG} & set(files.files)
    is_partial = not name or (name == "vocab.txt" and _has_added_tokens(files))
    if is_there and (ask_library or is_partial) and is_installed("transformers"):
        if name == "vocab.txt":
            files.fetch(VOCABULARY_CONFIG)
        try:
            theirs = _library_tokenizer(files, ask_library and takes_types)
        except PlanforgeError:
            if name or ask_library:
                raise
            # The samples may be arrays, or the user may name a tokenizer.
            found.note(f"the files beside {files.name} make no whole tokenizer")
            return
        if not name or not _agree(tokenizing.as_json(files.fetch(name)), theirs):
            found.files[_CONVERTED], own = theirs, {"path": _CONVERTED}
            found.note(f"{_CONVERTED} is the tokenizer as Transformers builds it")
    elif name and is_partial:
        raise PlanforgeError(
            f"{files.name} adds tokens to its vocab.txt, which only Transformers can read. "
            "Install it, or save a tokenizer.json beside the model."
        )
    if name and not own:
        pinned = files.commit and {"repo": files.commit.repo, "revision": files.commit.revision}
        own = pinned | {"path": name} if pinned else {"path": spell(files.fetch(name))}
    if not own:
        return
    own |= {"max_length": _longest(files)} | sentence_modules.text_settings(files, found)
    stored = files.json("tokenizer.json").get("truncation") or {}
    if files.json(VOCABULARY_CONFIG).get("truncation_side", stored.get("direction")) in _LEFT:
        own["truncation_side"] = "left"
    found.data["tokenizer"] = own


def _has_added_tokens(files: ModelFiles) -> bool:
    listed = (files.json(VOCABULARY_CONFIG).get("added_tokens_decoder") or {}).values()
    added = {*files.json("added_tokens.json"), *(token["content"] for token in listed)}
    return bool(added - {"[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"})


def _library_tokenizer(files: ModelFiles, takes_types: bool) -> str:
    import transformers

    name, pinned = files.pretrained

    def converted() -> str:
        loaded = transformers.AutoTokenizer.from_pretrained(name, **pinned)
        content = str(loaded.backend_tokenizer.to_str())
        if takes_types and "token_type_ids" not in loaded.model_input_names:
            return re.sub(r'"type_id":\d+', '"type_id":0', content)  # as the model then assumes
        return content

    return str(user_code.call(f"loading the tokenizer of {name}", converted))


def _agree(*contents: str) -> bool:
    from tokenizers import Tokenizer

    both = [Tokenizer.from_str(content) for content in contents]
    added = " ".join(t.content for one in both for t in one.get_added_tokens_decoder().values())
    found = []
    for loaded in both:
        loaded.no_padding()
        loaded.no_truncation()
        encoded = (loaded.encode(*probe) for probe in (*_PROBES, (added, None)))
        found.append([(one.ids, one.type_ids) for one in encoded])
    return found[0] == found[1]


def _longest(files: ModelFiles) -> int:
    own, config = files.json(VOCABULARY_CONFIG), files.json("config.json")
    positions = config.get("max_position_embeddings") or config.get("n_positions") or 0
    positions -= 2 * (positions % 8 == 2)  # RoBERTa's positions start at 2
    limits = (own.get("model_max_length"), own.get("max_len"), positions)
    return min((int(n) for n in limits if n and n < 1e9), default=128)  # 1e30 means unknown
