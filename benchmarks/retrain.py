"""Stands in for retraining, by moving every weight about 5%: retrain.py OLD.onnx NEW.onnx"""

import sys

import numpy as np
import onnx
from onnx import numpy_helper

if __name__ == "__main__":
    model, rng = onnx.load(sys.argv[1]), np.random.default_rng(0)
    for tensor in model.graph.initializer:
        weights = numpy_helper.to_array(tensor)
        if weights.dtype == np.float32 and weights.size > 8:
            moved = weights * (1 + rng.standard_normal(weights.shape, np.float32) / 20)
            tensor.CopyFrom(numpy_helper.from_array(moved, tensor.name))
    onnx.save(model, sys.argv[2])
