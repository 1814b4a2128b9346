"""Files from the Hugging Face hub, pinned by commit."""

import re
from pathlib import Path

from planforge.errors import ConfigError, PlanforgeError


class NotInRepository(PlanforgeError):
    pass


def check_revision(section: str, repo: str | None, revision: str | None) -> None:
    if repo and not re.fullmatch(r"[0-9a-f]{40}", revision or ""):
        raise ConfigError(
            f"{section}.revision",
            revision,
            "a branch or tag can move, and the cached stages would not notice.",
            f"use the 40-digit commit that `git ls-remote https://huggingface.co/{repo}` prints.",
        )


def download(repo: str, revision: str | None, filename: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repo, filename, revision=revision))
    except (errors.EntryNotFoundError, OSError, ValueError) as error:
        kind = NotInRepository if isinstance(error, errors.EntryNotFoundError) else PlanforgeError
        reason = str(error).strip().partition("\n")[0]
        raise kind(
            f"{filename} could not be fetched from {repo} at {revision}: {reason}\n"
            "Check the names and the network, or download it and give its local path."
        ) from None
