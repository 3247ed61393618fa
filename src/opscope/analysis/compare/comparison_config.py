"""The configuration of one comparison, shared by all ranks."""

from dataclasses import dataclass

from opscope.adapters import GRAPH_RUNTIMES
from opscope.analysis.compare.alignment.user_mapping import UserMapping
from opscope.analysis.compare.compared_value_counts import uses_dump_profile
from opscope.analysis.compare.profiles.sharded.sharded_vs_single_process import ShardedRun
from opscope.analysis.compare.verdict.step_results import ResultRole
from opscope.numerics.tensor_difference import Tolerance
from opscope.recording.options import IntegerRanges
from opscope.store.run_reader import Run


@dataclass(frozen=True)
class ComparisonConfig:
    reference: Run
    suspect: Run
    mapping: UserMapping
    tolerance: Tolerance | None
    rerun: bool | None
    steps: dict[int, int]
    """Reference step index to suspect step index."""
    sharded_run: ShardedRun | None = None
    """The multi-rank run, if the other run is a single process."""
    selected_steps: IntegerRanges | None = None
    """The suspect's steps that the user selected. Earlier steps are still aligned, but their results are discarded."""
    exact: bool = False
    has_filters: bool = False
    """Whether the user excluded operators from either recording."""
    has_same_length: bool = True
    """Whether both runs finished equally many steps."""

    @property
    def reported_steps(self) -> list[int]:
        return [step for step in self.steps.values() if self.selected_steps is None or step in self.selected_steps]

    @property
    def required_roles(self) -> tuple[ResultRole, ...]:
        if self.has_filters or self.is_dump_comparison:
            return ()
        return ("output",) if self.is_cross_runtime else ("output", "read", "gradient", "parameter", "buffer")

    @property
    def is_cross_runtime(self) -> bool:
        return any(run.metadata.get("framework") in GRAPH_RUNTIMES for run in (self.reference, self.suspect))

    @property
    def is_dump_comparison(self) -> bool:
        return bool(self.sharded_run) or uses_dump_profile(self.reference) or uses_dump_profile(self.suspect)
