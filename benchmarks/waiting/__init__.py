"""The workloads, and their way from an ONNX file to a release."""
