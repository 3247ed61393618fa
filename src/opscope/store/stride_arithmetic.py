"""Arithmetic on shapes and strides, both in elements."""

from collections.abc import Sequence


def compute_storage_span_in_elements(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Return the number of storage elements from the tensor's first element to its last, inclusive."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Return whether each storage element in the tensor's span is exactly one element of the tensor."""
    expected_stride = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride != expected_stride:
            return False
        expected_stride *= max(size, 1)
    return True


def compute_row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1]
    for size in reversed(shape):
        strides.append(strides[-1] * max(size, 1))
    return tuple(reversed(strides[:-1]))
