"""TensorRT 10's refitter as documented. TensorRT-RTX builds no refittable plan without a GPU."""

import enum
from types import SimpleNamespace

import numpy as np

from planforge.backends.tensorrt.library import Library

DataType = enum.Enum("DataType", "FLOAT HALF")
WeightsRole = enum.Enum("WeightsRole", "KERNEL BIAS")
TensorLocation = enum.Enum("TensorLocation", "HOST DEVICE")


class Weights:
    def __init__(self, *given):
        self.given = given  # an array, or a type, an address and a count


class OldRefitter:
    """As in 8.6. The engine combines `w` with `b`, so neither can be refitted alone."""

    max_threads = 1

    def __init__(self, engine, logger):
        self.engine, self.staged = engine, {}
        engine.refitter = self

    def get_all_weights(self):
        return [name for name in self.engine.weights if name not in self.engine.unnamed]

    def get_missing_weights(self):
        return sorted({"w", "b"} - set(self.staged)) if {"w", "b"} & set(self.staged) else []

    def get_all(self):
        return ["dense", "dense"], [WeightsRole.KERNEL, WeightsRole.BIAS]

    def set_named_weights(self, name, weights, location=TensorLocation.HOST):
        self.staged[name] = weights.given if location is TensorLocation.DEVICE else weights.given[0]
        return True

    def set_weights(self, layer, role, weights):
        return self.set_named_weights("w" if role is WeightsRole.KERNEL else "b", weights)

    def refit_cuda_engine(self):
        self.engine.weights |= self.staged
        return not self.engine.fails


class Refitter(OldRefitter):
    weights_validation = True

    def get_weights_prototype(self, name):
        return SimpleNamespace(size=self.engine.weights[name].size, dtype=DataType.FLOAT)

    def get_weights_location(self, name):
        return (
            TensorLocation.DEVICE if isinstance(self.staged[name], tuple) else TensorLocation.HOST
        )

    def unset_named_weights(self, name):
        return self.staged.pop(name, None) is not None

    def refit_cuda_engine_async(self, stream):
        self.engine.stream = stream
        return self.refit_cuda_engine()


class OnnxParserRefitter:
    def __init__(self, refitter, logger):
        self.refitter = refitter

    def refit_from_file(self, path):
        import onnx

        for tensor in onnx.load(path).graph.initializer:
            self.refitter.staged[tensor.name] = onnx.numpy_helper.to_array(tensor)
        return True


def library_and_engine(old=False):
    library = object.__new__(Library)
    kinds = (DataType, WeightsRole, TensorLocation, Weights, *[OnnxParserRefitter] * (not old))
    library.trt = SimpleNamespace(
        __version__="8.6.0" if old else "10.0.0",
        Refitter=OldRefitter if old else Refitter,
        **{kind.__name__: kind for kind in kinds},
    )
    library.errors, library.logger = [], None
    weights = {name: np.zeros(2, np.float32) for name in ("w", "b", "alone")}
    engine = SimpleNamespace(refittable=True, weights=weights, fails=False, unnamed=())
    engine.serialize = lambda: b"".join(a.tobytes() for a in engine.weights.values())
    library.deserialize = lambda plan, spec: (None, engine)
    return library, engine
