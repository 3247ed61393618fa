"""Record each `torch.compile` graph as one operator, without changing how it executes."""

from collections.abc import Callable
from typing import Any

from opscope.adapters.pytorch.private_api import DYNAMO_CLEANUP_HOOK, DYNAMO_CLEANUP_MANAGER
from opscope.adapters.pytorch.tracing import dispatch_mode_stack
from opscope.adapters.pytorch.tracing.call_parser import flatten_tensors
from opscope.adapters.pytorch.tracing.dispatch_mode_stack import skip_dynamo_recursively
from opscope.adapters.pytorch.tracing.dispatch_tracer import DispatchTracer
from opscope.adapters.pytorch.tracing.operator_tracer import PendingTorchOperator
from opscope.adapters.pytorch.tracing.scope_tracker import get_caller_frame
from opscope.recording.reversible_monkey_patches import PatchStack

_COMPILED_FUNCTION_PREFIX = "__compiled_fn"


def _collect_mutated_input_slots(
    tracer: DispatchTracer, pending_operator: PendingTorchOperator, written_slots: list[int]
) -> None:
    """Append the slots of the changed inputs to `written_slots`. Compiled code does not declare its writes."""
    tensor_refs, inputs = pending_operator.input_refs, pending_operator.input_values
    for slot, (tensor_ref, value) in enumerate(zip(tensor_refs, inputs, strict=True)):
        if tracer.recorder.dataflow.has_content_changed(tensor_ref, value):
            written_slots.append(slot)


def _wrap_compiled_graph_with_recording(tracer: DispatchTracer, graph: Callable[..., Any]) -> Callable[..., Any]:
    @skip_dynamo_recursively
    def run_and_record_graph(*args: Any, **kwargs: Any) -> Any:
        if tracer.compiled_optimizer.finished_optimizer:
            tracer.compiled_optimizer.report_finished_step()
        state = tracer.scope_tracker.thread_local.state
        if not tracer.recorder.is_tracing_enabled or state.in_dispatch:
            return graph(*args, **kwargs)
        was_attached, phase = dispatch_mode_stack.remove_dispatch_mode_from_stack(tracer), state.phase
        try:
            state.phase = "optimizer" if tracer.compiled_optimizer.is_running else phase
            if not was_attached:
                tracer.recorder.invalidate_dataflow()
            tracer.scope_tracker.in_setup = False
            pending_operator = tracer.begin_recording_region_as_operator("compiled.graph", args, get_caller_frame())
            result = graph(*args, **kwargs)
            if pending_operator:
                written_slots: list[int] = []
                tracer.recorder.call_locked_with_error_handling(
                    _collect_mutated_input_slots, tracer, pending_operator, written_slots
                )
                tracer.finish_operator(state, pending_operator, result, written_slots)
                state.forward_links.link_autograd_nodes_to_region(
                    pending_operator.scope.site, pending_operator.operator_id
                )
            nodes: set[Any] = {tensor.grad_fn for tensor in flatten_tensors([result])}
            for node in nodes:
                if type(node).__name__ == "CompiledFunctionBackward" and not node.metadata.get("opscope"):
                    node.metadata["opscope"] = True
                    tracer.hook_autograd_node_as_operator(node, "compiled.backward")
            return result
        finally:
            state.phase = phase
            if was_attached:
                dispatch_mode_stack.insert_dispatch_mode_at_bottom(tracer)

    return run_and_record_graph


def install_compiled_graph_hooks(tracer: DispatchTracer, patches: PatchStack) -> None:
    """Wrap existing and future compiled graphs.

    Dynamo stores each graph in a global of the source function, and registers a cleanup hook for each such global.
    """
    cleanup_hook_class = DYNAMO_CLEANUP_HOOK.resolve()
    create_cleanup_hook = cleanup_hook_class.create

    def wrap_compiled_graph_in_globals(namespace: dict[str, Any], name: str) -> None:
        if name.startswith(_COMPILED_FUNCTION_PREFIX) and name in namespace:
            graph = namespace[name]
            namespace[name] = _wrap_compiled_graph_with_recording(tracer, graph)
            patches.callback(lambda: name in namespace and namespace.update({name: graph}))

    def create_hook_and_wrap_graph(namespace: dict[str, Any], name: str, value: Any) -> Any:
        hook = create_cleanup_hook(namespace, name, value)
        wrap_compiled_graph_in_globals(namespace, name)
        return hook

    patches.patch_attribute_until_closed(cleanup_hook_class, "create", staticmethod(create_hook_and_wrap_graph))
    for hooks in list(DYNAMO_CLEANUP_MANAGER.resolve().instance.values.values()):
        for hook in hooks:
            wrap_compiled_graph_in_globals(hook.scope, hook.name)
