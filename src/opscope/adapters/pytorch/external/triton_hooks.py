"""Record each launch of a Triton kernel as one operator."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from opscope.adapters.pytorch.external.kernel_call_wrapper import run_and_record_launch, should_record_launch
from opscope.adapters.pytorch.tracing.call_parser import flatten_tensors
from opscope.adapters.pytorch.tracing.dispatch_mode_stack import hide_wrapper_frame, skip_dynamo_recursively
from opscope.adapters.pytorch.tracing.dispatch_tracer import DispatchTracer
from opscope.recording.reversible_monkey_patches import PatchStack

# An autotuner is wrapped too, so that its trial launches are part of the one operator.
_KERNEL_CLASSES = {
    "triton.runtime.jit": "JITFunction",
    "triton.runtime.autotuner": "Autotuner",
    "triton.runtime.interpreter": "InterpretedFunction",
}


def _unwrap_triton_argument(argument: Any) -> Any:
    """`TensorDescriptor` and `TensorWrapper` keep their tensor in `base`, and `constexpr` its number in `value`."""
    if type(argument).__module__.startswith("triton."):
        return getattr(argument, "base", getattr(argument, "value", argument))
    return tuple(map(_unwrap_triton_argument, argument)) if isinstance(argument, tuple) else argument


def _get_kernel_name(kernel: Any) -> str:
    while hasattr(kernel, "fn"):
        kernel = kernel.fn
    return str(kernel.__name__)


def install_triton_hooks(tracer: DispatchTracer, patches: PatchStack) -> None:
    @skip_dynamo_recursively
    def launch_and_record_triton_kernel(
        original: Callable[..., Any], kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        def run_untraced() -> Any:
            # The interpreter and the autotuner run operators that are not the program's.
            with tracer.suspend_tracing():
                return original(kernel, *args, **kwargs)

        arguments_by_name = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        arguments = {
            name: _unwrap_triton_argument(arguments_by_name[name])
            for name in kernel.arg_names
            if name in arguments_by_name
        }
        if not flatten_tensors(arguments.values()):  # opscope's own scan kernels take no tensor arguments.
            return original(kernel, *args, **kwargs)
        frame = sys._getframe(1).f_back
        while frame and frame.f_globals.get("__name__", "").startswith("triton.runtime."):
            frame = frame.f_back
        return run_and_record_launch(tracer, f"triton.{_get_kernel_name(kernel)}", arguments, frame, run_untraced)

    def patch_triton_kernel_run_method(module_name: str, class_name: str) -> None:
        kernel_class = getattr(sys.modules[module_name], class_name)
        original = kernel_class.run

        @hide_wrapper_frame
        @functools.wraps(original)
        def run_kernel(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or kwargs.get("warmup") or not should_record_launch(tracer):
                return original(kernel, *args, **kwargs)
            return launch_and_record_triton_kernel(original, kernel, args, kwargs)

        patches.patch_attribute_until_closed(kernel_class, "run", run_kernel)

    for module_name, class_name in _KERNEL_CLASSES.items():
        patches.call_after_import(
            module_name, functools.partial(patch_triton_kernel_run_method, module_name, class_name)
        )
