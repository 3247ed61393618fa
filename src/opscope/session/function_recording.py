"""Record one call each of two PyTorch modules or functions, on the same inputs and from the same random state."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from opscope.adapters.pytorch.adapter import PyTorchAdapter
from opscope.adapters.pytorch.isolated_call import IsolatedCall, require_initialized_weights
from opscope.backend.adapter_protocol import Adapter
from opscope.errors import TargetError
from opscope.recording.options import RecordingOptions
from opscope.session.api import Recording


class _FunctionRecording(Recording):
    torch_adapter: PyTorchAdapter | None = None

    def _install_additional_hooks(self, framework: str, adapter: Adapter) -> None:
        if isinstance(adapter, PyTorchAdapter):
            self.torch_adapter = adapter


def record_function_calls(
    functions: Mapping[str, Callable[..., Any]],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    output_directory: Path,
    options: RecordingOptions,
) -> None:
    """Record each of the two `functions` as one step, into `output_directory` under the name of its key."""
    for function in functions.values():
        require_initialized_weights(function)
    output_names: list[str] = []
    for (side, function), other_function in zip(functions.items(), list(functions.values())[::-1], strict=True):
        call = IsolatedCall(function, other_function, args, kwargs)
        recording = _FunctionRecording(replace(options, out=str(output_directory / side), manual_steps=True))
        with call.preserve_state(), recording:
            if recording.torch_adapter is None:
                raise TargetError(f"the {side} could not be recorded into {recording.path}")
            try:
                output_names = call.run_and_label_outputs(recording.torch_adapter, output_names)
            except Exception as error:
                raise TargetError(f"the {side} raised {type(error).__name__}: {error}") from error
            recording.step()
