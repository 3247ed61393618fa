"""Close a child's stream on SIGTERM, which pools and launchers send at shutdown, and then terminate the process."""

import ctypes
import os
import signal
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from opscope.recording.recording_control_signals import start_untraced_thread
from opscope.recording.reversible_monkey_patches import PatchStack

if TYPE_CHECKING:
    from opscope.recording.recorder import Recorder

CLOSE_TIMEOUT_SECONDS = 5.0
_fork_callbacks: list[Callable[[], None]] = []
_fork_state = threading.local()


def _terminate_process() -> None:
    # `signal.signal` works only on the main thread.
    ctypes.CDLL(None).signal(int(signal.SIGTERM), ctypes.c_void_p(int(signal.SIG_DFL)))
    os.kill(os.getpid(), signal.SIGTERM)


def install_sigterm_stream_closer(recorder: "Recorder", close_stream: Callable[[], None], patches: PatchStack) -> None:
    """Call `close_stream` on SIGTERM. Do nothing if the program handles SIGTERM itself, or if this is not the main
    thread.

    Python runs a handler only when the main thread leaves C code, which a blocked collective never does. So a separate
    thread does the work, notified immediately through the interpreter's wakeup descriptor.
    """
    if signal.getsignal(signal.SIGTERM) != signal.SIG_DFL or threading.current_thread() is not threading.main_thread():
        return
    read_end, write_end = os.pipe()
    os.set_blocking(write_end, False)

    def is_installed() -> bool:
        # Lightning installs a handler that also calls the previous one, and expects the process to continue.
        return signal.getsignal(signal.SIGTERM) is handle_signal

    def handle_signal(*_: Any) -> None:
        if not is_installed():
            return
        os.write(write_end, bytes([signal.SIGTERM]))  # The program may have set another wakeup descriptor.
        if not recorder.lock._is_owned():  # type: ignore[attr-defined]
            threading.Event().wait(CLOSE_TIMEOUT_SECONDS)
            _terminate_process()

    def wait_for_sigterm_and_close_stream() -> None:
        while signal_numbers := os.read(read_end, 64):
            if signal.SIGTERM in signal_numbers and is_installed():
                try:
                    if recorder.lock.acquire(timeout=CLOSE_TIMEOUT_SECONDS):
                        close_stream()
                finally:
                    _terminate_process()
        os.close(read_end)

    def uninstall_handler() -> None:
        if (
            threading.current_thread() is not threading.main_thread()
            or uninstall_handler_in_forked_child not in _fork_callbacks
        ):
            return
        _fork_callbacks.remove(uninstall_handler_in_forked_child)
        if is_installed():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if (descriptor := signal.set_wakeup_fd(-1)) != write_end:
            signal.set_wakeup_fd(descriptor)
        os.close(write_end)

    def uninstall_handler_in_forked_child() -> None:
        uninstall_handler()
        os.close(read_end)

    start_untraced_thread(wait_for_sigterm_and_close_stream)
    _fork_callbacks.append(uninstall_handler_in_forked_child)
    signal.signal(signal.SIGTERM, handle_signal)
    if (earlier_descriptor := signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)) != -1:
        signal.set_wakeup_fd(earlier_descriptor)
    patches.callback(uninstall_handler)


def _block_sigterm() -> None:
    """Block SIGTERM during a fork. Until the child has removed the handler, Python would drop its SIGTERM and notify
    the parent's thread.
    """
    if _fork_callbacks:
        _fork_state.signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _unblock_sigterm() -> None:
    if (signal_mask := vars(_fork_state).pop("signal_mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)


def _reset_sigterm_handling_after_fork() -> None:
    for callback in list(_fork_callbacks):
        callback()
    _unblock_sigterm()


os.register_at_fork(
    before=_block_sigterm, after_in_parent=_unblock_sigterm, after_in_child=_reset_sigterm_handling_after_fork
)
