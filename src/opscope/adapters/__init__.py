"""Framework adapters: the only code that imports a framework. An adapter is loaded when the program imports its
framework.
"""

import os

FRAMEWORK_PACKAGES = ("torch", "onnxruntime", "openvino", "mindspore")
"""The top-level packages for which there is an adapter."""

GRAPH_RUNTIMES = ("onnxruntime", "openvino", "reference")

RERUN_MODULES = {"pytorch": ("torch", "opscope.adapters.pytorch.replay.high_precision_rerun", "aten.")}
"""Maps a run's framework to its package name, the module that defines `rerun_operator`, and the type prefix of its
built-in operators.
"""
RERUN_MODULES |= dict.fromkeys(GRAPH_RUNTIMES, ("onnx", "opscope.adapters.onnx.reference_runtime", ""))


def disable_telemetry() -> None:
    """Disable the telemetry of ONNX Runtime and OpenVINO. Call this before either is imported."""
    os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}
