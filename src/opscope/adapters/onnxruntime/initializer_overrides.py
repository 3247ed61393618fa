"""Track the tensors that a program substitutes for a model's initializers. ONNX Runtime has no getter for any of
them.
"""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
from onnx import TensorProto, external_data_helper, numpy_helper

from opscope.adapters.onnx.model_loading_and_subgraphs import iter_tensor_protos
from opscope.adapters.onnxruntime.numpy_session import from_ort_value
from opscope.backend.runtime_target import NamedValues
from opscope.recording.reversible_monkey_patches import PatchStack


@dataclass
class InitializerOverrides:
    values: dict[str, onnxruntime.OrtValue] = field(default_factory=dict)
    files: dict[str, Any] = field(default_factory=dict)
    """Buffers that replace external data files, by location."""

    def copy(self) -> "InitializerOverrides":
        return InitializerOverrides(dict(self.values), dict(self.files))

    def apply_to(self, proto: onnx.ModelProto) -> None:
        for tensor in iter_tensor_protos(proto.graph):
            if tensor.name in self.values:
                tensor.CopyFrom(numpy_helper.from_array(from_ort_value(self.values[tensor.name]), tensor.name))
            elif (
                tensor.external_data and (info := external_data_helper.ExternalDataInfo(tensor)).location in self.files
            ):
                data_bytes = memoryview(self.files[info.location]).cast("B")[info.offset or 0 :][: info.length]
                tensor.raw_data, tensor.data_location = data_bytes.tobytes(), TensorProto.DEFAULT
                tensor.ClearField("external_data")


class InitializerOverrideTracker:
    def __init__(self, patches: PatchStack) -> None:
        self._overrides: weakref.WeakKeyDictionary[Any, InitializerOverrides] = weakref.WeakKeyDictionary()
        self._lora_parameters: weakref.WeakKeyDictionary[Any, Callable[[], NamedValues]] = weakref.WeakKeyDictionary()
        self._active_adapters: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
        for owner, method_name, callback in (
            (onnxruntime.SessionOptions, "add_initializer", self._add_initializer_override),
            (onnxruntime.SessionOptions, "add_external_initializers", self._add_initializer_overrides),
            (
                onnxruntime.SessionOptions,
                "add_external_initializers_from_files_in_memory",
                self._add_external_data_file_overrides,
            ),
            (onnxruntime.LoraAdapter, "Load", self._register_lora_parameter_reader),
            (onnxruntime.RunOptions, "add_active_adapter", self._track_active_lora_adapter),
        ):
            if hasattr(owner, method_name):  # Older releases lack some.
                patches.wrap_function(owner, method_name, _make_post_call_hook(callback))

    def _add_initializer_override(self, options: Any, name: str, value: Any) -> None:
        self._add_initializer_overrides(options, [name], [value])

    def _add_initializer_overrides(self, options: Any, names: list[str], values: list[Any]) -> None:
        self._overrides.setdefault(options, InitializerOverrides()).values.update(zip(names, values, strict=False))

    def _add_external_data_file_overrides(
        self, options: Any, names: list[str], buffers: list[Any], _lengths: list[int]
    ) -> None:
        self._overrides.setdefault(options, InitializerOverrides()).files.update(zip(names, buffers, strict=False))

    def _register_lora_parameter_reader(self, adapter: Any, path: str) -> None:
        absolute_path = str(Path(path).absolute())

        @functools.cache
        def read_parameters() -> NamedValues:
            content = onnxruntime.AdapterFormat.read_adapter(absolute_path)
            return {name: from_ort_value(value).copy() for name, value in content.get_parameters().items()}

        self._lora_parameters[adapter] = read_parameters

    def _track_active_lora_adapter(self, run_options: Any, adapter: Any) -> None:
        self._active_adapters.setdefault(run_options, []).append(self._lora_parameters.get(adapter, dict))

    def get_initializer_overrides(self, options: Any) -> InitializerOverrides:
        """Return a copy of what has been added to the `SessionOptions` so far."""
        return self._overrides[options].copy() if options in self._overrides else InitializerOverrides()

    def read_active_lora_parameters(self, run_options: Any) -> NamedValues:
        """Return the parameters of the active LoRA adapters, which the runtime passes as further inputs."""
        readers = self._active_adapters[run_options] if run_options in self._active_adapters else ()
        return {name: value for read_parameters in readers for name, value in read_parameters().items()}


def _make_post_call_hook(callback: Callable[..., None]) -> Callable[..., Any]:
    def call_original_then_callback(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        callback(*args, *kwargs.values())
        return result

    return call_original_then_callback
