"""A packed engine behind the model's own inputs and outputs."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from planforge.backends.packer import Packer, extended
from planforge.backends.protocol import Backend, EngineSpec, Layer, Session
from planforge.errors import PlanforgeError
from planforge.io.frames import Array, Arrays
from planforge.shapes.packing import PLACES, PROBE, SLOTS, Packing
from planforge.shapes.signature import Shape, TensorSpec, format_shape


def open_session(backend: Backend, spec: EngineSpec) -> Session:
    session = backend.load(spec.as_built())
    return PackedSession(spec, spec.packs, session) if spec.packs else session


class PackedSession(Session):
    def __init__(self, spec: EngineSpec, packing: Packing, engine: Session) -> None:
        super().__init__(spec)
        self._packing, self._engine = packing, engine
        self._packer = Packer(packing, engine.prefers_few_shapes)
        others = (one for one in spec.signature.inputs if one.name != packing.mask)
        self._floats = [one.name for one in others if "float" in one.dtype]
        self.fork_problem = engine.fork_problem

    def stage(
        self, feed: Mapping[str, Any], from_host: Collection[str] = ()
    ) -> Callable[[], object]:
        """Each call packs the batch again and uploads the result, as `run` must."""
        profile, arrays = self._admit(feed)
        launch = self._engine.stage(self._packed(profile, arrays), (*from_host, SLOTS, PLACES))

        def call() -> object:
            self._packed(profile, arrays)
            return launch()

        return call

    def _take(self, spec: TensorSpec, array: Any) -> Any:
        return self._engine._take(spec, array)

    def _run(self, profile: int, feed: Arrays) -> Arrays:
        length = feed[self._packing.mask].shape[1]
        outputs = self._engine.run(self._packed(profile, feed))
        if self._has_spread_nan(outputs):
            outputs = self._engine.run(self._packed(profile, feed, apart=True))
        for name in self._packing.outputs:
            outputs[name] = np.ascontiguousarray(outputs[name][:, :length])
        return self._own(outputs)

    def _run_on_device(
        self, profile: int, feed: Arrays, to_host: Collection[str]
    ) -> dict[str, Any]:
        packed = functools.partial(self._packed, profile, feed, may_extend=False)
        run = functools.partial(self._engine.run_on_device, to_host=(*to_host, PROBE.name))
        outputs = run(packed())
        if self._has_spread_nan(outputs):
            outputs = run(packed(apart=True))
        return self._own(outputs)

    def _has_spread_nan(self, outputs: Mapping[str, Any]) -> bool:
        """One text's NaN passes attention's mask, to the other texts in its row."""
        return self._packing.has_probe and bool(np.isnan(outputs[PROBE.name]).any())

    def _own(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        return {spec.name: outputs[spec.name] for spec in self.spec.signature.outputs}

    def _packed(
        self, profile: int, feed: Arrays, may_extend: bool = True, apart: bool = False
    ) -> Arrays:
        mask_name = self._packing.mask
        mask: Array = self._engine.on_host(feed[mask_name])
        others = [name for name in self._packing.inputs if name != mask_name]
        for name in others:
            if feed[name].shape[:2] != mask.shape:
                raise PlanforgeError(
                    f"input {name!r} has shape {format_shape(feed[name].shape)}, but {mask_name!r} "
                    f"has {format_shape(mask.shape)}. Pad both to the same length."
                )
        length = mask.shape[1]
        if self._packing.one_length:  # it has no output for each token, which would grow too
            feed, may_extend = feed | {n: self._engine.on_host(feed[n]) for n in others}, True
        for name in self._floats:
            if not np.isfinite(self._engine.on_host(feed[name])).all():
                raise PlanforgeError(
                    f"input {name!r} holds NaN or infinity, which would spread to the other "
                    "sequences of a packed row. Pass finite values, or build with pack_tokens=off."
                )
        if may_extend and all(isinstance(feed[name], np.ndarray) for name in others):
            length = self._packer.length(length, self._packing.longest(self.spec.profiles[profile]))
        longer = {name: extended(feed[name], length) for name in others}
        return feed | longer | self._packer.pack(mask, length, apart)

    def device_memory(self) -> int:
        return self._engine.device_memory()

    def refitter(self, validate: bool, threads: int | None, guard: Any) -> Any:
        return self._engine.refitter(validate, threads, guard)

    def layers(self, feed: Arrays) -> list[Layer]:
        return self._engine.layers(self._packed(*self._admit(feed)))

    def host_array(self, shape: Shape, dtype: Any) -> Array:
        return self._engine.host_array(shape, dtype)

    def _separate(self) -> None:
        self._engine = self._engine.another()

    def _close(self) -> None:
        self._engine.close()
