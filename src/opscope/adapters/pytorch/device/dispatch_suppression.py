"""Run opscope's own device operators without any dispatch mode, function transform or JIT trace observing them."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from opscope.adapters.pytorch.private_api import (
    disable_autocast,
    disable_function_transforms,
    disable_torch_dispatch,
    disable_torch_function,
    is_jit_tracing,
    set_inference_mode,
)
from opscope.adapters.pytorch.tracing.tensor_storage_resolver import suspend_jit_tracing

DispatchSuppressor = Callable[[], contextlib.AbstractContextManager[None]]


@contextlib.contextmanager
def suppress_dispatch_hooks(thread_local: Any, device: torch.device) -> Iterator[None]:
    """Disable modes, transforms, autocast and JIT tracing, and select `device`. `thread_local` holds the thread's
    state.

    This costs more than a kernel launch, so the common scan path runs no operator.
    """
    state = thread_local.state
    was_in_dispatch, state.in_dispatch = state.in_dispatch, True
    try:
        with (
            suspend_jit_tracing() if is_jit_tracing() else contextlib.nullcontext(),
            set_inference_mode(True),
            disable_torch_dispatch(),
            disable_torch_function(),
            disable_function_transforms(),
            disable_autocast(),
            torch.accelerator.device_index(device.index if device.type != "mps" else None),
        ):
            yield
    finally:
        state.in_dispatch = was_in_dispatch
