"""Keep the dispatch mode attached to every Python thread while tracing is enabled. The mode stack is thread-local."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from opscope.adapters.pytorch.hooks import cross_thread_callback_scheduler
from opscope.adapters.pytorch.tracing import dispatch_mode_stack
from opscope.adapters.pytorch.tracing.dispatch_tracer import DispatchTracer
from opscope.recording.reversible_monkey_patches import PatchStack


def install_thread_hooks(tracer: DispatchTracer, patches: PatchStack) -> None:
    recorder = tracer.recorder

    def run_thread_with_dispatch_mode(bootstrap: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
        tracer.attach_or_detach_dispatch_mode()
        try:
            bootstrap(thread)
        finally:
            tracer.detach_from_thread()

    def detach_dispatch_mode_on_thread_exit(delete: Callable[..., None], thread: threading.Thread, *args: Any) -> None:
        """A thread that was started before the recording does not pass through `run_thread_with_dispatch_mode`."""
        tracer.detach_from_thread()
        delete(thread, *args)

    def update_current_thread_dispatch_mode() -> bool:
        # An inference block that began before the recording restores the dispatch keys of that time as it ends, which
        # disables the mode. So the callback stays scheduled until then, and pushes the mode again.
        is_in_inference = torch.is_inference_mode_enabled()
        if not is_in_inference and not detach_mode_from_current_thread():
            return False
        tracer.attach_or_detach_dispatch_mode()
        return (
            not is_in_inference
            and tracer.scope_tracker.thread_local.state.is_attached == tracer.recorder.is_tracing_enabled
        )

    def detach_mode_from_current_thread() -> bool:
        state = tracer.scope_tracker.thread_local.state
        if not state.in_dispatch and dispatch_mode_stack.can_modify_dispatch_mode_stack():
            tracer.detach_from_thread()
        return not state.is_attached

    def schedule_mode_update_on_other_threads() -> None:
        # A DataLoader worker switches recorders for each batch, and only the thread that fetches it is recorded.
        if tracer.recorder is not recorder or recorder.is_in_forked_child:
            return
        cross_thread_callback_scheduler.cancel_scheduled_thread_callback(update_current_thread_dispatch_mode)
        thread_ids = _list_non_opscope_thread_ids() if recorder.is_tracing_enabled else tracer.attached_thread_ids
        if (
            not cross_thread_callback_scheduler.schedule_callback_on_other_threads(
                update_current_thread_dispatch_mode, thread_ids
            )
            and recorder.is_tracing_enabled
        ):
            recorder.add_unobserved_work_note(
                "Running threads could not be recorded: sys.monitoring has no free tool id."
            )

    def schedule_mode_detach_on_other_threads() -> None:
        tracer.on_tracing_change = None
        cross_thread_callback_scheduler.cancel_scheduled_thread_callback(update_current_thread_dispatch_mode)
        cross_thread_callback_scheduler.schedule_callback_on_other_threads(
            detach_mode_from_current_thread, tracer.attached_thread_ids
        )

    patches.wrap_function(threading.Thread, "_bootstrap_inner", run_thread_with_dispatch_mode)
    patches.wrap_function(threading.Thread, "_delete", detach_dispatch_mode_on_thread_exit)
    tracer.on_tracing_change = schedule_mode_update_on_other_threads
    patches.callback(schedule_mode_detach_on_other_threads)


def _list_non_opscope_thread_ids() -> set[int]:
    internal_thread_ids = {thread.ident for thread in threading.enumerate() if thread.name.startswith("opscope-")}
    return cross_thread_callback_scheduler.list_python_thread_ids() - internal_thread_ids
