"""Log PyTorch tensors through `opscope.summary`. In compiled code a summary is a custom operator, to avoid a graph
break.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

from opscope import summary
from opscope.adapters.pytorch.private_api import DYNAMO_EVAL_FRAME_MODULE_NAME, EFFECT_TYPE
from opscope.adapters.pytorch.tracing.dispatch_mode_stack import skip_dynamo_recursively
from opscope.adapters.pytorch.tracing.dispatch_tracer import DispatchTracer
from opscope.adapters.pytorch.tracing.tensor_storage_resolver import TensorResolver, copy_to_host
from opscope.recording.reversible_monkey_patches import PatchStack

_active_tracers: list[DispatchTracer] = []


def _read_elements(tensor: torch.Tensor) -> Any:
    tensor_ref = TensorResolver().resolve_tensor_to_storage_ref(tensor)
    if (content := tensor_ref.content) is None:
        raise ValueError(tensor_ref.view.layout.row.note or "the tensor has no readable elements")
    return content() if callable(content) else copy_to_host(tensor)


@skip_dynamo_recursively
def _store_summary(kind: str, tag: str, value: Any) -> None:
    for tracer in _active_tracers:
        read_value: Callable[[], Any] = (
            partial(_read_elements, value) if isinstance(value, torch.Tensor) else lambda: value
        )
        if not tracer.scope_tracker.thread_local.state.is_tracing_suspended:
            with tracer.suspend_tracing():
                tracer.recorder.call_locked_with_error_handling(
                    tracer.recorder.summaries.add_summary, kind, tag, read_value
                )


@cache
def _register_summary_operator() -> None:
    @torch.library.custom_op("opscope::summary", mutates_args=())
    def log_summary(value: torch.Tensor, kind: str, tag: str) -> None:
        if not torch.compiler.is_compiling():
            _store_summary(kind, tag, value)

    log_summary.register_fake(lambda value, kind, tag: None)
    # The operator has no output, so it would otherwise be eliminated as dead code.
    log_summary.register_effect(EFFECT_TYPE.resolve().ORDERED)


def _add_summary(kind: str, tag: str, value: Any) -> None:
    if torch.compiler.is_dynamo_compiling():
        # With a constant input, the compiler would run the operator once at compile time instead of at each call.
        tensor = (
            torch.zeros((), dtype=torch.float64) + value if isinstance(value, int | float) else torch.as_tensor(value)
        )
        torch.ops.opscope.summary(tensor.detach(), kind, tag)
    elif not torch.compiler.is_compiling():
        _store_summary(kind, tag, value)


def install_summary_hook(tracer: DispatchTracer, patches: PatchStack) -> None:
    _active_tracers.append(tracer)
    patches.callback(_active_tracers.remove, tracer)
    patches.call_after_import(DYNAMO_EVAL_FRAME_MODULE_NAME, _register_summary_operator)
    patches.patch_attribute_until_closed(summary, "_add_summary", _add_summary)
