"""Workarounds for the ways in which any active dispatch mode changes what PyTorch computes."""

from typing import Any

import torch

from opscope.adapters.pytorch import operator_traits
from opscope.adapters.pytorch.private_api import (
    FORWARD_AD_LEVEL,
    DispatchKey,
    DispatchKeySet,
    dispatch_below_autograd,
    force_dispatch_keys,
    get_excluded_dispatch_keys,
    get_included_dispatch_keys,
)
from opscope.adapters.pytorch.tracing import dispatch_mode_stack
from opscope.adapters.pytorch.tracing.call_site_trampolines import Trampoline
from opscope.recording.reversible_monkey_patches import PatchStack


def _build_dispatch_key_set(*names: str) -> DispatchKeySet:
    keys = DispatchKeySet(getattr(DispatchKey, names[0]))
    return keys | _build_dispatch_key_set(*names[1:]) if names[1:] else keys


_LAZY_TENSOR_KEYS = _build_dispatch_key_set("Conjugate", "Negative", "ZeroTensor")
_AUTOCAST_KEYS = _build_dispatch_key_set("AutocastCPU", "AutocastCUDA", "AutocastXPU", "AutocastMPS")


def run_with_restored_dispatch_keys(
    trampoline: Trampoline, op: Any, args: Any, kwargs: Any, propagates_autocast: bool
) -> Any:
    """Run `op` with the lazy-tensor dispatch keys enabled, and the autocast keys too if `propagates_autocast`.

    A mode runs with the higher dispatch keys excluded, also for the operators that `op` calls. Those would otherwise
    ignore lazy conjugates and autocast.
    """
    excluded_keys = get_excluded_dispatch_keys() - _LAZY_TENSOR_KEYS
    if propagates_autocast:
        with torch.overrides.enable_reentrant_dispatch():
            excluded_keys = excluded_keys - (_AUTOCAST_KEYS - get_excluded_dispatch_keys())
    with force_dispatch_keys(get_included_dispatch_keys(), excluded_keys):
        return trampoline(op, args, kwargs)


def install_composite_operator_hooks(mode: Any, patches: PatchStack) -> None:
    """Dispatch certain composite operators to `mode` undecomposed, because their decomposition checks for an active
    mode.
    """
    library = torch.library.Library("aten", "IMPL")
    patches.callback(library._destroy)

    def create_composite_dispatch_kernel(op: Any) -> Any:
        @dispatch_mode_stack.skip_dynamo_recursively
        def dispatch_composite_undecomposed(matrix: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            is_differentiated = (matrix.requires_grad and torch.is_grad_enabled()) or FORWARD_AD_LEVEL.resolve() >= 0
            if is_differentiated or not dispatch_mode_stack.is_dispatch_mode_on_stack(mode):
                return op._op_dk(DispatchKey.CompositeImplicitAutograd, matrix, *args, **kwargs)
            with dispatch_below_autograd():
                return op(matrix, *args, **kwargs)

        return dispatch_composite_undecomposed

    for name in operator_traits.MODE_SENSITIVE_FORWARD_OPS:
        for key in ("AutogradCPU", "AutogradCUDA"):
            library.impl(name, create_composite_dispatch_kernel(getattr(torch.ops.aten, name).default), key)


def install_pinv_autocast_hook(thread_local: Any, patches: PatchStack) -> None:
    """Detect whether autocast applies inside `linalg_pinv`, which it does unless `pinverse` is the caller.

    A mode cannot distinguish the two cases. A kernel on the autocast keys runs only if autocast applies, and sets
    `is_autocast_inherited` in `thread_local.state`.
    """
    library, op = torch.library.Library("aten", "IMPL"), torch.ops.aten.linalg_pinv.atol_rtol_tensor
    patches.callback(library._destroy)

    @dispatch_mode_stack.skip_dynamo_recursively
    def flag_autocast_and_redispatch(keys: DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        thread_local.state.is_autocast_inherited = True
        try:
            return op.redispatch(keys - _AUTOCAST_KEYS, *args, **kwargs)
        finally:
            thread_local.state.is_autocast_inherited = False

    for key in ("AutocastCPU", "AutocastCUDA"):
        library.impl(op, flag_autocast_and_redispatch, key, with_keyset=True)
