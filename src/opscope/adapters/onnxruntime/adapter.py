"""Record the inferences of the `InferenceSession`s that a program creates."""

import functools
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper

from opscope.adapters.onnx.base_adapter import GraphRuntimeAdapter
from opscope.adapters.onnx.runtime_protocols import ModelObserver
from opscope.adapters.onnxruntime import numpy_session
from opscope.adapters.onnxruntime.initializer_overrides import InitializerOverrideTracker
from opscope.adapters.onnxruntime.session_observer_factory import SessionOrigin, create_observer
from opscope.backend.runtime_target import NamedValues
from opscope.recording.recorder import Recorder
from opscope.recording.reversible_monkey_patches import PatchStack


def _convert_feeds_and_results_to_numpy(
    session: Any, output_names: Any, feeds: NamedValues, results: list[Any]
) -> tuple[NamedValues, NamedValues]:
    """Return the inputs and the outputs of an inference as NumPy values by name."""
    input_element_types = {
        node_arg.name: numpy_session.parse_onnxruntime_type_string(node_arg.type).tensor_type.elem_type
        for node_arg in session.get_inputs()
    }
    inputs = {name: numpy_session.from_ort_value(value) for name, value in feeds.items()}
    for name, value in inputs.items():
        # The runtime also accepts nested lists.
        if input_element_types.get(name) and not isinstance(value, np.ndarray):
            inputs[name] = np.array(value, helper.tensor_dtype_to_np_dtype(input_element_types[name]))
    output_names = output_names or [node_arg.name for node_arg in session.get_outputs()]
    return inputs, dict(zip(output_names, map(numpy_session.from_ort_value, results), strict=True))


class OnnxRuntimeAdapter(GraphRuntimeAdapter):
    def __init__(self, recorder: Recorder, patches: PatchStack, main_path: Path | None) -> None:
        super().__init__(recorder, patches, main_path, onnxruntime)
        session_class = onnxruntime.InferenceSession
        self._override_tracker = InitializerOverrideTracker(patches)
        self._origins: weakref.WeakKeyDictionary[Any, SessionOrigin] = weakref.WeakKeyDictionary()
        """Keyed by the native session, which `set_providers` and the fallback after a provider error replace."""
        patches.wrap_function(session_class, "_create_inference_session", self._create_session_and_save_arguments)
        base_class = session_class.__mro__[1]
        for method_name in ("run", "run_with_ort_values"):
            patches.patch_attribute_until_closed(
                base_class, method_name, self._wrap_session_run_with_recording(getattr(base_class, method_name))
            )
        for method_name in ("run_with_iobinding", "run_with_ortvaluevector", "run_async"):
            patches.patch_attribute_until_closed(
                base_class, method_name, self.wrap_method_to_report_unrecorded(getattr(base_class, method_name))
            )

    def _create_session_and_save_arguments(
        self, original: Callable[..., None], session: Any, *args: Any, **kwargs: Any
    ) -> None:
        options = session._sess_options  # `original` replaces them with a copy.
        original(session, *args, **kwargs)
        self.recorder.call_locked_with_error_handling(
            self._save_session_creation_arguments, session, options, args[2] if len(args) > 2 else None
        )

    def _save_session_creation_arguments(
        self, session: Any, options: Any, disabled_optimizers: Iterable[str] | None
    ) -> None:
        origin = self._origins[session._sess] = SessionOrigin.from_session(session)
        origin.disabled_optimizers = set(disabled_optimizers or ())
        origin.overrides = self._override_tracker.get_initializer_overrides(options)

    def _wrap_session_run_with_recording(self, method: Any) -> Any:
        @functools.wraps(method)
        def run_and_record(session: Any, output_names: Any, *args: Any, **kwargs: Any) -> Any:
            results = method(session, output_names, *args, **kwargs)
            feeds: Any = args[0] if args else kwargs.get("input_feed") or kwargs.get("input_dict_ort_values")
            run_options = args[1] if len(args) > 1 else kwargs.get("run_options")

            def create_session_observer(temporary_directory: Path) -> ModelObserver:
                origin = self._origins.get(session._sess) or SessionOrigin.from_session(session)
                return create_observer(session, origin, temporary_directory)

            def get_values() -> tuple[NamedValues, NamedValues]:
                inputs = {**feeds, **self._override_tracker.read_active_lora_parameters(run_options)}
                return _convert_feeds_and_results_to_numpy(session, output_names, inputs, results)

            model_name = Path(getattr(session, "_model_path", None) or "model").name
            self.record_inference(session._sess, model_name, create_session_observer, get_values)
            return results

        return run_and_record
