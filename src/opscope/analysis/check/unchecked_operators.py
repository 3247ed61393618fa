"""Find the operators that were not rerun, and decide which of them could be wrong."""

import re
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa

from opscope.analysis.coverage_gaps import CoverageGap, format_record_command, format_type_counts, get_script_name
from opscope.analysis.suggested_commands import format_command
from opscope.analysis.table_join import compute_join_keys
from opscope.numerics.local_error import CHECKED_KINDS
from opscope.operators.canonical_names import (
    UNOBSERVED_OUTPUT_TYPE,
    get_canonical_name,
    is_collective,
    is_graph_runtime_operator_type,
)
from opscope.store.coded_user_notes import NoteCode
from opscope.store.row_index import iter_rows
from opscope.store.run_reader import Run
from opscope.text.plurals_and_suggestions import format_count, parse_word_set

_COLUMNS = ["rank", "id", "type", "kind", "inputs", "outputs", "unread", "random_state"]
# These draw random numbers for dropout, but most of what they compute is deterministic.
_FUSED_DROPOUT_PATTERN = re.compile("attention|rnn|lstm|gru|transformer")
# These expose or resize memory, and compute no element.
_METADATA_OPERATOR_PATTERN = re.compile("^_?(indices|values)$|^_sparse_.*_tensor|resize|^set$|as_strided|view")
# These pass on the results of recorded nodes: from a control-flow body, or in another memory layout.
_FORWARDING_OPERATORS = parse_word_set("if loop scan reorderinput reorderoutput")


def _is_operator_output_verifiable(run: Run, row: dict[str, Any]) -> bool:
    """Return whether the operator computes its outputs from recorded inputs, so that it has a right answer."""
    type_name, canonical_name = row["type"], get_canonical_name(row["type"])
    if is_collective(type_name) or type_name == UNOBSERVED_OUTPUT_TYPE:
        return False
    if is_graph_runtime_operator_type(type_name):
        if canonical_name in _FORWARDING_OPERATORS or not row["inputs"]:
            return False
    elif type_name.startswith("aten."):
        is_sampler = row["random_state"] is not None and not _FUSED_DROPOUT_PATTERN.search(canonical_name)
        if is_sampler or len(row["inputs"]) == len(row["unread"]) or _METADATA_OPERATOR_PATTERN.search(canonical_name):
            return False
    outputs = (run.find_tensor(value_id, row["rank"]) for value_id in row["outputs"])
    return any(tensor is None or (tensor.size > 0 and tensor.device != "meta") for tensor in outputs)


def count_unchecked_operators(run: Run, checked: pa.Table) -> tuple[dict[str, int], dict[str, int]]:
    """Count by type the operators without a row in `checked`: all of them, and those that could be wrong."""
    checked_keys = np.sort(compute_join_keys(run, checked["rank"].to_numpy(), checked["op"].to_numpy()))
    unchecked: Counter[str] = Counter()
    verifiable: Counter[str] = Counter()
    for ops in run.iter_table_chunks("ops", _COLUMNS):
        ops = ops.filter(np.isin(ops["kind"].to_numpy(zero_copy_only=False), [*CHECKED_KINDS, "opaque"]))
        op_keys = compute_join_keys(run, ops["rank"].to_numpy(), ops["id"].to_numpy())
        for row in iter_rows(ops.filter(checked_keys.take(checked_keys.searchsorted(op_keys), mode="clip") != op_keys)):
            unchecked[row["type"]] += 1
            verifiable[row["type"]] += _is_operator_output_verifiable(run, row)
    return dict(unchecked.most_common()), dict((+verifiable).most_common())


def _suggest_coverage_gap_remedy(run: Run, type_name: str) -> str:
    if type_name.startswith("compiled."):
        compare_command = format_command("compare", get_script_name(run), "--on", "eager", "--on", "inductor")
        return f"Compare the compiled graphs with eager execution: {compare_command}"
    if type_name.startswith("aten.") and any(note.code is NoteCode.TENSOR_SIZE_LIMIT for note in run.coded_notes):
        return f"Check while recording, which needs no stored tensors: {format_record_command(run, '--check')}"
    if run.omits_weights and not run.metadata["options"].get("check"):
        return (
            f"The run stores no weights (--no-weights). Check while recording: {format_record_command(run, '--check')}"
        )
    return "Record another implementation or target, and compare the two: opscope compare REFERENCE SUSPECT"


def describe_unchecked_operators(run: Run, operator_counts: dict[str, int]) -> list[CoverageGap]:
    counts_by_remedy: dict[str, dict[str, int]] = {}
    for type_name, count in operator_counts.items():
        counts_by_remedy.setdefault(_suggest_coverage_gap_remedy(run, type_name), {})[type_name] = count
    return [
        CoverageGap(
            f"{format_count(sum(counts.values()), 'operator')} could not be rerun: {format_type_counts(counts)}.",
            remedy,
        )
        for remedy, counts in counts_by_remedy.items()
    ]
