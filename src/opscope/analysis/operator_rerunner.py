"""Rerun the operators of a stored run if its framework is installed. The first rerun imports the framework."""

import importlib
import importlib.util
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from opscope.adapters import RERUN_MODULES
from opscope.dtypes import DTYPES
from opscope.numerics.local_error import LocalError, RerunFunction, measure_local_errors
from opscope.operators.canonical_names import get_canonical_name
from opscope.store.run_reader import Run


def make_placeholder_array(shape: Sequence[int], dtype: str) -> np.ndarray | None:
    """Return a zero array without storage for an input whose elements are not read, or None for an unknown `dtype`."""
    return np.broadcast_to(np.zeros((), DTYPES[dtype].numpy_dtype), shape) if dtype in DTYPES else None


class OperatorRerunner:
    """Reruns operators with the framework that recorded a run, and tracks which types could not be rerun."""

    def __init__(self, run: Run, enabled: bool = True) -> None:
        self.package, self._module_name, self._type_prefix = RERUN_MODULES.get(
            str(run.metadata.get("framework")), ("", "", "")
        )
        self.is_installed = bool(self.package) and importlib.util.find_spec(self.package) is not None
        self._is_enabled = enabled
        self.rerun_count = 0
        self.unavailable_types: set[str] = set()
        """The operator types whose rerun was requested but was not possible."""

    def can_rerun(self, type_name: str) -> bool:
        """Return whether `type_name` can be rerun. If not, add it to `unavailable_types`."""
        is_available = self._is_enabled and self.is_installed and type_name.startswith(self._type_prefix)
        if not is_available and "." in type_name:
            self.unavailable_types.add(type_name)
        return is_available

    def get_rerun_function(self, type_name: str, overload: str | None) -> RerunFunction:
        return partial(importlib.import_module(self._module_name).rerun_operator, type_name, overload)

    def compute_output_errors_by_rerun(
        self,
        type_name: str,
        overload: str | None,
        arguments: dict[str, Any],
        inputs: Sequence[Any],
        outputs: Sequence[np.ndarray | None],
        epsilon: float = 0.0,
    ) -> list[LocalError | None]:
        """Return the local error of each of `outputs`. The rerun is first tried in float32, which is several times
        faster.
        """
        rerun = self.get_rerun_function(type_name, overload)
        errors = measure_local_errors(
            get_canonical_name(type_name), rerun, arguments, inputs, outputs, ("float32", "float64"), epsilon
        )
        self.rerun_count += any(errors)
        if not any(errors):
            self.unavailable_types.add(type_name)
        return errors
