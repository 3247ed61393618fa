"""Evaluate watchpoint rules on whole columns, so that the rule engine receives only operators that may have a hit."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opscope.dtypes import DTYPES
from opscope.operators.canonical_names import BACKWARD_SEED_TYPE
from opscope.store.run_reader import Run
from opscope.watchpoints.rule_engine import COMPARISON_OPERATORS
from opscope.watchpoints.rule_keywords_and_types import MeasureComparison, ParsedRule
from opscope.watchpoints.scan_measures import SCAN_MEASURE_NAMES, ColumnMeasures

_UNSCANNED, _NO_HIT, _POSSIBLE_HIT = range(3)
_SCAN_COLUMNS = ["id", *ColumnMeasures.COLUMN_NAMES]


def can_prefilter_watchpoint_rules(rules: Sequence[ParsedRule]) -> bool:
    """Return whether all measures in `rules` can be computed from the columns of `scans`."""
    return all(
        isinstance(rule.condition, str) or (rule.measures and rule.measures <= SCAN_MEASURE_NAMES) for rule in rules
    )


def _compute_possible_rule_hit_mask(scans: dict[str, np.ndarray], conditions: Sequence[MeasureComparison]) -> Any:
    """Return a mask of the scans for which all `conditions` hold, or for which a measure is NaN."""
    with np.errstate(over="ignore"):
        measured_values = [getattr(ColumnMeasures(scans), condition.measure) for condition in conditions]
    is_satisfied = [
        COMPARISON_OPERATORS[condition.relation](values, condition.threshold)
        for condition, values in zip(conditions, measured_values, strict=True)
    ]
    return np.all(is_satisfied, axis=0) | np.isnan(measured_values).any(axis=0)


def _flatten_list_column(list_column: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """Return the items of all lists, and the row index of each item."""
    return pc.list_flatten(list_column).to_numpy(), pc.list_parent_indices(list_column).to_numpy()


class _PrefilterStateMap:
    """Maps ids to prefilter states. An unknown id maps to `_UNSCANNED`."""

    def __init__(self, chunks: list[tuple[np.ndarray, np.ndarray]]) -> None:
        ids, states = map(np.concatenate, zip(([-1], [_UNSCANNED]), *chunks, strict=True))
        order = np.argsort(ids, kind="stable")
        self._ids, self._states = ids[order], states[order].astype(np.int8)

    def get_prefilter_states_by_id(self, ids: np.ndarray) -> np.ndarray:
        rows = self._ids.searchsorted(ids, "right") - 1
        return np.where(self._ids[rows] == ids, self._states[rows], _UNSCANNED)


class RulePrefilter:
    """Selects the operators of one rank that may have a hit. The rules must satisfy
    `can_prefilter_watchpoint_rules`.
    """

    def __init__(self, run: Run, rank: int, rules: Sequence[ParsedRule]) -> None:
        alternatives = [
            conditions for rule in rules if isinstance(rule.condition, tuple) for conditions in rule.condition
        ]
        chunks = []
        for chunk in run.iter_table_chunks("scans", _SCAN_COLUMNS, rank):
            scans = {name: chunk[name].to_numpy() for name in _SCAN_COLUMNS}
            may_hit = np.any(
                [_compute_possible_rule_hit_mask(scans, conditions) for conditions in alternatives], axis=0
            )
            chunks.append((scans["id"], np.where(may_hit, _POSSIBLE_HIT, _NO_HIT)))
        scan_states, chunks = _PrefilterStateMap(chunks), []
        for chunk in run.iter_table_chunks("values", ["id", "scan", "dtype"], rank):
            is_known_dtype = pc.is_in(chunk["dtype"], pa.array(list(DTYPES))).to_numpy()
            states = np.where(
                is_known_dtype, scan_states.get_prefilter_states_by_id(chunk["scan"].to_numpy()), _POSSIBLE_HIT
            )
            chunks.append((chunk["id"].to_numpy(), states))
        self._value_states = _PrefilterStateMap(chunks)

    def flag_operators_with_possible_hits(self, ops: pa.Table) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return for each operator whether it may have a hit, and the numbers of its inputs and outputs that cannot."""
        (inputs, consumer_rows), (outputs, producer_rows) = (
            _flatten_list_column(ops["inputs"]),
            _flatten_list_column(ops["outputs"]),
        )
        inputs, outputs = (
            self._value_states.get_prefilter_states_by_id(inputs),
            self._value_states.get_prefilter_states_by_id(outputs),
        )
        slots, (metadata_only_slots, metadata_only_rows) = (
            np.arange(len(consumer_rows)) - consumer_rows.searchsorted(consumer_rows),
            _flatten_list_column(ops["unread"]),
        )
        inputs[np.isin(slots * len(ops) + consumer_rows, metadata_only_slots * len(ops) + metadata_only_rows)] = (
            _UNSCANNED
        )
        may_hit = np.array(pc.equal(ops["type"], BACKWARD_SEED_TYPE))  # Its input is the loss, if that is a scalar.
        may_hit[consumer_rows[inputs == _POSSIBLE_HIT]] = may_hit[producer_rows[outputs == _POSSIBLE_HIT]] = True
        return (
            may_hit,
            np.bincount(consumer_rows[inputs == _NO_HIT], minlength=len(ops)),
            np.bincount(producer_rows[outputs == _NO_HIT], minlength=len(ops)),
        )
