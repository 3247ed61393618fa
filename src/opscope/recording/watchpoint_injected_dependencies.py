"""The functions of higher layers that live watchpoints call."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opscope.recording.non_finite_monitor import HarmfulNanFinder
    from opscope.recording.recorder import Recorder
    from opscope.store.hit_and_summary_events import Hit


class WatchpointCallbacks:
    """`opscope.layer_callback_wiring` sets these class attributes."""

    find_harmful_nan_hit: "HarmfulNanFinder"
    pause_at_hit: Callable[["Recorder", "Hit"], None]
    """Opens the debugger prompt."""
