"""Assertion helpers for users' test suites."""

import os
from collections.abc import Callable
from typing import Any

from opscope.analysis.compare.api import compare
from opscope.analysis.compare.result import CompareResult
from opscope.report.compare import render_report
from opscope.report.formatters import render_to_string
from opscope.store.run_reader import Run


def assert_runs_agree(
    reference: Run | str | os.PathLike[str] | Callable[..., Any],
    suspect: Run | str | os.PathLike[str] | Callable[..., Any] | None = None,
    **options: Any,
) -> CompareResult:
    """Raise AssertionError unless the verdict is `identical` or `rounding`. `options` are those of `compare`."""
    __tracebackhide__ = True
    result = compare(reference, suspect, **options)
    if result.verdict not in ("identical", "rounding"):
        raise AssertionError(render_to_string(render_report(result)))
    return result
