"""A model from somewhere, as ONNX."""
