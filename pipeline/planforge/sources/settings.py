from dataclasses import dataclass

from planforge.errors import ConfigError
from planforge.hub import check_revision


@dataclass(frozen=True)
class ModelSettings:
    path: str | None = None
    """The ONNX file: in the project, or in `repo` if that is set."""
    repo: str | None = None
    """A repository on the Hugging Face hub."""
    revision: str | None = None
    """The commit of `repo`, in full, so that the model cannot change under the cache."""

    def check(self) -> None:
        if not self.path:
            raise ConfigError("model.path", self.path, "no model is named.", "name an ONNX file.")
        check_revision("model", self.repo, self.revision)

    def local_files(self) -> dict[str, str]:
        """Config key -> path."""
        return {"model.path": self.path} if self.path and not self.repo else {}
