"""ONNX passes on onnx-ir."""
