from dataclasses import dataclass, field
from typing import Any, Literal

from planforge import user_code
from planforge.errors import ConfigError
from planforge.hub import check_revision
from planforge.io.records import plain


@dataclass(frozen=True)
class InputSettings:
    shape: list[int | str]
    """A number for each fixed dimension, and a name for each dynamic one."""
    dtype: Literal["float32", "int64", "int32", "uint8", "bool"] = "float32"
    """The element type."""


@dataclass(frozen=True)
class DenseSettings:
    path: str
    """A sentence-transformers layer's `model.safetensors`, in the project or in `model.repo`."""
    activation: Literal["tanh", "relu", "sigmoid", "identity"] = "tanh"
    """What follows the layer."""


@dataclass(frozen=True)
class EmbeddingSettings:
    pooling: list[Literal["mean", "first", "last", "max", "mean_sqrt_len"]]
    """How the tokens become one vector, `sentence_embedding`. Several are joined end to end."""
    dense: list[DenseSettings] = field(default_factory=list)
    """Linear layers that follow the pooling."""
    normalize: bool = False
    """The vector is scaled to a length of 1."""
    dimensions: int | None = None
    """Only so many of its first numbers are kept, after any scaling."""


@dataclass(frozen=True)
class NmsSettings:
    threshold: float = 0.05
    """The least score of a box that a YOLO engine returns. The gate has its own threshold."""
    iou: float = 0.7
    """A box is dropped if it overlaps a better one of its class by more than this."""
    most: int = 300
    """The most boxes for an image."""


@dataclass(frozen=True)
class ModelSettings:
    source: Literal["onnx", "torch", "transformers", "timm"] = "onnx"
    """All but `onnx` need the `torch` extra."""
    path: str | None = None
    """The ONNX file, in the project or in `repo`. For other sources, a saved model's folder."""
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
    embedding: EmbeddingSettings | None = None
    nms: NmsSettings | None = None
    architecture: str | None = None
    """For `transformers`: the class to load, such as `AutoModel`. By default, the config's."""
    encoder: bool = False
    """For `transformers`: only the encoder of an encoder-decoder model is exported."""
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
            "timm": {"repo": self.repo or self.path},
        }
        for key, value in needed[self.source].items():
            if not value:
                problem = f"model.source={self.source} needs it."
                raise ConfigError(f"model.{key}", value, problem, "give it a value.")
        for key in ("module", "args", "checkpoint", "inputs", "outputs", "example"):
            if self.source == "onnx" and getattr(self, key):
                problem = "it means nothing for an ONNX file."
                raise ConfigError(f"model.{key}", "set", problem, "remove it, or set model.source.")
        for key in ("architecture", "encoder"):
            if self.source != "transformers" and getattr(self, key):
                problem = "only model.source=transformers reads it."
                raise ConfigError(f"model.{key}", getattr(self, key), problem, "remove it.")
        if self.embedding and not self.embedding.pooling:
            raise ConfigError("model.embedding.pooling", [], "it is empty.", "write [mean].")
        if self.embedding and (size := self.embedding.dimensions) is not None and size < 1:
            raise ConfigError(
                "model.embedding.dimensions", size, "it is not positive.", "raise it."
            )
        if (nms := self.nms) and not (0 < nms.threshold < 1 and 0 < nms.iou <= 1 and nms.most > 0):
            fix = "keep `threshold` and `iou` between 0 and 1, and `most` above 0."
            raise ConfigError("model.nms", plain(nms), "a value is out of range.", fix)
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
        for index, layer in enumerate(self.embedding.dense if self.embedding else ()):
            paths[f"embedding.dense.{index}.path"] = None if self.repo else layer.path
        return {f"model.{key}": path for key, path in paths.items() if path}

    def code(self) -> dict[str, str]:
        """Config key -> import path."""
        return {"model.module": self.module} if self.module else {}

    @property
    def libraries(self) -> tuple[str, ...]:
        return () if self.source == "onnx" else ("torch", self.source)
