"""Keep opscope's threads from receiving the program's signals."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

_FAULT_SIGNALS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}


@contextmanager
def block_signals() -> Iterator[None]:
    """Block asynchronous signals in this context. A thread that starts in it inherits the mask.

    The kernel delivers a signal to any thread that does not block it, so an unmasked opscope thread would let a SIGTERM
    end a program that has blocked it to save a checkpoint first.
    """
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULT_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
