"""Log summaries from anywhere in a model's code. They are stored in the run; without a recording the calls do nothing.

A value is a tensor, an array or a number. Its elements are copied immediately.
"""

from collections.abc import Callable
from typing import Any

__all__ = ["histogram", "image", "scalar", "tensor"]

_add_summary: Callable[[str, str, Any], None] | None = None


def scalar(tag: str, value: Any) -> None:
    """Log `value` as a scalar under `tag`."""
    if _add_summary is not None:
        _add_summary("scalar", tag, value)


def image(tag: str, value: Any) -> None:
    """Log `value` as an image under `tag`. Its layout is HW, CHW, HWC or a batch of them, with 1, 3 or 4 channels."""
    if _add_summary is not None:
        _add_summary("image", tag, value)


def histogram(tag: str, value: Any) -> None:
    """Log a 64-bin histogram of the finite elements of `value` under `tag`."""
    if _add_summary is not None:
        _add_summary("histogram", tag, value)


def tensor(tag: str, value: Any) -> None:
    """Log all elements of `value` under `tag`."""
    if _add_summary is not None:
        _add_summary("tensor", tag, value)
