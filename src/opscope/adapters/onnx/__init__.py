"""Code shared by the adapters of graph runtimes: ONNX models, their inputs, kernel tracing and recording."""
