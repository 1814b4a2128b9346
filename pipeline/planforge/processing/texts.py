"""Texts to a model's inputs."""

import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from tokenizers import Encoding, Tokenizer

from planforge.errors import PlanforgeError
from planforge.processing.description import TextSteps
from planforge.processing.encoded import Encoded, Encoder, Tokens, described
from planforge.shapes.signature import Signature

# A word in an input's name -> the part of the encoding that it takes.
_PARTS = {
    "mask": "attention_mask",
    "type": "type_ids",
    "segment": "type_ids",
    "position": "position",
}
_AT_ONCE = 256
_forks: list[None] = []  # a forked child lacks the library's threads, and would wait for them
os.register_at_fork(after_in_child=lambda: _forks.append(None))


class TextEncoder(Encoder):
    def __init__(self, tokenizer: str, steps: TextSteps, signature: Signature) -> None:
        """`tokenizer` is the content of a tokenizer.json."""
        self._tokenizer, self._steps = Tokenizer.from_str(tokenizer), steps
        self._parts = {
            spec: next((p for word, p in _PARTS.items() if word in spec.name.lower()), "ids")
            for spec in signature.inputs
        }
        ids = [spec for spec, part in self._parts.items() if part == "ids"]
        if len(ids) != 1 or any(len(spec.dims) != 2 for spec in signature.inputs):
            raise PlanforgeError(
                "texts can fill token ids, an attention mask, token types and positions, but the "
                f"model takes {', '.join(map(str, signature.inputs))}. Save its inputs as .npz."
            )
        known = (self._tokenizer.token_to_id(token) for token in ("[PAD]", "<pad>"))
        pad = (self._tokenizer.padding or {}).get("pad_id", next(filter(None, known), 0))
        self._pad_values = {ids[0].name: pad}
        length, longest = ids[0].dims[1], steps.max_length
        if isinstance(length, int):
            self._tokenizer.enable_padding(length=length, pad_id=pad)
            longest = min(length, longest)
        else:
            self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(longest, direction=steps.truncation_side)

    def encode(self, item: Any, origin: str) -> Encoded:
        """`item` is a text, or a pair of them."""
        texts = _texts(item, origin)
        try:
            return self._encoded(texts, self._tokenizer.encode(*self._prepared(texts)))
        except TypeError:  # the library's word for a lone surrogate
            raise PlanforgeError(f"{origin} is not valid Unicode. Read it as UTF-8.") from None

    def encode_each(self, items: Iterable[Any]) -> Iterator[Encoded]:
        """On all cores. One core tokenizes far fewer texts a second than a GPU runs."""
        named = ((item, f"item {index}") for index, item in enumerate(items))
        while chunk := list(itertools.islice(named, _AT_ONCE)):
            found = len(chunk) > 1 and not _forks and self._together(chunk)
            yield from found or itertools.starmap(self.encode, chunk)

    def _together(self, chunk: Sequence[tuple[Any, str]]) -> list[Encoded] | None:
        """None if the library refuses one, since it does not say which."""
        texts = list(itertools.starmap(_texts, chunk))
        prepared = [one if len(one) > 1 else one[0] for one in map(self._prepared, texts)]
        try:
            return list(map(self._encoded, texts, self._tokenizer.encode_batch(prepared)))
        except TypeError:
            return None

    def _prepared(self, texts: tuple[str, ...]) -> tuple[str, ...]:
        whole = (self._steps.prefix + texts[0], *texts[1:])
        return tuple(map(str.lower, whole)) if self._steps.lowercase else whole

    def _encoded(self, texts: tuple[str, ...], encoding: Encoding) -> Encoded:
        feed = {
            spec.name: np.array(
                [range(len(encoding)) if part == "position" else getattr(encoding, part)],
                spec.dtype,
            )
            for spec, part in self._parts.items()
        }
        tokens = functools.partial(_tokens, texts, encoding, self._steps.prefix)
        return Encoded(feed, tokens=tokens, pad_values=self._pad_values)


def _texts(item: Any, origin: str) -> tuple[str, ...]:
    texts = tuple(item) if isinstance(item, (tuple, list)) and len(item) == 2 else (item,)
    if odd := [text for text in texts if not isinstance(text, str)]:
        raise PlanforgeError(
            f"{origin} is {described(odd[0])}, but the model takes texts. Pass a string, or a "
            "pair of them."
        )
    return texts


def _tokens(texts: tuple[str, ...], encoding: Encoding, prefix: str) -> Tokens:
    owners, words = (
        np.array([-1 if index is None else index for index in found], int)
        for found in (encoding.sequence_ids, encoding.word_ids)
    )
    offsets = np.array(encoding.offsets, int).reshape(-1, 2)
    offsets[owners == 0] -= len(prefix)
    return Tokens(texts, owners, offsets.clip(0), words, bool(encoding.overflowing))
