"""Copy the arguments of a call, and convert their tensors to the dtype and the device of the module that gets them."""

import copy
from collections import Counter
from types import FunctionType, MethodType
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import Module

from opscope.adapters.pytorch.state_snapshot import find_reachable_objects
from opscope.errors import UsageError

_UNCOPIED_TYPES = (Module, FunctionType, MethodType)


class WeightPlacement(NamedTuple):
    """The floating-point dtype and the device of most of a module's elements. Both are None for a plain function."""

    dtype: torch.dtype | None
    device: torch.device | None

    @classmethod
    def from_callable(cls, function: object) -> Self:
        module = getattr(function, "__self__", function)
        weights: list[Tensor] = ([*module.parameters()] or [*module.buffers()]) if isinstance(module, Module) else []
        dtype_counts: Counter[torch.dtype] = Counter()
        device_counts: Counter[torch.device] = Counter()
        for weight in weights:
            if weight.is_floating_point() and weight.itemsize > 1:  # An 8-bit float is a storage format.
                dtype_counts[weight.dtype] += weight.numel()
            if not weight.is_meta:
                device_counts[weight.device] += weight.numel()
        return cls(
            max(dtype_counts, key=dtype_counts.__getitem__, default=None),
            max(device_counts, key=device_counts.__getitem__, default=None),
        )


def _choose_conversion[Attribute](
    own: Attribute | None, other: Attribute | None, of_inputs: set[Attribute]
) -> Attribute | None:
    """Return the dtype or device `own` if the inputs are converted to it, or None.

    They are if the other module differs, or if no input has it. Otherwise a mixture of inputs is intentional.
    """
    return own if other not in (None, own) or own not in of_inputs else None


def _copy_tensor(tensor: Tensor, dtype: torch.dtype | None, device: torch.device | None) -> Tensor:
    source = tensor.detach()
    converted = source.to(device=device, dtype=dtype if source.is_floating_point() else None, copy=True)
    if converted.dtype != source.dtype and source.layout == torch.strided and not source.is_nested:
        # An additive mask would otherwise round to -inf.
        is_masked = source == torch.finfo(source.dtype).min
        converted.masked_fill_(is_masked.to(converted.device), torch.finfo(converted.dtype).min)
    return converted.requires_grad_() if tensor.requires_grad else converted


def copy_arguments[Arguments](
    arguments: Arguments, placement: WeightPlacement, other_placement: WeightPlacement
) -> Arguments:
    """Return a deep copy of `arguments` for the module with `placement`. Modules and functions are not copied."""
    objects = find_reachable_objects(arguments, leaf_types=(Tensor, *_UNCOPIED_TYPES))
    tensors = [item for item in objects if isinstance(item, Tensor)]
    dtype = _choose_conversion(placement.dtype, other_placement.dtype, {tensor.dtype for tensor in tensors})
    device = _choose_conversion(placement.device, other_placement.device, {tensor.device for tensor in tensors})
    memo: dict[int, Any] = {id(item): item for item in objects if isinstance(item, _UNCOPIED_TYPES)}
    memo |= {id(tensor): _copy_tensor(tensor, dtype, device) for tensor in tensors}
    try:
        return copy.deepcopy(arguments, memo)
    except (TypeError, RuntimeError, copy.Error) as error:
        raise UsageError(f"each call gets a copy of args and kwargs, and they cannot be copied: {error}") from error
