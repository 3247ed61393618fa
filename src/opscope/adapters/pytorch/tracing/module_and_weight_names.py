"""Resolve module paths, and label parameters, buffers, gradients and optimizer state with their names."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from opscope.adapters.pytorch.distributed.dtensor_shards import is_dtensor
from opscope.adapters.pytorch.tracing.dispatch_tracer import DispatchTracer
from opscope.recording.reversible_monkey_patches import find_live_instances
from opscope.store.schema import AnnotationRow

_MAX_HEAP_SEARCHES = 8


def _join_module_path(path: str, name: str) -> str:
    # Omit torch.compile's wrapper, so that compiled and eager runs have the same names.
    return path if name == "_orig_mod" else f"{path}.{name}" if path else name


def _iter_submodules(module: Module, path: str, visited_ids: set[int]) -> Iterator[tuple[Module, str]]:
    visited_ids.add(id(module))
    yield module, path
    for name, child in module._modules.items():
        if child is not None and id(child) not in visited_ids:
            yield from _iter_submodules(child, _join_module_path(path, name), visited_ids)


def has_weights(module: Module) -> bool:
    return any(submodule._parameters or submodule._buffers for submodule, _ in _iter_submodules(module, "", set()))


class NameRegistry:
    """The paths of the modules that have been called, and the names of their tensors."""

    def __init__(self, tracer: DispatchTracer) -> None:
        self._tracer = tracer
        self._module_paths: dict[int, tuple[str, str, weakref.ref[Module]]] = {}
        self._heap_search_count = 0
        self._called_modules: dict[int, weakref.ref[Module]] = {}
        self._parameter_names: dict[int, str] = {}
        self._labels: dict[tuple[str, str], AnnotationRow] = {}
        self.verifies_content = False
        """Whether to check each labeled tensor for writes that no hook has observed."""
        self.stepped_optimizers: list[torch.optim.Optimizer] = []

    def get_module_path(self, module: Module) -> tuple[str, str, object] | None:
        """Return the class name of the outermost model that contains `module`, its path there and a weak reference, or
        None.
        """
        return self._module_paths.get(id(module))

    def get_parameter_name(self, parameter: Any) -> str | None:
        return self._parameter_names.get(id(parameter))

    def get_parameter_indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self._parameter_names.values())}

    def _register_module_paths(self, root_module: Module, model_name: str, path: str) -> None:
        paths = self._module_paths
        for module, module_path in _iter_submodules(root_module, path, set()):
            entry = paths.get(id(module))
            if entry is None or entry[:2] != (model_name, module_path):
                key = id(module)
                paths[key] = (model_name, module_path, weakref.ref(module, lambda _, key=key: paths.pop(key, None)))  # type: ignore[misc]

    def _find_root_module(self, module: Module) -> Module:
        """Search the heap for the root of `module`. `model.encoder(x)` does not call `model`, and modules have no
        parent link.
        """
        if self._heap_search_count == _MAX_HEAP_SEARCHES or not has_weights(module):
            return module
        self._heap_search_count += 1
        parents = {
            id(child): parent
            for parent in find_live_instances(Module)
            for child in vars(parent).get("_modules", {}).values()
        }
        while id(module) in parents:
            module = parents.pop(id(module))
        return module

    def register_module_paths_and_weights(self, module: Module) -> None:
        """Register the paths below `module` and label its weights, at the start of a top-level call."""
        if id(module) not in self._module_paths:
            root = self._find_root_module(module)
            self._register_module_paths(
                root, type(dict(getattr(root, "_modules", {}).items()).get("_orig_mod", root)).__name__, ""
            )
        model_name, path, reference = self._module_paths[id(module)]
        self._register_module_paths(module, model_name, path)
        self._called_modules[id(module)] = reference
        self._label_weights(module, path, set(), includes_gradients=False)

    def _record_tensor_role_and_name(self, tensor: Any, role: str, name: str) -> None:
        if isinstance(tensor, torch.Tensor) and not torch.nn.parameter.is_lazy(tensor):
            label = self._labels.get((role, name)) or self._labels.setdefault((role, name), AnnotationRow(role, name))
            tensor_ref = self._tracer.tensor_resolver.resolve_tensor_to_storage_ref(tensor)
            if self.verifies_content:
                self._tracer.report_if_tensor_changed_unrecorded(tensor_ref, f"The {role} {name}")
            self._tracer.recorder.record_named_tensor(tensor_ref, label)
            if is_dtensor(tensor) and role != "state" and self._tracer.recorder.is_recording:
                self._tracer.record_dtensor_shard_position(tensor)

    def _label_parameter_and_gradient(self, parameter: torch.Tensor, name: str, includes_gradients: bool) -> None:
        self._parameter_names[id(parameter)] = name
        self._record_tensor_role_and_name(parameter, "parameter", name)
        if includes_gradients and parameter.is_leaf:
            self._record_tensor_role_and_name(parameter.grad, "gradient", name)

    def _label_weights(self, root_module: Module, path: str, visited_ids: set[int], includes_gradients: bool) -> None:
        for module, module_path in _iter_submodules(root_module, path, visited_ids):
            for role, tensors in (("parameter", module._parameters), ("buffer", module._buffers)):
                for name, tensor in tensors.items():
                    if tensor is None or id(tensor) in visited_ids:
                        continue
                    visited_ids.add(id(tensor))
                    if role == "buffer":
                        self._record_tensor_role_and_name(tensor, role, _join_module_path(module_path, name))
                    else:
                        self._label_parameter_and_gradient(
                            tensor, _join_module_path(module_path, name), includes_gradients
                        )

    def label_model_and_optimizer_tensors(self) -> None:
        """Label the current tensors of the models that were called and of the optimizers that have stepped."""
        self._parameter_names.clear()
        visited_ids: set[int] = set()
        for key, reference in list(self._called_modules.items()):
            module = reference()
            if module is None or key not in self._module_paths:
                del self._called_modules[key]
            elif key not in visited_ids:
                self._label_weights(module, self._module_paths[key][1], visited_ids, includes_gradients=True)
        while self.stepped_optimizers:
            self._label_optimizer_state(self.stepped_optimizers.pop())

    def _label_optimizer_state(self, optimizer: torch.optim.Optimizer) -> None:
        for group_index, group in enumerate(optimizer.param_groups):
            for index, parameter in enumerate(group["params"]):
                if id(parameter) not in self._parameter_names:
                    self._label_parameter_and_gradient(
                        parameter, f"param_groups[{group_index}][{index}]", includes_gradients=True
                    )
                state = optimizer.state.get(parameter)
                for key, tensor in state.items() if isinstance(state, dict) else ():
                    self._record_tensor_role_and_name(tensor, "state", f"{self._parameter_names[id(parameter)]}:{key}")
