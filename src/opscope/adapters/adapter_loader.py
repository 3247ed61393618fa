"""Import the adapter of a framework on request."""

from opscope.backend.adapter_protocol import AdapterFactory


def load_adapter_class(package: str) -> AdapterFactory:
    """Import and return the adapter for `package`, an entry of `FRAMEWORK_PACKAGES`. This imports `package` too."""
    match package:
        case "torch":
            from opscope.adapters.pytorch.adapter import PyTorchAdapter

            return PyTorchAdapter
        case "onnxruntime":
            from opscope.adapters.onnxruntime.adapter import OnnxRuntimeAdapter

            return OnnxRuntimeAdapter
        case "openvino":
            from opscope.adapters.openvino.adapter import OpenVinoAdapter

            return OpenVinoAdapter
        case "mindspore":
            from opscope.adapters.mindspore.adapter import MindSporeAdapter

            return MindSporeAdapter
    raise ValueError(f"there is no adapter for the package {package!r}")
