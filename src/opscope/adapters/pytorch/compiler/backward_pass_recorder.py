"""Record the gradients of each backward pass, so that eager and compiled autograd graphs can be compared."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch

from opscope.adapters.pytorch.compiler.compiled_call_recorder import CompiledCallRecorder
from opscope.adapters.pytorch.private_api import RUN_BACKWARD, TRACING_CONTEXT, get_current_graph_task_id
from opscope.adapters.pytorch.tracing.dispatch_mode_stack import hide_wrapper_frame, skip_dynamo_recursively
from opscope.adapters.pytorch.tracing.dispatch_tracer import DispatchTracer
from opscope.recording.reversible_monkey_patches import PatchStack


class BackwardPassRecorder:
    def __init__(self, tracer: DispatchTracer, patches: PatchStack, call_recorder: CompiledCallRecorder) -> None:
        self.pass_count = 0
        run_engine = RUN_BACKWARD.resolve()

        @skip_dynamo_recursively
        def run_and_record(roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
            is_nested = tracer.scope_tracker.thread_local.state.in_dispatch or get_current_graph_task_id() != -1
            if is_nested or TRACING_CONTEXT.resolve().try_get():
                return run_engine(roots, *args, **kwargs)
            self.pass_count += 1
            first_operator_id = tracer.recorder.next_operator_id
            leaves = _find_autograd_leaf_tensors(roots) if kwargs.get("accumulate_grad") else []
            gradients = run_engine(roots, *args, **kwargs)
            call_recorder.record_backward_pass_gradients(
                gradients or [leaf.grad for leaf in leaves], first_operator_id, sys._getframe()
            )
            return gradients

        @hide_wrapper_frame
        @functools.wraps(run_engine)
        def run_backward(*args: Any, **kwargs: Any) -> Any:
            return (run_engine if torch.compiler.is_dynamo_compiling() else run_and_record)(*args, **kwargs)

        RUN_BACKWARD.patch_module_attribute(patches, run_backward)


def _find_autograd_leaf_tensors(roots: Sequence[Any]) -> list[torch.Tensor]:
    """Return the tensors into which a backward pass from `roots`, tensors or gradient edges, accumulates."""
    pending: list[Any] = [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]
    visited, leaves = set(), []
    while pending:
        node = pending.pop()
        if node is not None and node not in visited:
            visited.add(node)
            pending += [next_node for next_node, _ in node.next_functions]
            if type(node).__name__ == "AccumulateGrad":
                leaves.append(node.variable)
    return leaves
