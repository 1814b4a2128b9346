"""Tools for ONNX graphs on onnx-ir. None of them is a knob."""
