"""Compare each call of each compiled graph with an eager run of the same graph on copies of its inputs."""

import contextlib
import functools
import random
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor, fx

from opscope.adapters.pytorch.compiler import subgraph_reproducer
from opscope.adapters.pytorch.compiler.eager_comparator import EagerComparator, ResultMismatch
from opscope.adapters.pytorch.compiler.finding_serialization import build_finding
from opscope.adapters.pytorch.compiler.fx_subgraph_extraction import CapturedGraph, copy_graph_module
from opscope.adapters.pytorch.compiler.graph_minimizer import CompilerBackend, GraphMinimizer
from opscope.adapters.pytorch.compiler.isolated_call_runner import (
    CallSnapshot,
    GraphFunction,
    GraphRunResult,
    preserve_rng_grad_and_autocast_state,
)
from opscope.adapters.pytorch.private_api import (
    DYNAMO_OUTPUT_GRAPH,
    INDUCTOR_CONFIG,
    RUN_BACKWARD,
    get_current_graph_task_id,
    tree_leaves,
)
from opscope.adapters.pytorch.tracing import dispatch_mode_stack
from opscope.adapters.pytorch.tracing.dispatch_tracer import DispatchTracer
from opscope.recording.reversible_monkey_patches import PatchStack
from opscope.store.schema import CallSite
from opscope.text.warnings_and_progress import warn_if_slow

_UNSTABLE_ERROR_THRESHOLD = 0.1


@dataclass
class _CompiledGraph:
    graph: CapturedGraph
    backend: CompilerBackend
    function: GraphFunction
    allowed_errors: dict[bool, list[float]] = field(default_factory=dict)
    """The errors that rounding explained in earlier calls, keyed by whether the pass is backward."""
    is_checking_finished: bool = False
    """Whether the graph has been found faulty or cannot be checked."""

    @functools.cached_property
    def compiled_function_for_copied_inputs(self) -> GraphFunction:
        """The compiled function for use on copied inputs.

        A graph with captured tensors is recompiled, because the original would operate on the program's tensors.
        """
        if not self.graph.captured_tensors:
            return self.function
        compiled: list[GraphFunction] = []

        def compile_and_run(*inputs: Any) -> Any:
            compiled[:] = compiled or [
                _wrap_backend_with_eager_rng(self.backend)(copy_graph_module(self.graph.module), list(inputs))
            ]
            return compiled[0](*inputs)

        return compile_and_run


@dataclass
class _CompiledGraphCall:
    compiled: _CompiledGraph
    snapshot: CallSnapshot
    site: CallSite
    phase: str
    operator_id: int
    step: int


def _wrap_backend_with_eager_rng(backend: CompilerBackend) -> CompilerBackend:
    """Return `backend` with `fallback_random` enabled. Otherwise Inductor generates different random numbers than
    eager.
    """

    def compile_graph(module: fx.GraphModule, inputs: list[Any]) -> GraphFunction:
        with INDUCTOR_CONFIG.resolve().patch(fallback_random=True):
            return backend(module, inputs)

    return compile_graph


class CompiledGraphChecker:
    """Hooks Dynamo's backend calls and checks every compiled graph, forward and backward."""

    def __init__(self, tracer: DispatchTracer, patches: PatchStack, reproducer_directory: Path | None) -> None:
        """The reproducer of the first finding is written to `reproducer_directory`."""
        self._tracer, self._reproducer_directory = tracer, reproducer_directory
        self._pending_backward_calls: list[_CompiledGraphCall] = []
        self._counts: Counter[str] = Counter()
        self._findings: list[dict[str, Any]] = []
        self._notes: list[str] = []
        self._largest_error = self._allowed_error = 0.0
        self._is_checking = False
        patches.call_after_import(DYNAMO_OUTPUT_GRAPH.module_name, lambda: self._install_dynamo_backend_hook(patches))
        self._install_gradient_check_hook(patches)

    def build_summary(self) -> dict[str, Any]:
        error_bounds = {"largest": self._largest_error, "allowed": self._allowed_error}
        return error_bounds | {"counts": self._counts, "findings": self._findings, "notes": self._notes}

    @contextlib.contextmanager
    def _suspend_tracing_and_catch_errors(self, compiled: _CompiledGraph) -> Iterator[None]:
        """Suspend tracing and preserve the RNG state during a check. An exception marks `compiled` as unchecked."""
        random_state, self._is_checking = random.getstate(), True
        try:
            with self._tracer.suspend_tracing(), preserve_rng_grad_and_autocast_state(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield
        except Exception as error:
            compiled.is_checking_finished = True
            self._record_graph_as_unchecked(error)
        finally:
            self._is_checking = False
            random.setstate(random_state)

    def _record_graph_as_unchecked(self, error: Exception) -> None:
        self._counts["unchecked"] += 1
        site = self._tracer.scope_tracker.get_source_site(sys._getframe())
        self._notes.append(f"The graph that is called at {site.file}:{site.line} could not be checked: {error!r:.300}.")

    def _install_dynamo_backend_hook(self, patches: PatchStack) -> None:
        output_graph_class = DYNAMO_OUTPUT_GRAPH.resolve()
        original = output_graph_class.call_user_compiler

        def call_user_compiler(output_graph: Any, module: fx.GraphModule, inputs: list[Any]) -> GraphFunction:
            if self._is_checking or output_graph.export:
                return original(output_graph, module, inputs)
            try:
                graph = CapturedGraph(module)
            except Exception as error:
                self._record_graph_as_unchecked(error)
                return original(output_graph, module, inputs)
            self._is_checking = True  # Compilation runs its own backward pass.
            try:
                function = _wrap_backend_with_eager_rng(functools.partial(original, output_graph))(module, inputs)
            finally:
                self._is_checking = False
            self._counts.update(graphs=1, allocating=any("empty" in str(node.target) for node in graph.compute_nodes))
            return self._wrap_graph_with_eager_comparison(_CompiledGraph(graph, output_graph.compiler_fn, function))

        patches.patch_attribute_until_closed(output_graph_class, "call_user_compiler", call_user_compiler)

    def _install_gradient_check_hook(self, patches: PatchStack) -> None:
        """Check the gradients before `backward` returns, while the program's settings still apply."""
        original = RUN_BACKWARD.resolve()

        @dispatch_mode_stack.hide_wrapper_frame
        @functools.wraps(original)
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if not self._is_checking and get_current_graph_task_id() == -1:
                self._compare_pending_gradients_with_eager()
            return result

        RUN_BACKWARD.patch_module_attribute(patches, run_backward)

    @dispatch_mode_stack.skip_dynamo_recursively
    def _compare_pending_gradients_with_eager(self) -> None:
        pending_calls, self._pending_backward_calls = self._pending_backward_calls, []
        for call in pending_calls:
            if not call.compiled.is_checking_finished:
                with self._suspend_tracing_and_catch_errors(call.compiled):
                    self._compare_compiled_result_with_eager(
                        call,
                        call.snapshot.run_function_on_input_copies(call.compiled.compiled_function_for_copied_inputs),
                    )

    def _snapshot_compiled_graph_inputs(self, compiled: _CompiledGraph, args: tuple[Any, ...]) -> _CompiledGraphCall:
        recorder, scope_tracker = self._tracer.recorder, self._tracer.scope_tracker
        scope = scope_tracker.build_current_operator_scope(scope_tracker.thread_local.state, sys._getframe(), ())
        snapshot = CallSnapshot.from_inputs([*args, *compiled.graph.captured_tensors])
        return _CompiledGraphCall(
            compiled, snapshot, scope.site, scope.context.phase, recorder.next_operator_id - 1, recorder.step
        )

    def _wrap_graph_with_eager_comparison(self, compiled: _CompiledGraph) -> GraphFunction:
        def run_and_compare_with_eager(*args: Any) -> Any:
            call = None
            if not (self._is_checking or compiled.is_checking_finished or self._tracer.recorder.is_stopped):
                with self._suspend_tracing_and_catch_errors(compiled):
                    call = self._snapshot_compiled_graph_inputs(compiled, args)
            result = compiled.function(*args)
            self._counts["skipped"] += 0 if call or self._is_checking else len(tree_leaves(result))
            if call:
                with self._suspend_tracing_and_catch_errors(compiled):
                    outputs = tree_leaves(result)
                    self._compare_compiled_result_with_eager(
                        call, GraphRunResult(outputs, [*args, *compiled.graph.captured_tensors], [])
                    )
                    self._register_gradient_hooks(
                        replace(call, snapshot=replace(call.snapshot, backward=True, cotangents={})), outputs
                    )
            return result

        return run_and_compare_with_eager

    def _register_gradient_hooks(self, call: _CompiledGraphCall, outputs: list[Any]) -> None:
        """Capture the gradient of each of `outputs`, and queue `call` for a backward check once one is computed."""

        @dispatch_mode_stack.skip_dynamo_recursively
        def save_output_gradient_and_queue_check(output_index: int, gradient: Tensor | None) -> None:
            if gradient is not None and not self._is_checking:
                with self._suspend_tracing_and_catch_errors(call.compiled):
                    self._pending_backward_calls += (
                        [] if any(pending_call is call for pending_call in self._pending_backward_calls) else [call]
                    )
                    call.snapshot.cotangents[output_index] = gradient.detach().clone()

        for output_index, output in enumerate(outputs):
            if isinstance(output, Tensor) and output.grad_fn is not None:
                output.register_hook(functools.partial(save_output_gradient_and_queue_check, output_index))

    def _compare_compiled_result_with_eager(self, call: _CompiledGraphCall, actual: GraphRunResult) -> None:
        compiled, is_backward = call.compiled, call.snapshot.backward
        comparator = EagerComparator(
            compiled.graph.module.forward, call.snapshot, compiled.allowed_errors.get(is_backward, ())
        )
        mismatches, errors = comparator.find_mismatches(actual), comparator.errors
        compiled.allowed_errors[is_backward] = comparator.allowed_errors
        tensor_count = sum(
            isinstance(value, Tensor) for value in actual.get_gradients_or_outputs_and_inputs(is_backward)
        )
        self._counts.update(
            {"backward" if is_backward else "forward": 1, "differing": any(errors), "values": tensor_count}
        )
        self._counts["draws"] += comparator.expected.has_used_rng
        if mismatches and not comparator.is_mismatch_caused_by_near_tie(compiled.compiled_function_for_copied_inputs):
            self._minimize_and_report_miscompilation(call, comparator, mismatches)
        elif not is_backward and (output_errors := errors[: len(actual.outputs)]):
            self._counts["unstable"] += sum(error > _UNSTABLE_ERROR_THRESHOLD for error in output_errors)
            self._largest_error = max(
                [self._largest_error, *(error for error in output_errors if error <= _UNSTABLE_ERROR_THRESHOLD)]
            )
            self._allowed_error = max(
                self._allowed_error,
                *output_errors,
                *(comparator.allowed_errors[: len(output_errors)] if any(errors) else ()),
            )

    def _minimize_and_report_miscompilation(
        self, call: _CompiledGraphCall, comparator: EagerComparator, mismatches: list[ResultMismatch]
    ) -> None:
        """Locate the faulty operator, store the finding, and write a reproducer for the first finding."""
        compiled, recorder = call.compiled, self._tracer.recorder
        minimizer = GraphMinimizer(
            compiled.graph, _wrap_backend_with_eager_rng(compiled.backend), comparator, mismatches
        )
        with warn_if_slow("a compiled graph differs from its eager run. Compiling parts of it to find the operator."):
            failure = minimizer.minimize_failure()
        compiled.is_checking_finished = bool(failure or minimizer.resampled_nodes)
        if failure is None:
            self._counts["redrawn"] += bool(minimizer.resampled_nodes)
            self._allowed_error = max(self._allowed_error, *(mismatch.error for mismatch in mismatches))
            return
        snapshot = (
            replace(call.snapshot, backward=failure.failing_subgraph.subgraph.snapshot.backward)
            if failure.failing_subgraph
            else call.snapshot
        )
        finding = build_finding(failure, compiled.graph, snapshot, self._tracer.scope_tracker, call.site)
        finding["op"]["phase"] = "backward" if snapshot.backward else call.phase
        self._findings.append(finding | {"id": call.operator_id, "step": call.step})
        # Store the finding now, because the program may crash on the incorrect result.
        recorder.call_locked_with_error_handling(
            lambda: recorder.writer.update_metadata(compiler_audit=self.build_summary())
        )
        if self._reproducer_directory and failure.failing_subgraph and len(self._findings) == 1:
            script_metadata = {"operator": finding["op"]["type"], "source": finding["op"]["source"]}
            script_path = subgraph_reproducer.write_subgraph_reproducer(
                failure.failing_subgraph,
                compiled.backend,
                minimizer.compile_mode,
                script_metadata,
                self._reproducer_directory,
            )
            self._findings[0]["reproducer"] = script_path and str(script_path)
            if script_path is None:
                self._notes.append(
                    "No reproducer was written: the subgraph contains a nested graph or calls code outside PyTorch."
                )
