"""Insert and remove a mode on this thread's dispatch stack, below any other modes, and hide wrappers from Dynamo."""

from collections.abc import Callable
from functools import cache
from types import CodeType
from typing import Any

from opscope.adapters.pytorch.private_api import (
    FrameAction,
    FrameExecutionStrategy,
    count_dispatch_modes,
    get_current_graph_task_id,
    get_dispatch_mode_at,
    get_frame_evaluation_callback,
    pop_dispatch_mode,
    push_dispatch_mode,
    set_execution_strategy,
)


def _pop_all_dispatch_modes() -> list[Any]:
    return [pop_dispatch_mode(None) for _ in range(count_dispatch_modes())][::-1]


def insert_dispatch_mode_at_bottom(mode: Any) -> None:
    """Insert `mode` at the bottom of the stack, where it receives the final operators and no other mode's exit pops
    it.
    """
    for stack_mode in (mode, *_pop_all_dispatch_modes()):
        push_dispatch_mode(stack_mode)


def remove_dispatch_mode_from_stack(mode: Any) -> bool:
    """Remove `mode`, and return whether it was on the stack."""
    modes = _pop_all_dispatch_modes()
    for stack_mode in modes:
        if stack_mode is not mode:
            push_dispatch_mode(stack_mode)
    return any(stack_mode is mode for stack_mode in modes)


def is_dispatch_mode_on_stack(mode: Any) -> bool:
    return any(get_dispatch_mode_at(index) is mode for index in range(count_dispatch_modes()))


def can_modify_dispatch_mode_stack() -> bool:
    """Return False in a backward pass or under Dynamo, where PyTorch restores the dispatch keys but not the stack on
    exit.
    """
    return get_current_graph_task_id() == -1 and get_frame_evaluation_callback() is None


def skip_dynamo_recursively[Function: Callable[..., Any]](function: Function) -> Function:
    """Exclude `function` and its callees from `torch.compile`. Unlike `torch.compiler.disable`, this adds no call
    overhead.
    """
    set_execution_strategy(function.__code__, FrameExecutionStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function


@cache
def _exclude_from_stacklevel(code: CodeType) -> CodeType:
    """`warnings.warn` does not count a frame whose file name contains both "importlib" and "_bootstrap"."""
    return code.replace(co_filename=f"{code.co_filename} (wrapper, skipped like importlib._bootstrap)")


def hide_wrapper_frame[Function: Callable[..., Any]](function: Function) -> Function:
    """Exclude the wrapper `function`, but not its callees, from `torch.compile` and from the `stacklevel` of
    warnings.
    """
    function.__code__ = _exclude_from_stacklevel(function.__code__)
    set_execution_strategy(function.__code__, FrameExecutionStrategy(FrameAction.SKIP, FrameAction.DEFAULT))
    return function
