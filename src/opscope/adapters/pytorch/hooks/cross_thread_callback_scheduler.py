"""Run a callback on other threads, each before its next Python instruction.

`sys.monitoring` events are enabled only for the code objects on the stacks of those threads, and only until the
callback has run there. An idle thread therefore costs nothing, whereas `threading.setprofile_all_threads` would
instrument all code for as long as one thread sleeps.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FrameType

import torch

from opscope.adapters.pytorch.hooks.monitoring_tool_ids import (
    acquire_sys_monitoring_tool_id,
    release_sys_monitoring_tool_id,
)
from opscope.adapters.pytorch.tracing.dispatch_mode_stack import skip_dynamo_recursively

ThreadCallback = Callable[[], bool]
"""Returns False to be called again at the thread's next instrumented instruction."""

_INSTRUCTION_EVENT = sys.monitoring.events.INSTRUCTION
# Code in these directories may be between two changes of the mode stack.
_UNINTERRUPTED_PREFIXES = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[3]}{os.sep}")


@dataclass
class _ThreadCallbackRequest:
    callbacks: list[ThreadCallback] = field(default_factory=list)
    code_objects: dict[int, CodeType] = field(default_factory=dict)


_lock = threading.RLock()
_requests: dict[int, _ThreadCallbackRequest] = {}
_instrumented_code: dict[int, CodeType] = {}
_tool_id: int | None = None


def list_python_thread_ids() -> set[int]:
    return set(sys._current_frames())


def _collect_stack_code_objects(frame: FrameType | None) -> dict[int, CodeType]:
    code_objects = {}
    while frame is not None:
        if not frame.f_code.co_filename.startswith(_UNINTERRUPTED_PREFIXES):
            code_objects[id(frame.f_code)] = frame.f_code
        frame = frame.f_back
    return code_objects


def _update_sys_monitoring_local_events() -> None:
    global _tool_id
    for thread_id in [thread_id for thread_id, request in _requests.items() if not request.callbacks]:
        del _requests[thread_id]
    if _tool_id is None:
        return
    required = {key: code for request in _requests.values() for key, code in request.code_objects.items()}
    for key in _instrumented_code.keys() - required.keys():
        sys.monitoring.set_local_events(_tool_id, _instrumented_code.pop(key), 0)
    for key in required.keys() - _instrumented_code.keys():
        _instrumented_code[key] = required[key]
        sys.monitoring.set_local_events(_tool_id, required[key], _INSTRUCTION_EVENT)
    if not _requests:
        release_sys_monitoring_tool_id(_tool_id, _INSTRUCTION_EVENT)
        _tool_id = None


@skip_dynamo_recursively
def _run_current_thread_callbacks(code: CodeType, offset: int) -> None:
    if threading.get_ident() not in _requests:
        return
    with _lock:
        if request := _requests.get(threading.get_ident()):
            request.callbacks = [callback for callback in request.callbacks if not callback()]
            if not request.callbacks:
                _update_sys_monitoring_local_events()


def schedule_callback_on_other_threads(callback: ThreadCallback, thread_ids: Iterable[int]) -> bool:
    """Schedule `callback` on `thread_ids`, except the calling thread. Return False if `sys.monitoring` has no free tool
    id.
    """
    global _tool_id
    target_thread_ids = (set(thread_ids) & list_python_thread_ids()) - {threading.get_ident()}
    if not target_thread_ids:
        return True
    with _lock:
        if (
            _tool_id is None
            and (_tool_id := acquire_sys_monitoring_tool_id(_INSTRUCTION_EVENT, _run_current_thread_callbacks)) is None
        ):
            return False
        for thread_id in target_thread_ids:
            _requests.setdefault(thread_id, _ThreadCallbackRequest()).callbacks.append(callback)
        # A running thread may enter other code before its stack is instrumented. Once it reaches instrumented code,
        # it waits for `_lock` and its stack stops changing.
        is_stable = False
        while not is_stable:
            is_stable, frames = True, sys._current_frames()
            for thread_id in target_thread_ids:
                code_objects, request = _collect_stack_code_objects(frames.get(thread_id)), _requests[thread_id]
                is_stable &= code_objects.keys() <= request.code_objects.keys()
                request.code_objects |= code_objects
            _update_sys_monitoring_local_events()
    return True


def cancel_scheduled_thread_callback(callback: ThreadCallback) -> None:
    with _lock:
        running_ids = list_python_thread_ids()
        for thread_id, request in _requests.items():
            request.callbacks = [
                other for other in request.callbacks if other is not callback and thread_id in running_ids
            ]
        _update_sys_monitoring_local_events()


def _reset_after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _requests.clear()
    _update_sys_monitoring_local_events()


os.register_at_fork(after_in_child=_reset_after_fork)
