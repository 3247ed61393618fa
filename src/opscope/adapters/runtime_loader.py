"""Import and construct the graph runtime of a target."""

import contextlib
import importlib.metadata
import re
import sys
from typing import TYPE_CHECKING

from opscope.adapters import disable_telemetry
from opscope.adapters.onnx.runtime_protocols import GraphRuntime
from opscope.backend.runtime_target import RuntimeTarget
from opscope.errors import require_packages

if TYPE_CHECKING:
    from opscope.adapters.openvino.runtime_backend import OpenVinoRuntime


def load_runtime(target: RuntimeTarget) -> GraphRuntime:
    """Return the runtime of `target`. Raise UsageError if a package that it needs is not installed."""
    disable_telemetry()
    match target.name:
        case "onnxruntime":
            require_packages("the target onnxruntime", "onnx", "onnxruntime")
            from opscope.adapters.onnxruntime.runtime_backend import OnnxRuntimeBackend

            return OnnxRuntimeBackend(**target.options)
        case "openvino":
            return load_openvino_runtime(target.options)
        case "reference":
            require_packages("the target reference", "onnx")
            from opscope.adapters.onnx.reference_runtime import OnnxReferenceRuntime

            return OnnxReferenceRuntime()
    raise ValueError(f"the target {target.name!r} is not a graph runtime")


def load_openvino_runtime(options: dict[str, str]) -> "OpenVinoRuntime":
    disable_telemetry()
    require_packages("the target openvino", "onnx", "openvino")
    _block_outdated_telemetry()
    from opscope.adapters.openvino.runtime_backend import OpenVinoRuntime

    return OpenVinoRuntime(**options)


def _block_outdated_telemetry() -> None:
    """Before 2026.5, openvino-telemetry ignores the opt-out variable. OpenVINO uses a stub if it cannot be imported."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        release = re.findall(r"[0-9]+", importlib.metadata.version("openvino-telemetry"))
        if tuple(map(int, release[:2])) < (2026, 5):
            sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
