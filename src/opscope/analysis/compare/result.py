"""`CompareResult`, the return value of `compare`, and its coverage counts."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from opscope.analysis.compare.attribution.culprits import Culprit
from opscope.analysis.compare.difference_table import build_difference_table
from opscope.analysis.compare.position_errors import PositionErrors
from opscope.analysis.compare.verdict.verdict_decision import Verdict
from opscope.analysis.compare.verdict.verified_result_counts import ResultSummary
from opscope.analysis.coverage_gaps import CoverageGap
from opscope.numerics.tensor_difference import Tolerance
from opscope.store.coded_user_notes import Note
from opscope.store.op_and_tensor import Op
from opscope.store.run_reader import Run
from opscope.text.notebook_display import NotebookDisplayMixin


@dataclass(frozen=True)
class ComparisonCoverage:
    compared: int
    total: int
    """The suspect's values that have statistics. A view that nothing read has none."""
    weak: int
    """Values compared by order-independent statistics only, because the element order differs or a dump has no
    sketch.
    """
    steps: list[int]
    ranks: list[int]
    method: Literal["statistics", "tensors"]
    reruns: int
    unverified: int = 0
    """Paired values that differ where no finite bound applies. They do not count as compared."""


@dataclass(frozen=True)
class CompareResult(NotebookDisplayMixin):
    reference: Run
    suspect: Run
    verdict: Verdict
    reason: str
    culprits: list[Culprit]
    """The earliest culprit, then the others by decreasing local error."""
    culprit_count: int
    inherited: int
    """How many values only inherit an error."""
    coverage: ComparisonCoverage
    coded_notes: list[Note]
    tolerance: Tolerance | None
    is_lenient: bool
    """Whether a tolerance or a mapping may have excused more than rounding."""
    pairs: np.ndarray = field(repr=False)
    replay: str | None = None
    """The command that runs the culprit again."""
    gaps: list[CoverageGap] = field(default_factory=list)
    """What could not be verified. Without a culprit, any of these makes the verdict `inconclusive`."""
    results: ResultSummary = field(default_factory=ResultSummary, repr=False)
    positions: PositionErrors | None = field(default=None, repr=False)
    """The error of each token or sample of the first output that differs, if the programs differ in structure."""

    @property
    def notes(self) -> list[str]:
        return [note.text for note in self.coded_notes]

    @property
    def last_verified_step(self) -> int | None:
        """The step up to which every result is within the rounding bound."""
        return max(self.results.steps_before_first_unverified, default=None)

    @property
    def culprit(self) -> Op | None:
        return self.culprits[0].op if self.culprits else None

    @property
    def culprit_at(self) -> int:
        """The row of `pairs` at which the first culprit shows."""
        first, pairs = self.culprits[0], self.pairs
        value, rank = (first.tensor.id, first.tensor.rank) if first.tensor else (-1, 0)
        value_rows = np.flatnonzero((pairs["value"] == value) & (pairs["rank"] == rank))
        later_rows = np.flatnonzero((pairs["step"] == first.position[0]) & (pairs["op"] >= first.position[1]))
        return int(next(iter([*value_rows[:1], *later_rows[:1]]), len(pairs) - 1))

    def table(self) -> pa.Table:
        """A row for each pair of values, in execution order. With tensors, this reads them all."""
        return build_difference_table(self.reference, self.suspect, self.pairs, self.tolerance)

    def profile(self, width: int) -> list[float]:
        """Return the largest error in each of at most `width` consecutive ranges of `pairs`."""
        errors = self.pairs["error"]
        starts = np.unique(np.linspace(0, len(errors), width, endpoint=False).astype(int))
        return np.maximum.reduceat(errors, starts).tolist() if len(errors) else []

    def as_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "culprit": self.culprit and self.culprit.as_json(),
            "reason": self.reason,
            "coverage": asdict(self.coverage),
            "culprits": [culprit.as_json() for culprit in self.culprits],
            "culprit_count": self.culprit_count,
            "inherited": self.inherited,
            "notes": self.notes,
            "replay": self.replay,
            "gaps": [asdict(gap) for gap in self.gaps],
            "last_verified_step": self.last_verified_step,
            "positions": self.positions and self.positions.as_json(),
        }

    def __repr__(self) -> str:
        where = f" at {self.culprit.name if self.culprit.id is None else self.culprit.type}" if self.culprit else ""
        return f"<{self.verdict}{where}: {self.reason}>"
