"""Control a running recording with SIGUSR1, SIGUSR2 and SIGTERM. Handlers that the program has installed are kept."""

import _thread
import os
import signal
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from opscope.recording.reversible_monkey_patches import PatchStack
from opscope.store.signal_mask import block_signals

if TYPE_CHECKING:  # Every command and child process imports this module, which must not load NumPy or Arrow.
    from opscope.recording.recording_state import RecordingState

_DEVICE_TIMEOUT_SECONDS = 0.5  # Short, since the device may be the cause of a hang.


def start_untraced_thread(function: Callable[[], None]) -> None:
    """Start a daemon thread. One from `threading` would be traced if an adapter is already attached."""
    with block_signals():
        _thread.start_new_thread(function, ())


def install_signal_handlers(recorder: "RecordingState", patches: PatchStack) -> None:
    """Make SIGUSR2 toggle recording, and SIGUSR1 and SIGTERM dump the flight recorder, if the options call for them."""

    def install_signal_handler_if_default(signal_number: signal.Signals, action: Callable[[], object]) -> None:
        def handle_signal(*_: Any) -> None:
            action()

        if signal.getsignal(signal_number) == signal.SIG_DFL and threading.current_thread() is threading.main_thread():
            signal.signal(signal_number, handle_signal)
            patches.callback(
                lambda: (
                    signal.getsignal(signal_number) is handle_signal and signal.signal(signal_number, signal.SIG_DFL)
                )
            )

    def run_in_thread(action: Callable[[], None]) -> threading.Thread:
        """Run `action` on a new thread that waits for the recorder's lock, since the signal may have interrupted the
        recorder.
        """
        thread = threading.Thread(
            target=recorder.call_locked_with_error_handling, args=(action,), name="opscope-signal"
        )
        thread.start()
        return thread

    def dump_flight_recorder_and_terminate() -> None:
        try:
            recorder.capture.wait_for_scans(_DEVICE_TIMEOUT_SECONDS)
            recorder.writer.write_buffered_steps()
        finally:  # A full disk must not prevent termination.
            os.kill(os.getpid(), signal.SIGTERM)

    def handle_sigterm() -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        # If this thread holds the lock, the program continues only until it releases it.
        run_in_thread(dump_flight_recorder_and_terminate).join(1)
        if recorder.is_stopped:
            os.kill(os.getpid(), signal.SIGTERM)

    def toggle_recording() -> None:
        recorder.selection.is_enabled = not recorder.selection.is_enabled

    options = recorder.options
    if options.flight or options.light or options.paused or options.watch or options.last:
        install_signal_handler_if_default(signal.SIGUSR2, toggle_recording)
    if options.flight:
        install_signal_handler_if_default(signal.SIGUSR1, lambda: run_in_thread(recorder.writer.write_buffered_steps))
        install_signal_handler_if_default(signal.SIGTERM, handle_sigterm)
