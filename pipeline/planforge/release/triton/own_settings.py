"""The part of a `config.pbtxt` that the user writes."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from planforge.errors import PlanforgeError
from planforge.release.triton.protobuf_schema import model_config

_FROM_THE_ENGINE = ("name", "platform", "backend", "input", "output", "default_model_filename")
_UNSET = -(2**31)


@dataclass(frozen=True)
class OwnSettings:
    message: Any
    max_batch_size: int | None  # the message cannot tell 0 from none

    @property
    def schedules(self) -> bool:
        return self.message.WhichOneof("scheduling_choice") is not None


def read_settings(path: Path | None, not_for_python: Collection[str] = ()) -> OwnSettings:
    schema = model_config().ModelConfig
    try:
        text = path.read_text(encoding="utf-8-sig") if path else ""
        message = text_format.Parse(text, schema())
    except (text_format.ParseError, UnicodeError) as error:
        raise PlanforgeError(f"{path} is not a Triton model config: {error} Mend it.") from None
    for field, _ in message.ListFields():
        if field.name in _FROM_THE_ENGINE:
            source = "--name" if field.name == "name" else "the engine"
            raise PlanforgeError(
                f"{path} sets `{field.name}`, which comes from {source}. Remove it."
            )
        if field.name in not_for_python:
            raise PlanforgeError(
                f"{path} sets `{field.name}`, which does not apply to a release that the loader "
                "runs in Triton's Python backend. Remove it."
            )
    size = text_format.Merge(text, schema(max_batch_size=_UNSET)).max_batch_size
    return OwnSettings(message, None if size == _UNSET else size)
