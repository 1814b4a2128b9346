"""`data.tokenizer` and `model.embedding`, from a model's files."""

import posixpath
from collections.abc import Callable
from pathlib import Path
from typing import Any

from planforge import user_code
from planforge.data.formats import tokenizing
from planforge.data.settings import VOCABULARY_CONFIG
from planforge.errors import PlanforgeError
from planforge.project.onboarding.drafted import Drafted
from planforge.project.onboarding.model_files import ModelFiles, is_installed

_CONVERTED = "tokenizer.json"
_PROBES = (
    ("Héllo,  WORLD! It's 3.14 km to Zürich's café_1 東京 😀", None),
    ("Who wrote it?", "Nobody knows; unpronounceable."),
)
# In the order in which sentence-transformers joins them: the key, the mode's name, and ours.
_POOLINGS = (
    ("cls_token", "cls", "first"),
    ("max_tokens", "max", "max"),
    ("mean_tokens", "mean", "mean"),
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens", "mean_sqrt_len"),
    ("weightedmean_tokens", "weightedmean", None),
    ("lasttoken", "lasttoken", "last"),
)

Spell = Callable[[Path], str]  # a local path as the config has it


def tokenizer(files: ModelFiles, found: Drafted, spell: Spell, ask_library: bool) -> None:
    """With `ask_library`, the file must tokenize as Transformers does, which may amend it."""
    name = "tokenizer.json" if "tokenizer.json" in files.files else None
    if not name and {"vocab.txt", VOCABULARY_CONFIG} <= set(files.files):
        name = "vocab.txt"
    own: dict[str, Any] = {}
    is_there = name or {"vocab.txt", "vocab.json", VOCABULARY_CONFIG} & set(files.files)
    if is_there and (ask_library or not name) and is_installed("transformers"):
        if name == "vocab.txt":
            files.fetch(VOCABULARY_CONFIG)
        theirs = _library_tokenizer(files)
        if not name or _tokens(tokenizing.as_json(files.fetch(name))) != _tokens(theirs):
            found.files[_CONVERTED], own = theirs, {"path": _CONVERTED}
            found.note(f"{_CONVERTED} is the tokenizer as Transformers builds it")
    if name and not own:
        pinned = files.commit and {"repo": files.commit.repo, "revision": files.commit.revision}
        own = pinned | {"path": name} if pinned else {"path": spell(files.fetch(name))}
    if not own:
        return
    sentences, prompts = (
        files.json(f"{stem}.json")
        for stem in ("sentence_bert_config", "config_sentence_transformers")
    )
    own["max_length"] = sentences.get("max_seq_length") or _longest(files)
    if sentences.get("do_lower_case"):
        own["lowercase"] = True
    if prefix := (prompts.get("prompts") or {}).get(prompts.get("default_prompt_name")):
        own["prefix"] = prefix
    found.data["tokenizer"] = own


def _library_tokenizer(files: ModelFiles) -> str:
    import transformers

    name, pinned = files.pretrained

    def converted() -> str:
        loaded = transformers.AutoTokenizer.from_pretrained(name, **pinned)
        return str(loaded.backend_tokenizer.to_str())

    return str(user_code.call(f"loading the tokenizer of {name}", converted))


def _tokens(content: str) -> list[Any]:
    from tokenizers import Tokenizer

    loaded = Tokenizer.from_str(content)
    loaded.no_padding()
    loaded.no_truncation()
    return [(one.ids, one.type_ids) for one in (loaded.encode(*probe) for probe in _PROBES)]


def _longest(files: ModelFiles) -> int:
    own, config = files.json(VOCABULARY_CONFIG), files.json("config.json")
    positions = config.get("max_position_embeddings") or config.get("n_positions") or 0
    positions -= 2 * (positions % 8 == 2)  # RoBERTa's positions start at 2
    limits = (own.get("model_max_length"), own.get("max_len"), positions)
    return min((int(n) for n in limits if n and n < 1e9), default=128)  # 1e30 means unknown


def embedding(files: ModelFiles, spell: Spell) -> dict[str, Any] | None:
    """The modules that follow the transformer in a sentence-transformers model."""
    modules = [(m["type"].rpartition(".")[2], m["path"]) for m in files.json("modules.json")]
    kinds = [kind for kind, _ in modules]
    if "Pooling" not in kinds and set(kinds) <= {"Transformer"}:
        return None
    usual = ["Transformer", "Pooling", *["Dense"] * kinds.count("Dense"), "Normalize"]
    if kinds not in (usual, usual[:-1]) or modules[0][1]:
        raise _unknown(files, f"the modules {', '.join(kinds)}")
    config = files.json(f"{modules[1][1]}/config.json")
    named = config.get("pooling_mode") or [
        n for k, n, _ in _POOLINGS if config.get(f"pooling_mode_{k}")
    ]
    ours = {name: mode for _, name, mode in _POOLINGS}
    modes = [ours.get(name) for name in ([named] if isinstance(named, str) else named)]
    if not (modes and all(modes) and config.get("include_prompt", True)):
        raise _unknown(files, f"the pooling {config}")
    own: dict[str, Any] = {"pooling": modes, "normalize": "Normalize" in kinds}
    for folder in (path for kind, path in modules if kind == "Dense"):
        function = files.json(f"{folder}/config.json").get("activation_function", "Tanh")
        activation, weights = (
            function.rpartition(".")[2].lower(),
            posixpath.join(folder, "model.safetensors"),
        )
        if activation not in ("tanh", "relu", "sigmoid", "identity") or weights not in files.files:
            raise _unknown(files, f"a layer with {function}, or without {weights}")
        path = weights if files.commit else spell(files.fetch(weights))
        own.setdefault("dense", []).append({"path": path, "activation": activation})
    return own


def _unknown(files: ModelFiles, what: str) -> PlanforgeError:
    return PlanforgeError(
        f"{files.name} has {what}, which planforge cannot put into the graph. Wrap the whole "
        "model in a module of your own, with model.source=torch."
    )
