"""The adapter for OpenVINO."""
