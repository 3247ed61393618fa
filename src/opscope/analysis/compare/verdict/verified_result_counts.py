"""The counts and examples of verified and unverified results, over all steps and ranks."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

GapKind = Literal["unpaired", "unmeasured", "order_free", "unbounded"]


class UnverifiedResult(NamedTuple):
    step: int
    kind: GapKind
    description: str


@dataclass
class ResultSummary:
    verified_count: int = 0
    unverified_count: int = 0
    one_sided_reads: Counter[str] = field(default_factory=Counter)
    """For `reference` and `suspect`: how many values only that program reads, as for extra logging."""
    ignored_count: int = 0
    """Results that depend on a difference which the user's mapping ignores."""
    largest_error: float = 0.0
    """Of the verified outputs and reads."""
    has_difference: bool = False
    verified_steps: set[int] = field(default_factory=set)
    unverified_steps: set[int] = field(default_factory=set)
    examples: dict[GapKind, UnverifiedResult] = field(default_factory=dict)
    """The first unverified result of each kind."""

    def count_verified_results(self, step: int, count: int = 1) -> None:
        self.verified_count += count
        self.verified_steps.add(step)

    def record_unverified_result(self, result: UnverifiedResult) -> None:
        self.unverified_count += 1
        self.unverified_steps.add(result.step)
        self.examples.setdefault(result.kind, result)

    def merge_results(self, other: "ResultSummary") -> None:
        self.verified_count += other.verified_count
        self.unverified_count += other.unverified_count
        self.one_sided_reads += other.one_sided_reads
        self.ignored_count += other.ignored_count
        self.largest_error = max(self.largest_error, other.largest_error)
        self.has_difference |= other.has_difference
        self.verified_steps |= other.verified_steps
        self.unverified_steps |= other.unverified_steps
        for kind, example in other.examples.items():
            self.examples[kind] = min(example, self.examples.get(kind, example), key=lambda result: result.step)

    @property
    def steps_before_first_unverified(self) -> list[int]:
        """The steps before the first one that has an unverified result."""
        first_unverified = min(self.unverified_steps, default=None)
        return sorted(step for step in self.verified_steps if first_unverified is None or step < first_unverified)
