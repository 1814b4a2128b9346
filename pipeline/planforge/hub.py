"""Files from the Hugging Face hub, pinned by commit."""

import re
from dataclasses import dataclass
from pathlib import Path

from planforge.errors import ConfigError, PlanforgeError


@dataclass(frozen=True)
class Commit:
    repo: str
    revision: str
    files: tuple[str, ...]
    is_cached: bool = False  # the hub did not answer, so `files` may lack some


def is_commit(revision: object) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{40}", str(revision)))


def check_revision(section: str, repo: str | None, revision: str | None) -> None:
    if repo and not is_commit(revision):
        raise ConfigError(
            f"{section}.revision",
            revision,
            "a branch or tag can move, and the cached stages would not notice.",
            f"use the 40-digit commit that `git ls-remote https://huggingface.co/{repo}` prints.",
        )


def resolve(repo: str, revision: str | None) -> Commit:
    """The commit behind a branch or a tag. Without a network, the hub's local cache answers."""
    from huggingface_hub import model_info, try_to_load_from_cache

    try:
        info = model_info(repo, revision=revision)
    except _failures() as error:
        is_offline = _status(error) is None and not isinstance(error, ValueError)
        cached = is_offline and try_to_load_from_cache(repo, "config.json", revision=revision)
        if not isinstance(cached, str):
            raise _explained(error, repo, revision) from None
        folder = Path(cached).parent
        files = (f.relative_to(folder).as_posix() for f in folder.rglob("*") if f.is_file())
        return Commit(repo, folder.name, tuple(sorted(files)), is_cached=True)
    return Commit(info.id, str(info.sha), tuple(file.rfilename for file in info.siblings or ()))


def download(repo: str, revision: str | None, filename: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repo, filename, revision=revision))
    except errors.RemoteEntryNotFoundError:
        raise PlanforgeError(
            f"{repo} has no file {filename} at {revision}. Check its name."
        ) from None
    except _failures() as error:
        raise _explained(error.__cause__ or error, repo, revision) from None


def _failures() -> tuple[type[Exception], ...]:
    from huggingface_hub import errors

    # The base of its errors is that of its HTTP client, which differs between its versions.
    return (errors.HfHubHTTPError.__bases__[0], OSError, ValueError)


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _explained(error: BaseException, repo: str, revision: str | None) -> PlanforgeError:
    from huggingface_hub import errors

    reason = str(error).strip().partition("\n")[0]
    if isinstance(error, errors.HFValidationError):
        return PlanforgeError(f"{repo} does not exist, and is no name of a repository either.")
    if isinstance(error, errors.GatedRepoError):
        return PlanforgeError(f"{repo} is gated. Accept its terms, and run `hf auth login`.")
    if isinstance(error, errors.RevisionNotFoundError):
        return PlanforgeError(f"{repo} has no branch, tag or commit {revision}. Check its name.")
    if _status(error) in (401, 403, 404):
        return PlanforgeError(
            f"there is no repository {repo} on the hub, or it is closed to you, and no such file "
            "or folder here. Check the name; for a private one, run `hf auth login`."
        )
    return PlanforgeError(
        f"the hub cannot be reached for {repo}: {reason}\nCheck the network, HF_ENDPOINT and "
        "HF_HUB_OFFLINE, or download the model elsewhere and name its folder."
    )
