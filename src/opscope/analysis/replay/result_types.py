"""The result types of `replay`."""

from dataclasses import dataclass, field
from typing import Any, Literal

from opscope.analysis.replay.output_comparison import OutputComparison
from opscope.analysis.replay.reproducer_export import ReproducerInfo
from opscope.store.op_and_tensor import Op
from opscope.text.notebook_display import NotebookDisplayMixin


@dataclass(frozen=True)
class ReplayResult(NotebookDisplayMixin):
    """The replay of one operator."""

    type: str
    op: Op | None
    """None if a descriptor was replayed."""
    verdict: Literal["identical", "rounding", "diverged", "ran"]
    """`ran` if there is no other result to compare with."""
    reason: str
    target: str
    against: str | None
    """`the recording`, or the target that produced the other result."""
    made_inputs: list[str]
    outputs: list[OutputComparison]
    notes: list[str]
    reproducer: ReproducerInfo | None = None

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {
            "op": self.op and self.op.as_json(),
            "outputs": [output.as_json() for output in self.outputs],
            "reproducer": self.reproducer and self.reproducer.as_json(),
        }

    def __repr__(self) -> str:
        return f"<{self.type} on {self.target}, {self.verdict}: {self.reason}>"


@dataclass
class ReplayGroup:
    """The operators of one type that have the same verdict. `reason`, `op` and `rank` describe the first of them."""

    verdict: str
    """A verdict of `ReplayResult`, or `refused`."""
    type: str
    reason: str
    op: int
    rank: int
    count: int = 0


@dataclass(frozen=True)
class RunReplay(NotebookDisplayMixin):
    """The replay of every operator of a run."""

    counts: dict[str, int]
    groups: list[ReplayGroup] = field(repr=False)
    """The groups whose verdict is not `identical`."""

    @property
    def total(self) -> int:
        return sum(self.counts.values())

    @property
    def verdict(self) -> str:
        return next((candidate for candidate in ("diverged", "rounding", "identical") if self.counts[candidate]), "ran")

    def as_json(self) -> dict[str, Any]:
        groups = [vars(group) for group in self.groups]
        return {"verdict": self.verdict, "total": self.total, "counts": self.counts, "groups": groups}
