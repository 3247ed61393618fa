"""Build tensors from a case's operands with their recorded strides, alignment and aliasing."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from opscope.adapters.pytorch.private_api import create_negated_view
from opscope.backend.operator_case import CaseOperand, ExecutionConfig, OperatorCase, cast_to_precision
from opscope.dtypes import get_array_dtype
from opscope.errors import TargetError
from opscope.store.stride_arithmetic import compute_storage_span_in_elements

_ALIGNMENT_ELEMENTS = 64  # A kernel may take a different code path for unaligned memory.
_STORAGE_ADDRESSING_PATTERN = re.compile("as_strided|^aten.(set|resize)_")


def is_device_available(device: str) -> bool:
    match = re.fullmatch(r"(cpu|cuda|xpu|mps)(?::([0-9]{1,2}))?", device)
    if not match or match[1] == "cpu":
        return bool(match)
    return int(match[2] or 0) < getattr(torch, match[1]).device_count()


def resolve_replay_device(recorded_device: str, case: OperatorCase, config: ExecutionConfig) -> torch.device:
    """Return the replay device for `recorded_device`. A CPU scalar of a GPU operator stays on the CPU."""
    device = (
        config.device
        if config.device and (recorded_device == case.device or recorded_device != "cpu")
        else recorded_device
    )
    if not is_device_available(device):
        raise TargetError(f"this PyTorch has no device {device}")
    return torch.device(device)


def _compute_operand_end_offset(operand: CaseOperand) -> int:
    return operand.offset + compute_storage_span_in_elements(operand.values.shape, operand.strides)


def _group_overlapping_operands(operands: Sequence[CaseOperand]) -> Iterator[list[int]]:
    def get_storage_id_and_dtype(slot: int) -> tuple[int, str]:
        return operands[slot].storage_id, get_array_dtype(operands[slot].values).name

    group: list[int] = []
    end = 0
    for slot in sorted(range(len(operands)), key=lambda slot: (get_storage_id_and_dtype(slot), operands[slot].offset)):
        if group and (
            get_storage_id_and_dtype(slot) != get_storage_id_and_dtype(group[0]) or operands[slot].offset > end
        ):
            yield group
            group, end = [], 0
        group.append(slot)
        end = max(end, _compute_operand_end_offset(operands[slot]))
    yield from [group] if group else []


def build_operand_tensors(case: OperatorCase, config: ExecutionConfig) -> list[torch.Tensor]:
    operands = case.operands
    tensors: dict[int, torch.Tensor] = {}
    for group in _group_overlapping_operands(operands):
        first_operand = operands[group[0]]
        start = (
            0
            if _STORAGE_ADDRESSING_PATTERN.search(case.type)
            else first_operand.offset // _ALIGNMENT_ELEMENTS * _ALIGNMENT_ELEMENTS
        )
        dtype = get_array_dtype(cast_to_precision(np.empty(0, first_operand.values.dtype), config.precision))
        host_buffer = np.zeros(
            max(_compute_operand_end_offset(operands[slot]) for slot in group) - start, dtype.numpy_dtype
        )
        for operand in (operands[slot] for slot in group if operands[slot].is_read and operands[slot].values.size):
            byte_strides = [stride * dtype.itemsize for stride in operand.strides]
            strided_view = np.lib.stride_tricks.as_strided(
                host_buffer[operand.offset - start :], operand.values.shape, byte_strides
            )
            values = np.conj(operand.values) if "conjugated" in (operand.lazy_transform or "") else operand.values
            strided_view[...] = cast_to_precision(
                -values if "negated" in (operand.lazy_transform or "") else values, config.precision
            )
        # Copy, because memory shared with NumPy is neither aligned nor resizable.
        buffer = torch.from_numpy(host_buffer.view(np.uint8)).to(
            resolve_replay_device(first_operand.device, case, config), copy=True
        )
        views: dict[tuple[object, ...], torch.Tensor] = {}
        for slot in group:
            geometry = operands[slot].offset - start, operands[slot].values.shape, operands[slot].strides
            tensor = buffer.new_empty(0, dtype=getattr(torch, dtype.name)).set_(buffer.untyped_storage(), *geometry)
            lazy_flags = operands[slot].lazy_transform or ""
            tensor = tensor.conj() if "conjugated" in lazy_flags else tensor
            tensors[slot] = views.setdefault(
                (geometry, lazy_flags), create_negated_view(tensor) if "negated" in lazy_flags else tensor
            )
    return [tensors[slot] for slot in range(len(operands))]
