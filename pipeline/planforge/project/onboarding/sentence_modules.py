"""What sentence-transformers does around a model, from the files that it saves."""

import posixpath
import re
from typing import Any

from planforge.errors import PlanforgeError
from planforge.project.onboarding.drafted import Drafted, Spell
from planforge.project.onboarding.model_files import ModelFiles

_MODEL_CONFIG = "config_sentence_transformers.json"
_TRANSFORMER_CONFIG = re.compile(r"sentence_[\w-]+_config\.json")  # old ones name the family
_ARGUMENTS = re.compile(r".*_(args|kwargs)|query_expansion")
# In the order in which sentence-transformers joins them: the key, the mode's name, and ours.
_POOLINGS = (
    ("cls_token", "cls", "first"),
    ("max_tokens", "max", "max"),
    ("mean_tokens", "mean", "mean"),
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens", "mean_sqrt_len"),
    ("weightedmean_tokens", "weightedmean", None),
    ("lasttoken", "lasttoken", "last"),
)


def text_settings(files: ModelFiles, found: Drafted) -> dict[str, Any]:
    """For `data.tokenizer`."""
    name = next(filter(_TRANSFORMER_CONFIG.fullmatch, files.files), "")
    transformer, model = files.json(name), files.json(_MODEL_CONFIG)
    for key, value in transformer.items():
        if value and _ARGUMENTS.fullmatch(key):
            raise _unknown(files, f"{key} in {name}")
    prompts = {key: text for key, text in (model.get("prompts") or {}).items() if text}
    prefix = prompts.get(model.get("default_prompt_name"))
    if others := [f"{text!r} for {key}" for key, text in prompts.items() if text != prefix]:
        found.note(
            f"the model has prompts that `predict` does not add: {', '.join(others)}. Set "
            "data.tokenizer.prefix, or leave it empty and start each text with its prompt"
        )
    own = {
        "max_length": transformer.get("max_seq_length"),
        "lowercase": transformer.get("do_lower_case"),
        "prefix": prefix,
    }
    return {key: value for key, value in own.items() if value}


def activation(files: ModelFiles, config: dict[str, Any]) -> str:
    """What a CrossEncoder applies to its scores. Its versions keep that in three places."""
    function = (
        files.json(_MODEL_CONFIG).get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    if not function:
        return "none" if config.get("problem_type") == "regression" else "sigmoid"
    if not function.endswith(("Identity", "Sigmoid")):
        raise _unknown(files, f"the activation {function}")
    return "none" if function.endswith("Identity") else "sigmoid"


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
    for kind, folder in modules[2:]:
        layer = files.json(f"{folder}/config.json")
        tensors = {layer.get(f"module_{end}_name") for end in ("input", "output")}
        if layer.get("use_residual") or tensors - {None, "sentence_embedding"}:
            raise _unknown(files, f"the {kind} module {layer}")
        if kind == "Dense":
            own.setdefault("dense", []).append(_dense(files, folder, layer, spell))
    if size := files.json(_MODEL_CONFIG).get("truncate_dim"):
        own["dimensions"] = size
    return own


def _dense(files: ModelFiles, folder: str, layer: dict[str, Any], spell: Spell) -> dict[str, str]:
    function = layer.get("activation_function", "Tanh")
    name, weights = function.rpartition(".")[2].lower(), posixpath.join(folder, "model.safetensors")
    if name not in ("tanh", "relu", "sigmoid", "identity") or weights not in files.files:
        raise _unknown(files, f"a layer with {function}, or without {weights}")
    return {"path": weights if files.commit else spell(files.fetch(weights)), "activation": name}


def _unknown(files: ModelFiles, what: str) -> PlanforgeError:
    return PlanforgeError(
        f"{files.name} has {what}, which planforge cannot put into the graph. Wrap the whole "
        "model in a module of your own, with model.source=torch."
    )
