"""What every backend offers. Nothing above this package knows which runtime it has."""

import abc
import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, TypeVar

import numpy as np

from planforge.errors import PlanforgeError
from planforge.io.frames import Array, Arrays
from planforge.routes.knob import Knob
from planforge.shapes import narrowing
from planforge.shapes.packing import KNOB, Packing
from planforge.shapes.profile import Profile, tightest
from planforge.shapes.signature import Shape, Signature, TensorSpec

ONNX_FILE = "model.onnx"
PLAN_FILE = "model.plan"
MAX_CUDA_GRAPHS = 32
_KNOWN_SHAPES = 4096
_Session = TypeVar("_Session", bound="Session")


class Refused(PlanforgeError):
    """The runtime declined this model, route or input."""


class NodeRefused(Refused):
    """The runtime declined a graph. The fields tell of the first node that it named."""

    def __init__(self, message: str, node: str, op: str, reason: str) -> None:
        super().__init__(message)
        self.node, self.op, self.reason = node, op, reason  # some parsers do not know the op


class Unavailable(Refused):
    """The runtime or the GPU is absent, and will be until something is installed."""


class DeviceFault(PlanforgeError):
    """CUDA failed. Such errors can stick to the process, so it must not be used again."""


@dataclass(frozen=True)
class Platform:
    """What an engine is tied to."""

    name: str
    versions: dict[str, str]  # "runtime" is the version of the backend's own library
    device: str
    compute_capability: str | None = None

    @property
    def version(self) -> tuple[int, ...]:
        return tuple(int(part) for part in self.versions["runtime"].split(".") if part.isdigit())


@dataclass(frozen=True)
class Dialect:
    """The graphs that a backend accepts and runs well."""

    max_opset: int
    precisions: tuple[str, ...]  # run natively, so worth searching
    on_request: tuple[str, ...] = ()  # accepted when asked for by name
    quantization: Literal["symmetric", "unsigned"] = "symmetric"  # the Q/DQ form that it fuses
    compiles: bool = False  # a build is slow, and writes its knobs into the engine
    refits_transposed: bool = True  # a refittable engine gets a Gemm's `transB` right
    on_gpu: bool = False
    domains: tuple[str, ...] = ()  # of the ops that it has beyond ONNX's own
    native_attention: bool = False  # it has kernels for ONNX's Attention op

    @property
    def quantizes_halves(self) -> bool:
        """Whether it has Q/DQ on FP16. Without, attention is fused only in a whole block."""
        return self.max_opset >= 19

    @property
    def fuses_any_length(self) -> bool:
        """Whether attention fuses when its length is dynamic. On TensorRT 8.6 it did not."""
        return self.max_opset > 17

    @property
    def kind(self) -> Literal["compiler", "gpu", "cpu"]:
        """What mostly decides whether a rewrite pays."""
        return "compiler" if self.compiles else "gpu" if self.on_gpu else "cpu"


@dataclass(frozen=True)
class BackendInfo:
    platform: Platform
    dialect: Dialect
    knobs: tuple[Knob, ...]


@dataclass(frozen=True)
class EngineSpec:
    """All that building or loading an engine needs, besides the graph."""

    folder: str
    signature: Signature
    profiles: tuple[Profile, ...]
    knobs: dict[str, str] = field(default_factory=dict)  # those left out are at their default
    device: int = 0
    plugins: tuple[str, ...] = ()
    max_cuda_graphs: int = MAX_CUDA_GRAPHS
    stream: int | None = None
    profile_to: str | None = None  # a folder, if the engine is loaded only to time its layers
    packing: Packing | None = None  # how the model is packed, if the knobs say that it is

    @property
    def packs(self) -> Packing | None:
        return self.packing if self.knobs.get(KNOB) == "on" else None

    def as_built(self) -> "EngineSpec":
        """With the inputs and outputs of the engine's file: all that a backend knows."""
        is_narrowed = self.knobs.get(narrowing.KNOB) == "on"
        signature = narrowing.as_narrowed(self.signature) if is_narrowed else self.signature
        if (packing := self.packs) is None:
            return replace(self, signature=signature)
        signature, profiles = packing.signature(signature), map(packing.profile, self.profiles)
        return replace(self, signature=signature, profiles=tuple(profiles), packing=None)


@dataclass(frozen=True)
class RefitRequest:
    engine: str  # the folder with the earlier plan
    weights: str  # a file of frames, with the graph's weights by name
    changed: tuple[str, ...]  # those that differ from the earlier plan's
    biases: dict[str, str] = field(default_factory=dict)  # a convolution -> its bias


@dataclass(frozen=True)
class Layer:
    name: str  # a fused one is named after its parts
    kind: str
    ms: float


@dataclass(frozen=True)
class BuildRequest:
    graph: str  # the folder with model.onnx
    engine: EngineSpec
    node_names: tuple[str, ...] = ()  # some parsers report only a node's position
    precisions: tuple[str, ...] = ()  # the reduced precisions that the graph uses
    keep_fp32: tuple[str, ...] = ()  # tensors that a weakly typed builder must not lower
    timing_cache: str | None = None
    refit: RefitRequest | None = None  # instead of compiling


class Session(abc.ABC):
    """A loaded engine. Tuning, validation and deployment all run engines through this class."""

    prefers_few_shapes = False
    fork_problem: str | None = None  # why a forked child cannot use it

    def __init__(self, spec: EngineSpec) -> None:
        self.spec = spec
        self._profiles: dict[tuple[Shape, ...], int] = {}  # for shapes that were checked before
        self._others: list[Any] = []  # of this one's class

    def another(self: _Session) -> _Session:
        """A session over the same weights, with its own stream and context, for another thread.

        Closing this session closes it too.
        """
        other = copy.copy(self)
        other._others = []
        other._separate()
        self._others.append(other)
        return other

    def host_array(self, shape: Shape, dtype: Any) -> Array:
        """Zeros, in the memory that the engine reads fastest: pinned, for a GPU."""
        return np.zeros(shape, dtype)

    def close(self) -> None:
        while self._others:
            self._others.pop().close()
        self._close()

    def run(self, feed: Mapping[str, Any]) -> Arrays:
        return self._run(*self._admit(feed))

    def run_on_device(
        self, feed: Mapping[str, Any], to_host: Collection[str] = ()
    ) -> dict[str, Any]:
        """The outputs stay on the GPU, in memory that is theirs alone, but for those `to_host`."""
        return self._run_on_device(*self._admit(feed), to_host)

    def stage(
        self, feed: Mapping[str, Any], from_host: Collection[str] = ()
    ) -> Callable[[], object]:
        """A call that runs `feed` and waits for it, with inputs and outputs left on the device.

        Only the inputs named in `from_host` are uploaded by each call.
        """
        profile, arrays = self._admit(feed)
        return lambda: self._run(profile, arrays)

    def on_host(self, array: Any) -> Array:
        """An input that `_take` has returned, as NumPy's."""
        return np.asarray(array)

    def device_memory(self) -> int:
        """The bytes of GPU memory that the engine has taken so far."""
        return 0

    def refitter(self, validate: bool, threads: int | None, guard: Any) -> Any:
        raise Refused(
            "only a TensorRT engine can be refitted in place. For new weights, build again with "
            "tune.search=refit."
        )

    def _family(self: _Session) -> list[_Session]:
        """This session and all that came from it."""
        return [self, *(one for other in self._others for one in other._family())]

    def _run_on_device(
        self, profile: int, feed: Arrays, to_host: Collection[str]
    ) -> dict[str, Any]:
        raise Refused("this release runs on the CPU. Call `run` without `on_device`.")

    def _take(self, spec: TensorSpec, array: Any) -> Any:
        return spec.convert(np.asarray(array, order="C"))

    def _admit(self, feed: Mapping[str, Any]) -> tuple[int, Arrays]:
        signature = self.spec.signature
        signature.check_names(feed)
        arrays = {s.name: self._take(s, feed[s.name]) for s in signature.inputs}
        key = tuple(array.shape for array in arrays.values())
        if (profile := self._profiles.get(key)) is None:
            profile = tightest(self.spec.profiles, arrays)
            signature.sizes(arrays)
            if len(self._profiles) < _KNOWN_SHAPES and not self.spec.profiles[0].values:
                self._profiles[key] = profile
        return profile, arrays

    @abc.abstractmethod
    def layers(self, feed: Arrays) -> list[Layer]:
        """Each layer's time. The session must have `profile_to`, and is spent afterwards."""

    @abc.abstractmethod
    def _run(self, profile: int, feed: Arrays) -> Arrays: ...

    @abc.abstractmethod
    def _separate(self) -> None:
        """In a shallow copy, replaces all that a call changes."""

    @abc.abstractmethod
    def _close(self) -> None: ...


class Backend(Protocol):
    def platform(self, device: int) -> Platform:
        """Quick, and deserializes nothing."""

    def describe(self, device: int) -> BackendInfo: ...

    def warm_up(self, device: int) -> None:
        """Loads what a first build would wait for."""

    def parse(self, request: BuildRequest) -> None:
        """Raises `Refused`, naming the nodes, if the runtime cannot read the graph."""

    def build(self, request: BuildRequest) -> None:
        """Writes the engine's files into `request.engine.folder`."""

    def load(self, spec: EngineSpec) -> Session: ...

    def command(self, request: BuildRequest) -> str | None:
        """How the runtime's own tool would make this build, if it has such a tool."""
