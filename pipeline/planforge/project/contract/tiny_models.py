"""Models that build in seconds, with seeded weights."""

from typing import Any

import numpy as np
import onnx

from planforge.io.frames import Array


def noise(*shape: int, seed: int = 0, scale: float = 1.0) -> Array:
    values = np.random.default_rng([seed, *shape]).standard_normal(shape)
    return np.asarray(values * scale, np.float32)


def from_text(text: str, **weights: Array) -> Any:
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]>' + text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in weights.items())
    for node in model.graph.node:
        node.name = f"{node.output[0]}_node"
    return model


def dense(seed: int = 0) -> Any:
    text = """dense (float[N,16] x) => (float[N,16] y) {
        wide = MatMul(x, w1)  shifted = Add(wide, bias)  active = Relu(shifted)
        y = MatMul(active, w2)
    }"""
    shapes = {"w1": (16, 32), "bias": (32,), "w2": (32, 16)}
    return from_text(text, **{n: noise(*s, seed=seed, scale=0.3) for n, s in shapes.items()})


def convolutional() -> Any:
    """Wide enough for every precision to have something to quantize."""
    text = """convolutional (float[N,3,16,16] x) => (float[N,16] y) {
        stem = Conv<pads=[1,1,1,1]>(x, w0)  active = Relu(stem)
        small = MaxPool<kernel_shape=[2,2], strides=[2,2]>(active)
        inner = Conv<pads=[1,1,1,1]>(small, w1)  features = Relu(inner)
        mean = GlobalAveragePool(features)  flat = Flatten(mean)
        y = Gemm<transB=1>(flat, w2, bias)
    }"""
    convs = {"w0": noise(64, 3, 3, 3, scale=0.2), "w1": noise(64, 64, 3, 3, scale=0.04)}
    return from_text(text, **convs, w2=noise(16, 64, scale=0.2), bias=noise(16, scale=0.1))
