"""Copy the state variables of a program's inference request, so that the observed copy of a stateful model starts from
the same state.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import openvino
from openvino._pyopenvino import VariableState

from opscope.recording.reversible_monkey_patches import PatchStack

StateVariables = dict[str, openvino.Tensor]
"""State variables by name. A variable that is absent has its initial value."""


def copy_state_variable_tensors(states: Iterable[VariableState]) -> StateVariables:
    variables = {}
    for variable in states:
        tensor = variable.state
        variables[variable.name] = openvino.Tensor(tensor.element_type, tensor.shape)
        tensor.copy_to(variables[variable.name])
    return variables


def restore_request_state_variables(request: openvino.InferRequest, variables: StateVariables) -> None:
    for variable in request.query_state():
        if variable.name in variables:
            variable.state = variables[variable.name]
        else:
            variable.reset()


class StateVariableTracker:
    """Track which variables are assigned. After a reset, `state` does not show the value that the model will read."""

    def __init__(self, patches: PatchStack) -> None:
        self._query_state = openvino.InferRequest.query_state
        self._assigned_names: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()
        """The names of the assigned variables. A request and each `VariableState` that was queried from it share one
        set.
        """
        state_property = VariableState.state

        def set_state(variable: VariableState, tensor: openvino.Tensor) -> None:
            state_property.fset(variable, tensor)
            self._assigned_names.get(variable, set()).add(variable.name)

        patches.patch_attribute_until_closed(VariableState, "state", state_property.setter(set_state))
        patches.wrap_function(VariableState, "reset", self._reset_and_mark_variable_unassigned)
        patches.wrap_function(openvino.InferRequest, "reset_state", self._reset_request_state_variables)
        patches.wrap_function(openvino.InferRequest, "query_state", self._query_and_track_state_variables)

    def _reset_and_mark_variable_unassigned(self, original: Callable[..., None], variable: VariableState) -> None:
        original(variable)
        self._assigned_names.get(variable, set()).discard(variable.name)

    def _reset_request_state_variables(self, original: Callable[..., None], request: openvino.InferRequest) -> None:
        original(request)
        self._assigned_names.get(request, set()).clear()

    def _query_and_track_state_variables(
        self, original: Callable[..., list[Any]], request: openvino.InferRequest
    ) -> list[Any]:
        variables = original(request)
        self._assigned_names.update(dict.fromkeys(variables, self._assigned_names.setdefault(request, set())))
        return variables

    def mark_all_state_variables_assigned(self, request: openvino.InferRequest) -> None:
        """Call this for each inference of `request`."""
        names = (variable.name for variable in self._query_state(request))
        self._assigned_names.setdefault(request, set()).update(names)

    def copy_assigned_state_variables(self, request: openvino.InferRequest) -> StateVariables:
        assigned_names = self._assigned_names.get(request, set())
        return copy_state_variable_tensors(
            variable for variable in self._query_state(request) if variable.name in assigned_names
        )
