"""Apply watchpoint rules to a stored run (`opscope watch`), and export its statistics to TensorBoard."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opscope.analysis.coverage_gaps import (
    CoverageGap,
    RunVerdict,
    decide_verdict,
    find_run_gaps_with_remedies,
    format_record_command,
    serialize_verdict,
)
from opscope.analysis.nan.api import find_nan
from opscope.analysis.nan.opaque_and_unreadable_gaps import count_unscanned_work, describe_unscanned_work
from opscope.analysis.recorded_content_counts import require_non_empty_run
from opscope.analysis.rule_prefilter import RulePrefilter, can_prefilter_watchpoint_rules
from opscope.analysis.task_executors import create_executor
from opscope.dtypes import DTYPES
from opscope.errors import RunError
from opscope.formats.importer.api import open_run
from opscope.operators.canonical_names import BACKWARD_SEED_TYPE
from opscope.recording.tensorboard_writer import TensorBoardWriter
from opscope.store.coded_user_notes import RULE_CODES, Note
from opscope.store.hit_and_summary_events import Hit
from opscope.store.op_and_tensor import Statistics
from opscope.store.run_reader import Run
from opscope.store.schema import WEIGHT_ROLES
from opscope.store.stream_reader import SegmentReader
from opscope.text.notebook_display import NotebookDisplayMixin
from opscope.watchpoints.rule_engine import RuleEngine, RuleEngineResult
from opscope.watchpoints.rule_keywords_and_types import HARMFUL_NAN, RAISES, ParsedRule
from opscope.watchpoints.rule_parser import parse_rules, parse_scope
from opscope.watchpoints.tensor_measures import OperatorLocation, TensorObservation

_LOCATION_COLUMNS = ["type", "kind", "name", "fused", "module", "phase", "file", "line", "source"]
_STATISTICS_COLUMNS = [field.name for field in fields(Statistics)]


@dataclass(frozen=True)
class WatchResult(NotebookDisplayMixin):
    hits: list[Hit]
    """The hits in order of first occurrence."""
    checked: int
    """The number of times that a rule was applied to a tensor."""
    notes: list[str]
    """The description of each gap."""
    gaps: list[CoverageGap]
    """The parts of the program to which the rules could not be applied."""

    @property
    def verdict(self) -> RunVerdict:
        return decide_verdict(bool(self.hits), self.gaps)

    def as_json(self) -> dict[str, Any]:
        results = {"hits": [hit.as_json() for hit in self.hits], "checked": self.checked, "notes": self.notes}
        return serialize_verdict(self.verdict, self.gaps) | results


def _create_watch_result(
    run: Run, hits: list[Hit], checked_count: int, rule_notes: list[Note], has_harmful_nan_rule: bool
) -> WatchResult:
    remedy = f"Correct the rule, or apply it while recording: {format_record_command(run, '--watch', 'RULE')}"
    gaps = [CoverageGap(note.text, remedy) for note in rule_notes] + find_run_gaps_with_remedies(run, "watch")
    if has_harmful_nan_rule:
        gaps += describe_unscanned_work(run, count_unscanned_work(run))
    return WatchResult(hits, checked_count, [gap.description for gap in gaps], gaps)


def find_harmful_nan_hit(run: Run | Path, rank: int | None = None, ray_address: str | None = None) -> Hit | None:
    """Return a hit on the origin of the first harmful NaN or Inf, or None if there is none on `rank`."""
    result = find_nan(run, ray=ray_address)
    op = result.origin or (result.path[0].op if result.path else None)
    if not (result.origin or result.hidden) or (op and rank not in (None, op.rank)):
        return None
    tensor = result.tensor
    assert tensor
    hit = Hit(HARMFUL_NAN, "output", tensor.step, tensor.rank, tensor=tensor.id, detail=f"{result.cause} {result.harm}")
    if result.origin and op:
        hit.op, hit.type, hit.node, hit.module, hit.phase = op.id, op.type, op.name, op.module, op.phase
        hit.file, hit.line, hit.source = op.file, op.line, op.source
    else:
        hit.role, hit.name, hit.type = tensor.role or "output", tensor.name, "an operator that was not recorded"
    return hit


def _iter_row_tuples(table: pa.Table) -> Iterator[tuple[Any, ...]]:
    return zip(*(column.to_pylist() for column in table.columns), strict=True)


def _make_operator_location(location_fields: Sequence[Any]) -> OperatorLocation:
    return OperatorLocation._make(tuple(value) if isinstance(value, list) else value for value in location_fields)


class _StoredRankEvaluator:
    """Passes the stored operators and named tensors of one rank to a rule engine, one segment at a time."""

    def __init__(self, run: Run, rank: int, engine: RuleEngine, prefilter: RulePrefilter | None = None) -> None:
        self._run, self._rank, self._engine, self._prefilter = run, rank, engine, prefilter
        self._value_rows: dict[int, tuple[Any, ...]] = {}
        self._scan_rows: dict[int, tuple[Any, ...]] = {}
        self._weight_value_ids: dict[tuple[str, str], int] = {}

    def _load_elements(self, value_id: int) -> np.ndarray | None:
        tensor = self._run.tensor(value_id, self._rank)
        return tensor.numpy() if self._run.has_stored_elements(tensor) else None

    def _make_stored_tensor_observation(self, value_id: int) -> TensorObservation | None:
        row = self._value_rows.get(value_id)
        if row and row[0] in self._scan_rows and row[1] in DTYPES:
            return TensorObservation(
                value_id,
                row[1],
                tuple(row[2]),
                Statistics(*self._scan_rows[row[0]]),
                partial(self._load_elements, value_id),
            )
        tensor = self._run.find_tensor(value_id, self._rank)
        if tensor is None or tensor.stats is None:
            return None
        return TensorObservation(
            value_id, tensor.dtype, tensor.shape, tensor.stats, partial(self._load_elements, value_id)
        )

    def _make_stored_tensor_observations(
        self, value_ids: list[int], metadata_only_slots: list[int]
    ) -> list[TensorObservation | None]:
        return [
            None if slot in metadata_only_slots else self._make_stored_tensor_observation(value_id)
            for slot, value_id in enumerate(value_ids)
        ]

    def _check_rules_on_named_tensor(
        self, role: str, name: str, value_id: int, step: int, ended_by: str | None
    ) -> None:
        self._engine.check_watchpoints_on_named_tensor(
            role, name, partial(self._make_stored_tensor_observation, value_id), value_id, step, ended_by
        )

    def _select_ops_with_possible_rule_hits(self, ops: pa.Table, prefilter: RulePrefilter) -> pa.Table:
        """Return the rows of `ops` that may have a hit. The engine only counts the other rows as checked."""
        may_hit, input_counts, output_counts = prefilter.flag_operators_with_possible_hits(ops)
        key_columns = {name: ops[name] for name in _LOCATION_COLUMNS} | {"fused": pc.binary_join(ops["fused"], "\0")}
        excluded_ops = pa.table(
            key_columns | {"row": np.arange(len(ops)), "inputs": input_counts, "outputs": output_counts}
        ).filter(~may_hit)
        sums = excluded_ops.group_by(_LOCATION_COLUMNS, use_threads=False).aggregate(
            [("row", "min"), ("inputs", "sum"), ("outputs", "sum")]
        )
        location_rows = _iter_row_tuples(ops.select(_LOCATION_COLUMNS).take(sums["row_min"]))
        for location_fields, counts in zip(
            location_rows, _iter_row_tuples(sums.select(["inputs_sum", "outputs_sum"])), strict=True
        ):
            self._engine.mark_prefiltered_tensors_checked(_make_operator_location(location_fields), *counts)
        return ops.filter(may_hit)

    def _load_segment(self, segment: SegmentReader) -> list[pa.Table]:
        """Return the tables `marks`, `ops` and `steps` of `segment`, and cache the values and scans that they
        reference.
        """
        marks = segment.read_table("marks", ["step", "role", "name", "value"])
        ops = segment.read_table("ops", ["step", "id", "inputs", "outputs", "unread", *_LOCATION_COLUMNS])
        ops = self._select_ops_with_possible_rule_hits(ops, self._prefilter) if self._prefilter else ops
        referenced_ids = [pc.list_flatten(ops["inputs"]), pc.list_flatten(ops["outputs"]), marks["value"]]
        values = segment.read_table("values", ["id", "scan", "dtype", "shape"])
        values = values.filter(
            pc.is_in(values["id"], pa.concat_arrays([id_column.combine_chunks() for id_column in referenced_ids]))
        )
        scans = segment.read_table("scans", ["id", *_STATISTICS_COLUMNS])
        scans = scans.filter(pc.is_in(scans["id"], values["scan"].combine_chunks()))
        self._value_rows, self._scan_rows = (
            {row[0]: row[1:] for row in _iter_row_tuples(table)} for table in (values, scans)
        )
        return [marks, ops, segment.read_table("steps", ["step", "ended_by"])]

    def evaluate_rules_on_stored_segments(self) -> None:
        gradients: dict[tuple[str, str], int] = {}
        for segment in self._run.list_segments(self._rank):
            rows_by_step: defaultdict[int, tuple[list[Any], list[Any], list[Any]]] = defaultdict(lambda: ([], [], []))
            for table_index, table in enumerate(self._load_segment(segment)):
                for step, *row in _iter_row_tuples(table):
                    rows_by_step[step][table_index].append(row)
            for step, (marks, ops, step_ends) in sorted(rows_by_step.items()):
                for role, name, row_id in marks:
                    if role in ("parameter", "buffer") and (role, name) not in self._weight_value_ids:
                        self._check_rules_on_named_tensor(role, name, row_id, step, None)
                    if role in (*WEIGHT_ROLES, "gradient"):
                        (gradients if role == "gradient" else self._weight_value_ids)[role, name] = row_id
                for row_id, inputs, outputs, metadata_only_slots, *location_fields in ops:
                    location = _make_operator_location(location_fields)
                    metadata_only_slots = [] if location.type == BACKWARD_SEED_TYPE else metadata_only_slots
                    self._engine.evaluate_rules_on_operator(
                        location,
                        row_id,
                        step,
                        partial(self._make_stored_tensor_observations, inputs, metadata_only_slots),
                        partial(self._make_stored_tensor_observations, outputs, []),
                    )
                for (ended_by,) in step_ends:
                    for (role, name), row_id in (self._weight_value_ids | gradients).items():
                        self._check_rules_on_named_tensor(role, name, row_id, step, ended_by)
                    gradients = {}


def _iter_exception_hits(run: Run, rule: ParsedRule) -> Iterator[Hit]:
    """Yield a hit of `rule` for each operator that raised an exception."""
    chunks = run.iter_table_chunks("marks", ["rank", "after", "role", "name"])
    marks = (mark for chunk in chunks for mark in chunk.filter(pc.equal(chunk["role"], "raised")).to_pylist())
    for (rank, operator_id), mark in {(mark["rank"], mark["after"]): mark for mark in marks}.items():
        if op := run.find_op(operator_id, rank):
            location_fields = op.type, op.name, op.module, op.phase, op.file, op.line, op.source
            yield Hit(
                rule.text,
                "output",
                op.step,
                rank,
                op.id,
                None,
                None,
                *location_fields,
                detail=f"It raised: {mark['name']}",
            )


def _evaluate_watch_rules_on_rank(run: Run, rules: list[ParsedRule], rank: int) -> RuleEngineResult:
    engine = RuleEngine(rules, rank)
    _StoredRankEvaluator(
        run, rank, engine, RulePrefilter(run, rank, rules) if can_prefilter_watchpoint_rules(rules) else None
    ).evaluate_rules_on_stored_segments()
    return engine.export_picklable_engine_result(rules)


def watch(run: Run | str | os.PathLike[str], *rules: Any, ray: str | None = None) -> WatchResult:
    """Apply `rules` to a stored run. Without rules, return the hits of the rules with which it was recorded.

    Of a rule's actions, only callables are run. Raises RunError if no rule could be applied to any tensor.
    """
    parsed_rules, run = [rule for rule_argument in rules for rule in parse_rules(rule_argument)], open_run(run)
    if not parsed_rules:
        if not run.hits and not {"watch", "light", "flight"} & set(run.metadata["options"]):
            raise RunError(f"{run.path} was recorded without rules. Pass one, such as: 'max > 1e4' or harmful_nan")
        rule_notes = [note for note in run.coded_notes if note.code in RULE_CODES]
        return _create_watch_result(
            run, run.hits, 0, rule_notes, HARMFUL_NAN in str(run.metadata["options"].get("watch"))
        )
    executor, engine = create_executor(ray), RuleEngine(parsed_rules)
    require_non_empty_run(run, executor)
    ranks = run.ranks if any(not isinstance(rule.condition, str) for rule in parsed_rules) else []
    # The actions run in this process, so they need not be picklable.
    rules_without_actions = [replace(rule, actions=()) for rule in parsed_rules]
    for rank_result in executor.map_tasks(
        partial(_evaluate_watch_rules_on_rank, run, rules_without_actions), ranks, use_threads=False
    ):
        engine.merge_results(rank_result, parsed_rules)
    hits = list(engine.hits)
    for rule in (rule for rule in parsed_rules if isinstance(rule.condition, str)):
        engine.checked_counts[rule] += 1
        for hit in (
            _iter_exception_hits(run, rule)
            if rule.condition == RAISES
            else filter(None, [find_harmful_nan_hit(run, ray_address=ray)])
        ):
            hit.rule, hit.last_step = rule.text, hit.step
            hits.append((rule, hit))
    if not engine.checked_counts.total():
        raise RunError(
            " ".join(
                [
                    *(note.text for note in engine.describe_unapplied_rules(parsed_rules)),
                    *["Record with --tensors."] * bool(engine.unchecked_counts.total()),
                ]
            )
        )
    hits.sort(key=lambda pair: pair[1].step)
    for rule, hit in hits:
        for action in filter(callable, rule.actions):
            action(hit)
    has_harmful_nan_rule = any(rule.condition == HARMFUL_NAN for rule in parsed_rules)
    return _create_watch_result(
        run,
        [hit for _, hit in hits],
        engine.checked_counts.total(),
        engine.describe_unapplied_rules(parsed_rules),
        has_harmful_nan_rule,
    )


def write_tensorboard(run: Run | str | os.PathLike[str], folder: str | os.PathLike[str], ops: str | None = None) -> int:
    """Write a run's summaries, and the statistics of the tensors in the scope `ops`, as TensorBoard events.

    Return the number of values written. Each rank other than 0 is written to a subdirectory of `folder`.
    """
    run, scope, value_count = open_run(run), None if ops is None else parse_scope(ops), 0
    summaries = run.summaries
    if not summaries and scope is None:
        raise RunError(
            f"{run.path} contains no summaries. To write operators' statistics, pass a scope: --ops 'in blocks.*'"
        )
    for rank in run.ranks:
        writer = TensorBoardWriter(Path(folder).expanduser() / (f"rank-{rank}" if rank else ""))
        try:
            writer.add_summaries(summary for summary in summaries if summary.rank == rank)
            if scope is not None:
                engine = RuleEngine((), rank)
                engine.listeners.append((scope, writer.add_tensor))
                _StoredRankEvaluator(run, rank, engine).evaluate_rules_on_stored_segments()
        finally:
            writer.close()
        value_count += writer.value_count
    if not value_count:
        raise RunError(f"{run.path} contains no summaries, and no tensor {ops}")
    return value_count
