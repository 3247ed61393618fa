"""Run a callback before `os._exit`, which runs no exit handler."""

import os
from collections.abc import Callable

from opscope.recording.reversible_monkey_patches import PatchStack


def install_exit_hook(patches: PatchStack, before_exit: Callable[[bool], None]) -> None:
    """Make `os._exit` call `before_exit(failed)` first. The process exits even if `before_exit` raises."""

    def run_callback_then_exit(original_exit: Callable[[int], None], status: int) -> None:
        try:
            before_exit(status != 0)
        finally:
            original_exit(status)

    patches.wrap_function(os, "_exit", run_callback_then_exit)
