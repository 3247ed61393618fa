"""Rerun one stored ATen operator in a higher-precision floating-point dtype."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from opscope.adapters.pytorch import operator_traits
from opscope.adapters.pytorch.replay import aten_binding
from opscope.adapters.pytorch.replay.lstm_reference import LSTM_KERNELS, rerun_lstm
from opscope.backend.operator_case import get_dtype_for_precision
from opscope.dtypes import get_array_dtype
from opscope.operators.device_kernel_to_cpu_form import convert_operator_to_cpu_form
from opscope.operators.operator_table import CPU_ATTENTION_TYPE
from opscope.store.op_and_tensor import get_input_names

_CELL_NAMES = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_RECURRENT_TYPES = (*LSTM_KERNELS, *(f"aten.{name}{suffix}" for name in _CELL_NAMES for suffix in ("", "_cell")))
# The kernels of GradScaler and the fused optimizers take these only in float32.
_LOSS_SCALE_ARGUMENTS = ("found_inf", "inv_scale", "grad_scale")


def _to_tensor_at_precision(values: np.ndarray, precision: str) -> torch.Tensor:
    return torch.from_numpy(
        np.array(values, get_dtype_for_precision(get_array_dtype(values).name, precision), order="C")
    )


def _get_cpu_device(device: str) -> torch.device:
    return torch.device("cpu")


def _compute_attention_logsumexp(
    arguments: dict[str, Any], tensors: list[torch.Tensor], precision: str
) -> torch.Tensor:
    """Return the `logsumexp` that the CPU attention kernel's forward pass would have saved for its backward pass."""
    op, forward_arguments = (
        aten_binding.find_aten_operator(CPU_ATTENTION_TYPE, None),
        convert_operator_to_cpu_form(CPU_ATTENTION_TYPE, arguments).arguments,
    )
    args, kwargs = aten_binding.bind_arguments(op, forward_arguments, tensors, precision, _get_cpu_device)
    return op(*args, **kwargs)[1]


def rerun_operator(
    type_name: str, overload: str | None, arguments: dict[str, Any], inputs: Sequence[np.ndarray], precision: str
) -> list[np.ndarray | None] | None:
    """Return the outputs in recording order, or None if the operator is random or does not support `precision`."""
    type_name, arguments, kernel_specific_slots = convert_operator_to_cpu_form(type_name, arguments)
    op = aten_binding.find_aten_operator(type_name, overload)
    if op is None or not inputs:
        return None
    # A recurrent layer in a 16-bit type rounds at every time step, which the bound for one operator does not allow.
    is_high_precision_recurrent = type_name in _RECURRENT_TYPES and inputs[0].dtype in (np.float32, np.float64)
    if (
        operator_traits.NON_UPCASTABLE_OPERATOR_PATTERN.search(op._opname)
        and not is_high_precision_recurrent
        and type_name != "aten._pack_padded_sequence"
    ):
        return None
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    rng_state = torch.get_rng_state() if is_random else None
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tensors = [_to_tensor_at_precision(values, precision) for values in inputs]
            if type_name in LSTM_KERNELS:
                return rerun_lstm(type_name, arguments, inputs)
            for slot, name in get_input_names(arguments).items():
                if name in _LOSS_SCALE_ARGUMENTS or (type_name, name) == ("aten._amp_update_scale_", "self"):
                    tensors[slot] = _to_tensor_at_precision(inputs[slot], "float32")
            if type_name == f"{CPU_ATTENTION_TYPE}_backward":
                tensors.append(_compute_attention_logsumexp(arguments, tensors, precision))
                arguments = arguments | {"logsumexp": {"tensor": len(tensors) - 1}}
            args, kwargs = aten_binding.bind_arguments(op, arguments, tensors, precision, _get_cpu_device)
            results = aten_binding.list_operator_outputs(op, args, kwargs, op(*args, **kwargs))
    except (RuntimeError, TypeError, ValueError, LookupError):
        return None
    finally:
        if rng_state is not None:
            is_random = not torch.equal(rng_state, torch.get_rng_state())
            torch.set_rng_state(rng_state)
    outputs = [result.numpy(force=True) if result.layout == torch.strided else None for result in results]
    for slot in kernel_specific_slots:
        outputs.insert(slot, None)
    return None if is_random else outputs
