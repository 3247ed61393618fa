"""Record compiled graphs: cells in graph mode, and `jit` functions in either mode."""

import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from mindspore import Parameter
from mindspore._c_expression import dump_func_graph
from mindspore.graph._utils.pijit_context import PIJitCaptureContext
from mindspore.graph.api import _CellGraphExecutor, _JitExecutor, _pynative_executor, _PyNativeExecutor

from opscope.adapters.mindspore.backward_tracer import MindSporeBackwardTracer
from opscope.adapters.mindspore.call_site_and_phase_state import ForwardOperatorRef, MindSporeProgramState
from opscope.adapters.mindspore.graph_dump import GraphDumper, is_dump_error
from opscope.adapters.mindspore.step_tracker import MindSporeStepTracker
from opscope.adapters.mindspore.summary_collector import MindSporeSummaryCollector
from opscope.adapters.mindspore.tensor_conversion import collect_tensors, to_tensor_source
from opscope.recording.dump_item_types import DumpedOperator
from opscope.recording.reversible_monkey_patches import PatchStack
from opscope.store.schema import GraphNodeRow
from opscope.text.warnings_and_progress import print_warning

_DATASET_SINK_MESSAGE = (
    "Nothing was recorded once dataset sink mode began: the device then runs many steps in one call, so the step "
    "indices "
    "would be wrong. Train with dataset_sink_mode=False."
)
_OPAQUE_GRAPH_MESSAGE = (
    "The inside of {name} was left unrecorded, and it is one operator: MindSpore dumps no graph once one was "
    "compiled before the first recording, nor one that is traced, nor one with complex tensors that is differentiated."
)
_COMPLEX_GRAPH_MESSAGE = (
    "MindSpore cannot describe a graph with complex tensors, so its operators have the line of its call."
)
_UNKNOWN_GRAPH: tuple[Any, str, str] = (None, "", "a traced function")
"""The executor, key and name for a graph that was not produced by a hooked compiler."""


class MindSporeGraphTracer:
    """Hooks the compilation and the execution of MindSpore graphs."""

    def __init__(
        self,
        program_state: MindSporeProgramState,
        step_tracker: MindSporeStepTracker,
        backward_tracer: MindSporeBackwardTracer,
        graph_dumper: GraphDumper,
        summary_collector: MindSporeSummaryCollector,
        patches: PatchStack,
    ) -> None:
        self._program_state, self._step_tracker, self._backward_tracer = program_state, step_tracker, backward_tracer
        self._graph_dumper, self._summary_collector = graph_dumper, summary_collector
        self._last_compiled_graph = _UNKNOWN_GRAPH
        self._inspected_keys: set[str] = set()
        patches.wrap_function(_JitExecutor, "compile", self._compile_jit_function_for_dump)
        patches.wrap_function(_CellGraphExecutor, "compile", self._compile_with_dump_enabled)
        patches.wrap_function(_PyNativeExecutor, "grad_jit", self._run_and_record_jit_function)
        patches.wrap_function(_CellGraphExecutor, "_exec_pip", self._run_and_record_compiled_cell)
        patches.wrap_function(_CellGraphExecutor, "init_dataset", self._disable_recording_in_dataset_sink)
        patches.wrap_function(PIJitCaptureContext, "__enter__", self._report_unrecorded_bytecode_jit)
        patches.callback(graph_dumper.delete_dumped_files)

    def _compile_with_dump_enabled(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        program_state = self._program_state
        if not program_state.is_tracing:
            return original(*args, **kwargs)
        program_state.call_untraced_and_catch_errors(self._graph_dumper.configure_dump)
        with program_state.suspend_tracing():
            try:
                with self._graph_dumper.override_dump_enabled_flag():
                    return original(*args, **kwargs)
            except RuntimeError as error:
                if not is_dump_error(error):
                    raise
            program_state.recorder.add_note(_COMPLEX_GRAPH_MESSAGE)
            return original(*args, **kwargs)

    def _compile_jit_function_for_dump(
        self, original: Callable[..., str], executor: Any, /, *args: Any, **kwargs: Any
    ) -> str:
        """Wrap `_JitExecutor.compile`, which runs before every call and returns the key of the graph."""
        program_state, graph_executor = self._program_state, executor._graph_executor
        if not program_state.is_tracing:
            return original(executor, *args, **kwargs)
        if _pynative_executor.requires_grad():
            # A dump error would discard the forward pass so far, so inspect the graph first. The call compiles it once
            # more.
            program_state.call_untraced_and_catch_errors(self._graph_dumper.configure_dump)
            program_state.call_untraced_and_catch_errors(self._graph_dumper.compile_warmup_graph)
            with program_state.suspend_tracing(), self._graph_dumper.override_dump_enabled_flag(is_dumpable=False):
                graph_key = original(executor, *args, **kwargs)
            program_state.call_untraced_and_catch_errors(self._mark_complex_graph_undumpable, graph_executor, graph_key)
        else:
            graph_key = self._compile_with_dump_enabled(original, executor, *args, **kwargs)
        self._last_compiled_graph = graph_executor, graph_key, executor.fn.__qualname__
        return graph_key

    def _mark_complex_graph_undumpable(self, graph_executor: Any, graph_key: str) -> None:
        if graph_key not in self._inspected_keys and "Tensor[Complex" in dump_func_graph(
            graph_executor.get_func_graph(graph_key)
        ):
            self._graph_dumper.undumpable_keys.add(graph_key)
        self._inspected_keys.add(graph_key)

    def _run_and_record_jit_function(self, original: Callable[..., Any], executor: Any, *args: Any) -> Any:
        run_graph = partial(original, executor, *args)
        if not self._program_state.is_tracing:
            self._program_state.report_work_on_unrecorded_thread(
                "Graphs that were run on other threads were left unrecorded."
            )
            return run_graph()
        compiled, self._last_compiled_graph = self._last_compiled_graph, _UNKNOWN_GRAPH
        return self._run_graph_with_step_tracking(run_graph, args, *compiled)

    def _run_and_record_compiled_cell(
        self, original: Callable[..., Any], executor: Any, cell: Any, *args: Any, phase: str = ""
    ) -> Any:
        run_graph = partial(original, executor, cell, *args, phase=phase)
        return (
            self._run_graph_with_step_tracking(run_graph, args, executor._graph_executor, phase, type(cell).__name__)
            if self._program_state.is_tracing
            else run_graph()
        )

    def _run_graph_with_step_tracking(
        self, run_graph: Callable[[], Any], args: Sequence[Any], executor: Any, graph_key: str, graph_name: str
    ) -> Any:
        program_state = self._program_state
        weights = (
            executor and program_state.call_untraced_and_catch_errors(_get_graph_weights, executor, graph_key)
        ) or []
        is_dumpable = executor is not None and graph_key not in self._graph_dumper.undumpable_keys
        return self._step_tracker.run_graph_and_update_step_state(
            graph_key,
            graph_name,
            weights,
            partial(self._run_graph_and_record_dump, run_graph, args, weights, graph_name, is_dumpable),
        )

    def _run_graph_and_record_dump(
        self, run_graph: Callable[[], Any], args: Sequence[Any], weights: list[Any], graph_name: str, is_dumpable: bool
    ) -> Any:
        program_state = self._program_state
        if program_state.recorder.has_step_ended and program_state.recorder.is_tracing_enabled:
            program_state.call_untraced_and_catch_errors(program_state.recorder.begin_step)
        is_recorded, start_ns = program_state.recorder.is_recording, time.time_ns()
        inputs = (
            program_state.call_untraced_and_catch_errors(
                self._label_weights_and_list_graph_inputs, collect_tensors(args), weights
            )
            if is_recorded
            else None
        )
        try:
            with (
                program_state.suspend_tracing(),
                self._graph_dumper.enable_tensor_dump(is_recorded) if is_dumpable else nullcontext(),
            ):
                result = run_graph()
        finally:
            is_dumped = is_recorded and program_state.call_untraced_and_catch_errors(
                self._graph_dumper.record_dumped_operators, program_state
            )
        if is_recorded:
            program_state.call_untraced_and_catch_errors(
                self._record_undumped_graph_as_opaque_op,
                bool(is_dumped),
                graph_name,
                inputs or [],
                collect_tensors(result),
                start_ns,
            )
        program_state.call_untraced_and_catch_errors(self._summary_collector.flush_summaries)
        program_state.run_deferred_actions()
        return result

    def _label_weights_and_list_graph_inputs(self, args: list[Any], weights: list[Any]) -> list[Any]:
        """Scan `weights` before the call and return all inputs. A dump contains an input only after its operator, which
        may have overwritten it.
        """
        for weight in weights:
            self._program_state.label_weight(weight)
        return [*args, *weights]

    def _record_undumped_graph_as_opaque_op(
        self, is_dumped: bool, graph_name: str, inputs: list[Any], results: list[Any], start_ns: int
    ) -> None:
        """Link `results` to the backward pass, and record the graph as one opaque operator unless it was dumped."""
        program_state, sink = self._program_state, self._program_state.sink
        site = program_state.get_current_site()
        if _pynative_executor.requires_grad():
            self._backward_tracer.register_forward_graph_for_backward(results, ForwardOperatorRef(site))
        if is_dumped:
            return
        input_sources = list(map(to_tensor_source, inputs))
        modified_weights = [
            to_tensor_source(tensor)
            for tensor, tensor_source in zip(inputs, input_sources, strict=True)
            if tensor_source.name and not sink.is_tracked(tensor_source)
        ]
        input_keys, modified_keys = (
            {tensor_source.key for tensor_source in input_sources},
            {tensor_source.key for tensor_source in modified_weights},
        )
        output_sources = [
            tensor_source for tensor_source in map(to_tensor_source, results) if tensor_source.key not in input_keys
        ]
        for tensor_source in input_sources:
            tensor_source.load = None if tensor_source.key in modified_keys else tensor_source.load
        if output_sources or modified_weights:
            program_state.recorder.add_unobserved_work_note(_OPAQUE_GRAPH_MESSAGE.format(name=graph_name))
            operator = DumpedOperator(
                "mindspore.Graph",
                input_sources,
                [*output_sources, *modified_weights],
                GraphNodeRow(graph_name),
                site,
                program_state.phase,
            )
            operator.kind, operator.time_ns = "opaque", start_ns
            sink.record_dumped_operator_or_tensor(operator)

    def _report_unrecorded_bytecode_jit(self, original: Callable[..., Any], context: Any) -> Any:
        self._program_state.recorder.add_unobserved_work_note(
            'Graphs of jit(capture_mode="bytecode") were left unrecorded.'
        )
        self._program_state.recorder.dataflow.has_unrecorded_operators = True
        return original(context)

    def _disable_recording_in_dataset_sink(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        recorder = self._program_state.recorder
        if _DATASET_SINK_MESSAGE not in recorder.unobserved_work:
            print_warning(_DATASET_SINK_MESSAGE)
            recorder.add_unobserved_work_note(_DATASET_SINK_MESSAGE)
        recorder.call_locked_with_error_handling(recorder.set_enabled, False)
        return original(*args, **kwargs)


def _get_graph_weights(executor: Any, graph_key: str) -> list[Any]:
    return [parameter for parameter in executor.get_params(graph_key).values() if isinstance(parameter, Parameter)]
