"""`check`: rank operators by their local error, and assess the risk of running them in a lower precision."""

import os
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from opscope.analysis.check.error_measurement import measure_local_errors
from opscope.analysis.check.unchecked_operators import count_unchecked_operators, describe_unchecked_operators
from opscope.analysis.coverage_gaps import (
    CoverageGap,
    RunVerdict,
    decide_verdict,
    find_run_gaps_with_remedies,
    serialize_verdict,
)
from opscope.analysis.recorded_content_counts import Coverage, require_non_empty_run
from opscope.analysis.suggested_commands import format_replay_command
from opscope.analysis.table_join import compute_join_keys, join_table_rows_by_rank_and_id
from opscope.analysis.task_executors import create_executor
from opscope.dtypes import DTYPES, LOW_PRECISION_DTYPES
from opscope.errors import RunError
from opscope.formats.importer.api import open_run
from opscope.numerics.local_error import LocalError, compute_error_ratio
from opscope.operators.canonical_names import is_graph_runtime_operator_type
from opscope.store.op_and_tensor import Op
from opscope.store.run_reader import Run
from opscope.text.notebook_display import NotebookDisplayMixin
from opscope.text.plurals_and_suggestions import format_count, pluralize_noun

_MAX_RANKED_OPERATORS = 20
MIN_UNDERFLOW_FRACTION = 0.01


@dataclass(frozen=True)
class RankedOperator:
    """An operator with the local error (`own`) of its worst output (`slot`)."""

    op: Op
    slot: int
    own: LocalError

    @property
    def is_faulty(self) -> bool:
        return self.own.error_ratio > 1

    def as_json(self) -> dict[str, Any]:
        return {"op": self.op.as_json(), "slot": self.slot, **self.own._asdict(), "faulty": self.is_faulty}


@dataclass(frozen=True)
class PrecisionRisk:
    """The overflow and underflow that the operators' outputs would have in `dtype`."""

    dtype: str
    overflowing: int
    largest: float
    largest_op: Op | None
    underflowing: int
    """The number of outputs in which at least `MIN_UNDERFLOW_FRACTION` of the non-zero elements would underflow."""
    lost_share: float
    lost_share_op: Op | None

    def as_json(self) -> dict[str, Any]:
        return {name: value.as_json() if isinstance(value, Op) else value for name, value in vars(self).items()}


@dataclass(frozen=True)
class CheckResult(NotebookDisplayMixin):
    ranking: list[RankedOperator]
    """The operators whose error exceeds rounding, then the others, each group sorted by descending error."""
    faulty: int
    risks: list[PrecisionRisk]
    checked: int
    unchecked: dict[str, int]
    """The number of computing operators of each type that could not be rerun."""
    coverage: Coverage
    replay: str | None
    """The command that replays the culprit."""
    _table: pa.Table = field(repr=False)
    run: Run = field(repr=False, compare=False)
    gaps: list[CoverageGap]
    """The parts of the program that could be wrong and were not checked."""

    @property
    def verdict(self) -> RunVerdict:
        return decide_verdict(self.faulty > 0, self.gaps)

    @property
    def culprit(self) -> Op | None:
        return self.ranking[0].op if self.faulty else None

    def __repr__(self) -> str:
        suffix = f", the worst {self.culprit.type}" if self.culprit else "; inconclusive" if self.gaps else ""
        checked = format_count(self.checked, "operator")
        return f"<{self.faulty:,} of {checked} {pluralize_noun(self.faulty, 'is', 'are')} faulty{suffix}>"

    def table(self) -> pa.Table:
        """Return one row for each output that was checked, in ranking order."""
        return self._table

    def as_json(self) -> dict[str, Any]:
        counts = {
            "checked": self.checked,
            "total": self.checked + sum(self.unchecked.values()),
            "unchecked": self.unchecked,
        }
        return {
            **serialize_verdict(self.verdict, self.gaps),
            "culprit": self.culprit and self.culprit.as_json(),
            "faulty": self.faulty,
            "replay": self.replay,
            "ranking": [ranked_operator.as_json() for ranked_operator in self.ranking],
            "risks": [risk.as_json() for risk in self.risks],
            "coverage": asdict(self.coverage) | counts,
        }


def _assess_overflow_underflow_risk(run: Run, table: pa.Table, dtype: str) -> PrecisionRisk:
    max_magnitudes, underflow_fractions = table["largest"].to_numpy(), table[f"underflow_{dtype}"].to_numpy()
    overflow_count = int(np.count_nonzero(max_magnitudes > DTYPES[dtype].max_value))
    underflow_count = int(np.count_nonzero(underflow_fractions >= MIN_UNDERFLOW_FRACTION))

    def get_operator_of_table_row(row_index: np.intp) -> Op:
        return run.op(table["op"][row_index].as_py(), table["rank"][row_index].as_py())

    return PrecisionRisk(
        dtype,
        overflow_count,
        float(max_magnitudes.max()),
        get_operator_of_table_row(max_magnitudes.argmax()) if overflow_count else None,
        underflow_count,
        float(underflow_fractions.max()),
        get_operator_of_table_row(underflow_fractions.argmax()) if underflow_count else None,
    )


def check(run: Run | str | os.PathLike[str], *, ray: str | None = None) -> CheckResult:
    """Compare each operator with a float64 rerun on its recorded inputs. `run` must be recorded with `tensors=True` or
    `check=True`.
    """
    run, executor = open_run(run), create_executor(ray)
    coverage = require_non_empty_run(run, executor)
    table = measure_local_errors(run, executor)
    if not len(table):
        if run.omits_weights and not run.metadata["options"].get("check"):
            raise RunError(f"no operator of {run.path} could be rerun, since it has --no-weights. Record with --check.")
        if coverage.operators == 1:
            raise RunError(f"the only operator of {run.path} could not be rerun")
        raise RunError(f"none of the {coverage.operators:,} operators of {run.path} could be rerun")
    error, peak, allowed = (table[name].to_numpy() for name in ("error", "peak", "allowed"))
    is_faulty = compute_error_ratio(error, peak, allowed) > 1
    order = np.lexsort((-np.where(is_faulty, compute_error_ratio(error, peak, 1.0), error), ~is_faulty))
    table = table.append_column("faulty", pa.array(is_faulty)).take(order)
    ranks, operator_ids = table["rank"].to_numpy(), table["op"].to_numpy()
    operator_columns = join_table_rows_by_rank_and_id(
        run, "ops", "id", ranks, operator_ids, ["step", "phase", "type", "module", "file", "line"]
    )
    for column_index, name in enumerate(operator_columns.column_names):
        table = table.add_column(2 + column_index, name, operator_columns[name])
    worst_row_indices = np.sort(np.unique(compute_join_keys(run, ranks, operator_ids), return_index=True)[1])
    ranking = [
        RankedOperator(
            run.op(row["op"], row["rank"]), row["slot"], LocalError(*(row[name] for name in LocalError._fields))
        )
        for row in table.take(worst_row_indices[:_MAX_RANKED_OPERATORS]).to_pylist()
    ]
    faulty_count = int(np.count_nonzero(is_faulty[order][worst_row_indices]))
    risks = [_assess_overflow_underflow_risk(run, table, dtype) for dtype in LOW_PRECISION_DTYPES]
    culprit = ranking[0].op if faulty_count else None
    is_graph = culprit is not None and is_graph_runtime_operator_type(culprit.type)
    replay = format_replay_command(run, culprit, *(("--on", "reference") if is_graph else ("--precision", "float64")))
    unchecked, verifiable = count_unchecked_operators(run, table)
    gaps = find_run_gaps_with_remedies(run, "check", "--check") + describe_unchecked_operators(run, verifiable)
    return CheckResult(
        ranking, faulty_count, risks, len(worst_row_indices), unchecked, coverage, replay, table, run, gaps
    )
