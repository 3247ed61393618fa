"""Execute a stored ATen operator again, export it to ONNX, or write it as a standalone script."""
