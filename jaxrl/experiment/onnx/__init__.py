"""A policy as an ONNX model, which runs with onnxruntime alone."""
