"""Locate the tokens or samples at which the model outputs of two runs differ."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from opscope.analysis.compare.alignment.row_index import RowIndex
from opscope.analysis.compare.error_model.agreement import Agreement

_MAX_ROW_COUNT = 50_000


@dataclass(frozen=True)
class PositionErrors:
    """The error of each row of one model output, against the nearest row of the other run's outputs."""

    in_reference: bool
    step: int
    shape: tuple[int, ...]
    """The shape of the output without its last axis, as (batch, token) or (batch,)."""
    errors: list[float]
    """Relative L2, in row-major order, and at most 1."""
    allowed: float

    @property
    def differing_indices(self) -> list[tuple[int, ...]]:
        """The indices of the rows whose error exceeds rounding."""
        return list(map(tuple, np.argwhere(np.reshape(self.errors, self.shape) > self.allowed).tolist()))

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"first_differing": self.differing_indices[0]}


def find_position_errors(reference: Agreement, suspect: Agreement) -> PositionErrors | None:
    """Return the errors of the first output that differs, in the run whose outputs are larger. None without tensors."""
    outputs = [
        [result.value for result in side.group.results if result.role == "output"] for side in (reference, suspect)
    ]
    in_reference = len(outputs[0]) < len(outputs[1])
    side, other = (reference, suspect) if in_reference else (suspect, reference)
    for value in outputs[not in_reference]:
        rows = (
            side.index.get_fingerprints(value, "rows") if not side.agrees(value) and 1 < len(value.shape) < 4 else None
        )
        other_rows = [
            fingerprints
            for other_value in outputs[in_reference]
            if rows is not None and other_value.shape[-1:] == value.shape[-1:]
            if (fingerprints := other.index.get_fingerprints(other_value, "rows")) is not None
        ]
        if rows is not None and 0 < sum(map(len, other_rows)) <= _MAX_ROW_COUNT and len(rows) <= _MAX_ROW_COUNT:
            errors = RowIndex(other_rows).match_rows(rows, 1.0, is_exhaustive=True).row_errors
            step = next(
                step.step_index for step in side.group.steps if any(end.value is value for end in step.boundary_values)
            )
            position_errors = PositionErrors(
                in_reference, step, value.shape[:-1], errors.tolist(), 1.5 * side.get_bound(value).allowed
            )
            return position_errors if position_errors.differing_indices else None
    return None
