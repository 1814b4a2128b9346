"""ONNX Runtime, on CUDA and on the CPU."""
