"""Shrink the inputs of an operator case as long as its fault still reproduces."""

import re
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from opscope.backend.operator_case import CaseOperand, OperatorCase
from opscope.store.stride_arithmetic import compute_row_major_strides

_TIMEOUT_SECONDS = 120

OperandAxes = list[tuple[int, int]]
"""Pairs of an operand's slot and one of its axes."""


def _iter_equal_size_axis_groups(case: OperatorCase) -> Iterator[OperandAxes]:
    """Yield groups of axes that may have to shrink together. The actual constraints are unknown, so axes of equal size
    are grouped.
    """
    axes_by_size: dict[int, OperandAxes] = {}
    for slot, operand in enumerate(case.operands):
        for axis, size in enumerate(operand.values.shape):
            axes_by_size.setdefault(size, []).append((slot, axis))
    for size in sorted((size for size in axes_by_size if size > 1), reverse=True):
        axes = axes_by_size[size]
        negative_axes = [axis - case.operands[slot].values.ndim for slot, axis in axes]
        aligned_groups = [
            [operand_axis for operand_axis, index in zip(axes, negative_axes, strict=True) if index == negative_axis]
            for negative_axis in negative_axes
        ]
        pairs = [[first, second] for index, first in enumerate(axes[:8]) for second in axes[index + 1 : 8]]
        yield from map(
            list, dict.fromkeys(map(tuple, [axes, *aligned_groups, *([operand_axis] for operand_axis in axes), *pairs]))
        )


def _is_safe_to_shrink(case: OperatorCase, axes: OperandAxes) -> bool:
    """Return whether slicing `axes` cannot crash the process. ATen's internal kernels do not validate shapes or index
    ranges.
    """
    shapes = [operand.values.shape for operand in case.operands]
    kinds = {operand.values.dtype.kind for operand in case.operands if operand.values.ndim}
    is_internal_kernel = re.search(r"^aten\.(_|.*(backward|unpool|cudnn|mkldnn))", case.type)
    has_indices = "i" in kinds and len(kinds) > 1 and (is_internal_kernel or case.device != "cpu")
    # Pooling indices are relative to one spatial plane.
    preserves_planes = "pool" in case.type and all(axis < 2 and len(shapes[slot]) > 3 for slot, axis in axes)
    if has_indices and not preserves_planes:
        return False
    slot, axis = axes[0]
    covers_all_equal_axes = sum(shape.count(shapes[slot][axis]) for shape in shapes) == len(axes)
    return (
        covers_all_equal_axes
        or not is_internal_kernel
        or len(set(shapes)) == 1 == len({axis for _, axis in axes}) == len(axes) / len(shapes)
    )


def _make_dense_operand(operand: CaseOperand, values: np.ndarray, storage_id: int) -> CaseOperand:
    """Return `operand` with `values` in dense storage, keeping the memory order of its axes."""
    order = sorted(range(values.ndim), key=lambda axis: -operand.strides[axis])
    strides_by_axis = dict(zip(order, compute_row_major_strides([values.shape[axis] for axis in order]), strict=True))
    strides = tuple(strides_by_axis[axis] for axis in range(values.ndim))
    return replace(operand, values=values, strides=strides, storage_id=storage_id, offset=0)


def _iter_cases_with_sliced_inputs(case: OperatorCase, axes: OperandAxes) -> Iterator[OperatorCase]:
    size = case.operands[axes[0][0]].values.shape[axes[0][1]]
    half_size, three_quarter_size = size // 2, size - max(size // 4, 1)
    for start, stop in dict.fromkeys(
        [(0, 1), (0, half_size), (half_size, size), (0, three_quarter_size), (size - three_quarter_size, size)]
    ):
        values = [operand.values for operand in case.operands]
        for slot, axis in axes:
            values[slot] = values[slot][(slice(None),) * axis + (slice(start, stop),)]
        # A fault may depend on the original strides or aliasing, but dense inputs give a smaller file, so try them
        # first.
        yield replace(
            case,
            operands=[
                _make_dense_operand(*entry, slot) for slot, entry in enumerate(zip(case.operands, values, strict=True))
            ],
        )
        if any(entry.strides != compute_row_major_strides(entry.values.shape) for entry in case.operands):
            yield case.replace_operand_values(values)


def minimize_faulty_case_inputs(case: OperatorCase, is_faulty: Callable[[OperatorCase], bool]) -> OperatorCase:
    """Slice the inputs of `case` while `is_faulty` stays true, for at most `_TIMEOUT_SECONDS`, and return the smallest
    case found.
    """
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    failed_attempts: set[tuple[object, ...]] = set()
    while True:
        for axes in filter(partial(_is_safe_to_shrink, case), _iter_equal_size_axis_groups(case)):
            key = (*axes, case.operands[axes[0][0]].values.shape[axes[0][1]])
            candidates = (
                candidate
                for candidate in _iter_cases_with_sliced_inputs(case, axes)
                if key not in failed_attempts and time.monotonic() < deadline
            )
            if smaller_case := next(filter(is_faulty, candidates), None):
                case = smaller_case
                break
            failed_attempts.add(key)
        else:
            return case
