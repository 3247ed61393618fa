"""Call a module or a function under a recording, without changing the caller's state, and label what it returns."""

import contextlib
import dataclasses
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, Parameter

from opscope.adapters.pytorch import state_snapshot
from opscope.adapters.pytorch.adapter import PyTorchAdapter
from opscope.adapters.pytorch.argument_copy_and_cast import WeightPlacement, copy_arguments
from opscope.adapters.pytorch.compiler.isolated_call_runner import preserve_rng_grad_and_autocast_state
from opscope.errors import UsageError
from opscope.store.schema import AnnotationRow


def _iter_children(item: Any) -> Iterator[tuple[object, Any]]:
    if isinstance(item, Mapping):
        yield from item.items()
    elif isinstance(item, list | tuple):
        yield from enumerate(item)
    elif isinstance(item, Module | ModuleType | type):
        return
    elif dataclasses.is_dataclass(item):
        yield from ((field.name, getattr(item, field.name, None)) for field in dataclasses.fields(item))
    else:
        yield from getattr(item, "__dict__", {}).items()


def _iter_named_tensors(item: Any, name: str, visited_objects: dict[int, Any]) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor in `item` with its path, such as `hidden_states.2`."""
    if isinstance(item, Tensor):
        yield name, item
    elif id(item) not in visited_objects:
        visited_objects[id(item)] = item
        for key, child in _iter_children(item):
            yield from _iter_named_tensors(child, f"{name}.{key}" if name else str(key), visited_objects)


def require_initialized_weights(function: object) -> None:
    module = getattr(function, "__self__", function)
    if isinstance(module, Module) and any(map(torch.nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
        raise UsageError(f"{type(module).__name__} has uninitialized lazy parameters: call it once before comparing it")


class IsolatedCall:
    """One call of `function`, on its own copy of the arguments. `other_function` is what it is compared with."""

    def __init__(
        self, function: Callable[..., Any], other_function: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._function = function
        self._args, self._kwargs = copy_arguments(
            (args, kwargs), WeightPlacement.from_callable(function), WeightPlacement.from_callable(other_function)
        )

    @contextlib.contextmanager
    def preserve_state(self) -> Iterator[None]:
        """Restore the RNG states and the objects that the function can reach, such as buffers, on exit."""
        objects = state_snapshot.find_reachable_objects(self._function, self._args, self._kwargs)
        if isinstance(self._function, Module):  # A forward pass updates no parameter, so their copies would be wasted.
            objects = [item for item in objects if not isinstance(item, Parameter)]
        python_state, numpy_state = random.getstate(), np.random.get_state()
        try:
            with preserve_rng_grad_and_autocast_state(), state_snapshot.restore_object_state_on_exit(objects):
                yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)

    def run_and_label_outputs(self, adapter: PyTorchAdapter, reference_names: Sequence[str]) -> list[str]:
        """Call the function, label each tensor that it returns as an output, and return the names of those tensors.

        Outputs are paired by order, so they are sorted like `reference_names` if they have the same names.
        """
        adapter.disable_model_output_labels()
        result, tracer = self._function(*self._args, **self._kwargs), adapter.tracer
        with tracer.suspend_tracing():
            outputs = dict(_iter_named_tensors(result, "", {}))
            names = list(reference_names if set(reference_names) == set(outputs) else outputs)
            function_name = getattr(self._function, "__name__", type(self._function).__name__)
            site = tracer.scope_tracker.get_source_site(sys._getframe())
            for name in names if tracer.recorder.is_recording else ():
                label = AnnotationRow("output", name or function_name, site.file, site.line)
                tracer.recorder.call_locked_with_error_handling(tracer.record_tensor_access, outputs[name], label)
        return names
