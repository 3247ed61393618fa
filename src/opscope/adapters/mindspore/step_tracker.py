"""Hook the calls of cells and graphs to determine module paths, phases and step boundaries."""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from mindspore import nn
from mindspore.experimental import optim
from mindspore.graph.api import _pynative_executor

from opscope.adapters.mindspore.call_site_and_phase_state import MindSporeProgramState
from opscope.adapters.mindspore.tensor_conversion import collect_tensors
from opscope.formats.mindspore.dump_names import parse_module_and_phase
from opscope.recording.reversible_monkey_patches import PatchStack, find_live_instances

_OPTIMIZER_CLASSES = (nn.Optimizer, optim.Optimizer)


def _iter_cell_scopes(cell: Any, scope: str, visited_ids: set[int]) -> Iterator[tuple[Any, str]]:
    """Yield `cell` and its descendants with the scopes that a graph would assign, so that eager mode and graph mode
    produce the same paths.
    """
    visited_ids.add(id(cell))
    yield cell, scope
    for name, child in cell._cells.items():
        if child is not None and id(child) not in visited_ids:
            yield from _iter_cell_scopes(child, f"{scope}{name}-{type(child).__name__}/", visited_ids)


def _infer_module_path_from_parameters(cell: Any) -> str:
    """Infer the module path of `cell` from the names of its parameters. In `model.encoder(x)`, `model` itself is never
    called.
    """
    name, weight = next(iter(cell.parameters_and_names()), ("", None))
    return weight.name.removesuffix(f".{name}") if weight is not None and weight.name.endswith(f".{name}") else ""


def _get_optimizer_state_ids(optimizer: Any) -> set[int]:
    learning_rates = collect_tensors([group["lr"] for group in getattr(optimizer, "param_groups", ())])
    return set(map(id, (*optimizer.get_parameters(), *learning_rates))) - set(map(id, optimizer.parameters))


class MindSporeStepTracker:
    """Detects step boundaries. A step ends when the outermost call returns, so it includes what a training cell does
    after its optimizer.
    """

    def __init__(self, program_state: MindSporeProgramState, patches: PatchStack) -> None:
        self._program_state, self._recorder = program_state, program_state.recorder
        self.update_hooks: Callable[[], None] = lambda: None
        self._cell_paths: dict[int, tuple[str, str | None]] = {}
        self._weights: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._optimizers = weakref.WeakSet(
            optimizer for optimizer_class in _OPTIMIZER_CLASSES for optimizer in find_live_instances(optimizer_class)
        )
        # An optimizer that was created before the recording may belong to this loop or to an earlier one.
        self._has_idle_optimizer = bool(self._optimizers)
        self._is_training = self._has_stepped = self._has_weighted_model = self._awaits_backward = False
        self._called_models: set[Hashable] = set()
        self._is_optimizer_graph: dict[str, bool] = {}
        self._recorder.before_step_end_callbacks.append(self.label_weights)
        patches.wrap_function(nn.Cell, "__call__", self._call_cell_with_step_tracking)
        for optimizer_class in _OPTIMIZER_CLASSES:
            patches.wrap_function(optimizer_class, "__init__", self._init_and_register_optimizer)

    def label_weights(self) -> None:
        for weight in list(self._weights.values()):
            self._program_state.label_weight(weight)

    def _init_and_register_optimizer(
        self, original: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any
    ) -> None:
        original(optimizer, *args, **kwargs)
        self._optimizers.add(optimizer)
        self._is_training = True

    def _call_cell_with_step_tracking(
        self, original: Callable[..., Any], cell: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        program_state, run_cell = self._program_state, partial(original, cell, *args, **kwargs)
        if not program_state.is_tracing:
            program_state.report_work_on_unrecorded_thread(
                "Cells that were called on other threads were left unrecorded."
            )
            return run_cell()
        is_outermost, is_optimizer = self._is_outermost_cell_call, isinstance(cell, _OPTIMIZER_CLASSES)
        is_model = is_outermost and program_state.call_untraced_and_catch_errors(
            self._begin_outermost_cell_call, cell, is_optimizer
        )
        if is_outermost:
            self.update_hooks()
        if is_optimizer and args:
            program_state.call_untraced_and_catch_errors(
                program_state.label_gradients, cell.parameters, collect_tensors(args[0])
            )
        program_state.cell_stack.append(
            self._cell_paths.get(id(cell)) or (program_state.cell_stack or [(None, None)])[-1]
        )
        try:
            with program_state.enter_phase("optimizer") if is_optimizer else nullcontext():
                result = run_cell()
        finally:
            program_state.cell_stack.pop()
        self._has_stepped |= is_optimizer
        if is_outermost:
            is_scaled = isinstance(cell, nn.TrainOneStepWithLossScaleCell)
            self._record_output_and_end_step_if_done(
                type(cell).__name__, result, bool(is_model), cell.requires_grad, is_scaled
            )
        return result

    @property
    def _is_outermost_cell_call(self) -> bool:
        return not self._program_state.cell_stack and self._program_state.phase != "backward"

    def _begin_outermost_cell_call(self, cell: Any, is_optimizer: bool) -> bool:
        """Handle the start of an outermost cell call, and return whether `cell` is a model. A loss or a transform that
        is called directly is not.
        """
        weights = list(cell.get_parameters())
        is_user_defined = bool(cell._cells) or not type(cell).__module__.startswith("mindspore.")
        is_model = not is_optimizer and not isinstance(cell, nn.LossBase) and self._is_model(weights, is_user_defined)
        self._begin_step_if_model_call(id(cell), weights, is_model)
        if self._recorder.is_tracing_enabled:
            prefix = "" if is_optimizer else _infer_module_path_from_parameters(cell)
            self._cell_paths = {
                id(descendant): (
                    type(cell).__name__,
                    ".".join(filter(None, (prefix, parse_module_and_phase(scope, "")[0]))),
                )
                for descendant, scope in _iter_cell_scopes(cell, "Default/", set())
            }
        return is_model

    def _is_model(self, weights: Sequence[Any], is_user_defined: bool) -> bool:
        self._has_weighted_model |= bool(weights)
        return bool(weights) or (is_user_defined and not self._has_weighted_model)

    def _begin_step_if_model_call(self, callee: Hashable, weights: Sequence[Any], is_model: bool) -> None:
        recorder = self._recorder
        self._weights.update((id(weight), weight) for weight in weights)
        if not is_model:
            return
        if self._has_idle_optimizer and not self._is_training:
            if callee in self._called_models and not _pynative_executor.requires_grad():
                self._has_idle_optimizer = False
                recorder.end_step("model")
            self._called_models.add(callee)
        if recorder.has_step_ended:
            recorder.begin_step()
        self._program_state.end_setup_phase()
        for weight in weights if recorder.is_recording else ():
            self._program_state.label_weight(weight)

    def run_graph_and_update_step_state(
        self, graph_key: str, graph_name: str, weights: list[Any], run_graph: Callable[[], Any]
    ) -> Any:
        """Call `run_graph` and update the step. A graph contains an optimizer step if `weights` includes that
        optimizer's state.
        """
        program_state, is_outermost = self._program_state, self._is_outermost_cell_call
        if graph_key not in self._is_optimizer_graph:
            optimizer_state_ids = (
                program_state.call_untraced_and_catch_errors(
                    lambda: set().union(*map(_get_optimizer_state_ids, self._optimizers))
                )
                or set()
            )
            self._is_optimizer_graph[graph_key] = not optimizer_state_ids.isdisjoint(map(id, weights))
        is_model = is_outermost and self._is_model(weights, is_user_defined=True)
        program_state.call_untraced_and_catch_errors(
            self._begin_step_if_model_call, (graph_name, *map(id, weights)), weights, is_model
        )
        result = run_graph()
        if self._is_optimizer_graph[graph_key] and program_state.phase != "optimizer":
            self._has_stepped = True
            program_state.call_untraced_and_catch_errors(program_state.check_loss_against_watchpoints, result)
        if is_outermost:
            self._record_output_and_end_step_if_done(graph_name, result, is_model)
        return result

    def _record_output_and_end_step_if_done(
        self, name: str, result: Any, is_model: bool, has_grad: bool = False, is_scaled: bool = False
    ) -> None:
        program_state, (has_stepped, self._has_stepped) = self._program_state, (self._has_stepped, False)
        for output in collect_tensors(result)[:1] if is_model else ():
            program_state.call_untraced_and_catch_errors(
                program_state.record_tensor_read_by_program, output, "output", name
            )
        if has_stepped or is_scaled:
            self._is_training = True
            self._end_step("optimizer" if not is_scaled else "scaled" if has_stepped else "skipped")
        elif is_model and not self._is_training and not self._has_idle_optimizer:
            self._awaits_backward = has_grad or _pynative_executor.requires_grad()
            if not self._awaits_backward:
                self._end_step("model")
        self.update_hooks()

    def on_backward_end(self) -> None:
        """End the step if it was waiting for this backward pass. Without an optimizer, the step of a differentiated
        model call includes its backward pass.
        """
        if self._awaits_backward and self._is_outermost_cell_call and not _pynative_executor.requires_grad():
            self._end_step("model")
        self._program_state.run_deferred_actions()

    def _end_step(self, ended_by: str) -> None:
        self._awaits_backward = False
        self._program_state.call_untraced_and_catch_errors(self._recorder.end_step, ended_by)
        self.update_hooks()
        self._program_state.run_deferred_actions()
