"""Wrap the functions of compiled PyTorch extensions, which write to tensors without any call into Python."""

import ctypes
import sys
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch

from opscope.adapters.pytorch.external.extension_discovery import find_loaded_extensions, is_torch_extension
from opscope.adapters.pytorch.external.kernel_call_wrapper import run_and_record_launch, should_record_launch
from opscope.adapters.pytorch.external.reference_replacement import replace_object_references_globally
from opscope.adapters.pytorch.external.unwrapped_call_monitor import install_unwrapped_call_monitor
from opscope.adapters.pytorch.tracing.dispatch_mode_stack import hide_wrapper_frame, skip_dynamo_recursively
from opscope.adapters.pytorch.tracing.dispatch_tracer import DispatchTracer
from opscope.recording.reversible_monkey_patches import PatchStack

_create_instance_method = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(
    ("PyInstanceMethod_New", ctypes.pythonapi)
)
_InstanceMethod = type(_create_instance_method(len))
"""The descriptor in which pybind11 stores a method. Python has no name for it."""


class ExtensionFunctionWrapper:
    """A recording proxy for a built-in function. Like the original, it does not bind as a method and pickles by
    name.
    """

    __slots__ = ("__weakref__", "__wrapped__", "_tracer", "type_name")

    def __init__(self, function: Callable[..., Any], type_name: str, tracer: DispatchTracer) -> None:
        self.__wrapped__, self.type_name, self._tracer = function, type_name, tracer

    @hide_wrapper_frame
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.__wrapped__(*args, **kwargs)
        return self._call_and_record(args, kwargs)

    @skip_dynamo_recursively
    def _call_and_record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        frame, function = sys._getframe(1).f_back, self.__wrapped__
        trampoline = self._tracer.trampolines.get_trampoline(frame)
        if not should_record_launch(self._tracer):
            return trampoline(function, args, kwargs)
        arguments = {f"arg{index}": argument for index, argument in enumerate(args)} | kwargs
        return run_and_record_launch(
            self._tracer, self.type_name, arguments, frame, lambda: trampoline(function, args, kwargs)
        )

    def __getattribute__(self, name: str) -> Any:
        if name in ("__doc__", "__module__", "__name__", "__qualname__", "__self__", "__text_signature__"):
            return getattr(self.__wrapped__, name)
        return object.__getattribute__(self, name)

    def __eq__(self, other: object) -> bool:
        return self.__wrapped__ is getattr(other, "__wrapped__", other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__wrapped__.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ExtensionFunctionWrapper":
        return self


class _ExtensionWrapperRegistry:
    def __init__(self, tracer: DispatchTracer, patches: PatchStack) -> None:
        self._tracer, self._patches = tracer, patches
        self.wrappers: tuple[ExtensionFunctionWrapper, ...] = ()

    def wrap_extension_module_functions(self, module: ModuleType) -> None:
        for name, member in list(vars(module).items()):
            type_name = f"extension.{module.__name__}.{name}"
            if type(member) is ModuleType and member.__name__.startswith(f"{module.__name__}."):
                self.wrap_extension_module_functions(member)
            elif isinstance(member, type) and member.__module__ == module.__name__:
                self._wrap_extension_class_methods(member, type_name)
            elif type(member) is BuiltinFunctionType or type(member).__name__ == "nb_func":
                self.wrappers += (wrapper := ExtensionFunctionWrapper(member, type_name, self._tracer),)
                setattr(module, name, wrapper)

    def _wrap_extension_class_methods(self, extension_class: type, prefix: str) -> None:
        for name, member in list(vars(extension_class).items()):
            if type(member) is _InstanceMethod and (name == "__call__" or not name.startswith("_")):
                wrapper = ExtensionFunctionWrapper(member.__func__, f"{prefix}.{name}", self._tracer)
                self._patches.patch_attribute_until_closed(extension_class, name, _create_instance_method(wrapper))

    def list_original_extension_functions(self) -> tuple[Any, ...]:
        return tuple(wrapper.__wrapped__ for wrapper in self.wrappers)

    def find_still_referenced_raw_functions(self) -> dict[int, str]:
        """Return the type names, by id, of the functions that something other than their wrapper refers to."""
        wrappers = (ExtensionFunctionWrapper(lambda: None, "", self._tracer), *self.wrappers)
        unreferenced_count, *counts = (sys.getrefcount(wrapper.__wrapped__) for wrapper in wrappers)
        referenced = (
            wrapper for wrapper, count in zip(self.wrappers, counts, strict=True) if count > unreferenced_count
        )
        return {id(wrapper.__wrapped__): wrapper.type_name for wrapper in referenced}

    def restore_original_extension_functions(self) -> None:
        if self.wrappers:
            replace_object_references_globally(
                self.wrappers, self.list_original_extension_functions(), ExtensionFunctionWrapper
            )


def install_extension_hooks(tracer: DispatchTracer, patches: PatchStack) -> None:
    extensions = _ExtensionWrapperRegistry(tracer, patches)

    def exec_and_wrap_extension_module(
        execute: Callable[..., None], loader: ExtensionFileLoader, module: ModuleType
    ) -> None:
        execute(loader, module)
        if is_torch_extension(module):
            tracer.recorder.call_locked_with_error_handling(extensions.wrap_extension_module_functions, module)

    patches.callback(extensions.restore_original_extension_functions)
    patches.wrap_function(ExtensionFileLoader, "exec_module", exec_and_wrap_extension_module)
    for module in find_loaded_extensions():
        extensions.wrap_extension_module_functions(module)
    if extensions.wrappers:  # The program may already hold references to the originals, as Apex's optimizers do.
        replace_object_references_globally(
            extensions.list_original_extension_functions(), extensions.wrappers, ExtensionFunctionWrapper
        )
        if names := extensions.find_still_referenced_raw_functions():
            install_unwrapped_call_monitor(tracer, patches, names)
