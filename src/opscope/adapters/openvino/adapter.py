"""Record the inferences of the OpenVINO models that a program compiles."""

import functools
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import openvino

from opscope.adapters.onnx.base_adapter import GraphRuntimeAdapter
from opscope.adapters.onnx.model_loading_and_subgraphs import load_onnx_model_unless_openvino_ir
from opscope.adapters.openvino import tensor_conversion
from opscope.adapters.openvino.ir_kernel_tracer import get_port_name
from opscope.adapters.openvino.runtime_backend import OpenVinoObserver, OpenVinoRuntime
from opscope.adapters.openvino.state_variables import StateVariables, StateVariableTracker
from opscope.backend.runtime_target import NamedValues
from opscope.recording.recorder import Recorder
from opscope.recording.reversible_monkey_patches import PatchStack

# These may have been set on the `Core`, so they are read back from the compiled model.
_COPIED_PROPERTIES = (
    "INFERENCE_PRECISION_HINT",
    "INFERENCE_NUM_THREADS",
    "EXECUTION_MODE_HINT",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE",
    "KV_CACHE_PRECISION",
)


class _CompiledModelOrigin:
    """The model and the configuration from which a model was compiled. They cannot be queried from the compiled
    model.
    """

    def __init__(self, model: Any, config: Any, compiled_model: openvino.CompiledModel) -> None:
        self.model = Path(model).absolute() if isinstance(model, str | os.PathLike) else model.clone()
        self.name = self.model.name if isinstance(self.model, Path) else model.get_friendly_name()
        self.device = compiled_model.get_property("EXECUTION_DEVICES")[0].strip("()")
        supported_properties = compiled_model.get_property("SUPPORTED_PROPERTIES")
        self.config = {
            key: compiled_model.get_property(key)
            for key in _COPIED_PROPERTIES
            if key in supported_properties and key not in (config or {})
        }
        self.config |= config or {}
        self.config.pop("CACHE_DIR", None)

    def create_observer(self, temporary_directory: Path) -> OpenVinoObserver:
        runtime = OpenVinoRuntime(device=self.device)
        runtime.config = self.config
        is_file = isinstance(self.model, Path)
        observer = (
            runtime.create_observer(
                self.model, load_onnx_model_unless_openvino_ir(self.model, temporary_directory), temporary_directory
            )
            if is_file
            else OpenVinoObserver(runtime, self.model, None)
        )
        observer.release_resources()
        return observer


def _copy_request_inputs_and_outputs(request: Any) -> tuple[NamedValues, NamedValues]:
    """Return copies of the inputs and the outputs of `request` by name."""
    inputs = zip(request.model_inputs, request.input_tensors, strict=True)
    outputs = enumerate(zip(request.model_outputs, request.output_tensors, strict=True))
    return (
        {get_port_name(port): tensor_conversion.to_array(tensor).copy() for port, tensor in inputs},
        {
            get_port_name(output_port) if output_port.get_names() else f"output_{index}": tensor_conversion.to_array(
                output_tensor
            ).copy()
            for index, (output_port, output_tensor) in outputs
        },
    )


class OpenVinoAdapter(GraphRuntimeAdapter):
    def __init__(self, recorder: Recorder, patches: PatchStack, main_path: Path | None) -> None:
        super().__init__(recorder, patches, main_path, openvino)
        self._variable_tracker = StateVariableTracker(patches)
        compile_model, create_request, infer = (
            openvino.Core.compile_model,
            openvino.CompiledModel.create_infer_request,
            openvino.InferRequest.infer,
        )

        def attach_source_to_compiled_model(compiled_model: Any, model: Any, config: Any) -> None:
            compiled_model._opscope_origin = _CompiledModelOrigin(model, config, compiled_model)

        @functools.wraps(compile_model)
        def compile_and_save_source_model(
            core: Any, model: Any, device_name: Any = None, config: Any = None, **kwargs: Any
        ) -> Any:
            compiled_model = compile_model(core, model, device_name, config, **kwargs)
            if not isinstance(model, bytes | io.IOBase):
                recorder.call_locked_with_error_handling(attach_source_to_compiled_model, compiled_model, model, config)
            return compiled_model

        @functools.wraps(create_request)
        def create_request_with_source_model(compiled_model: Any) -> Any:
            request = create_request(compiled_model)
            request._opscope_origin = getattr(compiled_model, "_opscope_origin", None)
            return request

        patches.patch_attribute_until_closed(openvino.Core, "compile_model", compile_and_save_source_model)
        patches.patch_attribute_until_closed(
            openvino.CompiledModel, "create_infer_request", create_request_with_source_model
        )
        patches.patch_attribute_until_closed(openvino.InferRequest, "infer", self._wrap_infer_with_recording(infer))
        for owner in (openvino.InferRequest, openvino.AsyncInferQueue):
            patches.patch_attribute_until_closed(
                owner, "start_async", self.wrap_method_to_report_unrecorded(owner.start_async)
            )
        patches.wrap_function(openvino.InferRequest, "start_async", self._mark_state_assigned_and_start_async)

    def _mark_state_assigned_and_start_async(
        self, original: Callable[..., Any], request: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self.recorder.call_locked_with_error_handling(self._variable_tracker.mark_all_state_variables_assigned, request)
        return original(request, *args, **kwargs)

    def _wrap_infer_with_recording(self, infer: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(infer)
        def infer_and_record(request: Any, *args: Any, **kwargs: Any) -> Any:
            origin, tracker = getattr(request, "_opscope_origin", None), self._variable_tracker
            variables: StateVariables = {}
            if origin and self.recorder.will_record_next_operator:
                self.recorder.call_locked_with_error_handling(
                    lambda: variables.update(tracker.copy_assigned_state_variables(request))
                )
            results = infer(request, *args, **kwargs)
            if origin:
                self.recorder.call_locked_with_error_handling(tracker.mark_all_state_variables_assigned, request)
                self.record_inference(
                    origin,
                    origin.name,
                    origin.create_observer,
                    lambda: _copy_request_inputs_and_outputs(request),
                    variables,
                )
            else:
                self.recorder.add_unobserved_work_note(
                    "A model that was compiled before the recording, or from bytes, was left unrecorded."
                )
            return results

        return infer_and_record
