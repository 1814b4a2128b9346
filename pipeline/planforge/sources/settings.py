from dataclasses import dataclass, field
from typing import Any, Literal

from planforge import user_code
from planforge.errors import ConfigError
from planforge.hub import check_revision


@dataclass(frozen=True)
class InputSettings:
    shape: list[int | str]
    """A number for each fixed dimension, and a name for each dynamic one."""
    dtype: Literal["float32", "int64", "int32", "uint8", "bool"] = "float32"
    """The element type."""


@dataclass(frozen=True)
class ModelSettings:
    source: Literal["onnx", "torch", "transformers", "timm"] = "onnx"
    """All but `onnx` need the `torch` extra."""
    path: str | None = None
    """The ONNX file, in the project or in `repo`. For `transformers`, a saved model's folder."""
    repo: str | None = None
    """A repository on the Hugging Face hub."""
    revision: str | None = None
    """The commit of `repo`, in full, so that the model cannot change under the cache."""
    twin: str | None = None
    """An ONNX file without plugin ops that computes the same, to serve as the reference."""
    input_types: dict[str, Literal["float16", "int32", "uint8"]] = field(default_factory=dict)
    """Narrower types for the engine's inputs. `uint8` folds `data.image`'s normalization in."""
    overridden_inputs: list[str] = field(default_factory=list)
    """Inputs with a default value that the samples set. Any other is frozen at its default."""
    module: str | None = None
    """For `torch`: `package.module:name` of an `nn.Module` class, or of a factory for one."""
    args: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for `module`, `from_pretrained` or `timm.create_model`."""
    checkpoint: str | None = None
    """For `torch` and `timm`: weights, as safetensors or a state dict saved by `torch.save`."""
    inputs: dict[str, InputSettings] = field(default_factory=dict)
    """The arguments of `forward`, in order. Only `torch` needs them; hub models have defaults."""
    outputs: list[str] = field(default_factory=list)
    """Names for the results in order, or the keys to keep if `forward` returns a mapping."""
    example: dict[str, int] = field(default_factory=dict)
    """A size to trace each dynamic dimension with. The default is 2 for the batch, otherwise 32."""

    def check(self) -> None:
        needed: dict[str, dict[str, object]] = {
            "onnx": {"path": self.path},
            "torch": {"module": self.module, "inputs": self.inputs},
            "transformers": {"repo": self.repo or self.path},
            "timm": {"repo": self.repo},
        }
        for key, value in needed[self.source].items():
            if not value:
                problem = f"model.source={self.source} needs it."
                raise ConfigError(f"model.{key}", value, problem, "give it a value.")
        for key in ("module", "args", "checkpoint", "inputs", "outputs", "example"):
            if self.source == "onnx" and getattr(self, key):
                problem = "it means nothing for an ONNX file."
                raise ConfigError(f"model.{key}", "set", problem, "remove it, or set model.source.")
        if self.source == "torch":
            user_code.check("model.module", self.module)
        check_revision("model", self.repo, self.revision)

    def local_files(self) -> dict[str, str]:
        """Config key -> path."""
        paths = {
            "path": None if self.repo else self.path,
            "twin": self.twin,
            "checkpoint": self.checkpoint,
        }
        return {f"model.{key}": path for key, path in paths.items() if path}

    def code(self) -> dict[str, str]:
        """Config key -> import path."""
        return {"model.module": self.module} if self.module else {}

    @property
    def libraries(self) -> tuple[str, ...]:
        return () if self.source == "onnx" else ("torch", self.source)
