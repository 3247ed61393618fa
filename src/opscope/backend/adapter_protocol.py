"""The interface between a recording and the adapter of one framework."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from opscope.recording.reversible_monkey_patches import PatchStack

if TYPE_CHECKING:
    from opscope.recording.recorder import Recorder


class Adapter(Protocol):
    """Reports the operators of one framework to a recorder."""

    def update_hooks(self) -> None:
        """Enable or disable hooks to match the recorder's state. Called after a manual step, a pause, a resume or a
        fork.
        """

    def finish_recording(self, results_unread: bool) -> None:
        """Report all pending work before the recorder closes. `results_unread` is True if the program may not have
        read its last results: it failed, or it continues after a `with` block.
        """


@runtime_checkable
class StepGuardAdapter(Protocol):
    """An adapter that supports `Recording.guard`."""

    def guard_step(self, step_function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `step_function`, so that it runs again under full recording if a light mode rule aborts it."""


AdapterFactory = Callable[["Recorder", PatchStack, Path | None], Adapter]
"""Takes the recorder, the stack that owns the adapter's patches, and the program's script (None for a `with` block)."""
