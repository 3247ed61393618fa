"""Build the comparison result from the metadata of an eager run and a compiled run."""

import math
import shlex
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from opscope.analysis.compare.alignment.compared_value_pair_table import PAIR_DTYPE
from opscope.analysis.compare.attribution.culprits import Culprit
from opscope.analysis.compare.messages.finding_descriptions import format_error_clause, format_relative_error
from opscope.analysis.compare.profiles.compiled.call_result_comparison import CompiledCallCheck
from opscope.analysis.compare.result import CompareResult, ComparisonCoverage
from opscope.analysis.compare.verdict.verdict_decision import decide_verdict, find_recording_gaps
from opscope.analysis.coverage_gaps import CoverageGap
from opscope.errors import RunError, TargetError
from opscope.numerics.tensor_difference import TensorDifference
from opscope.store.coded_user_notes import Note
from opscope.store.op_and_tensor import Op
from opscope.store.run_reader import Run
from opscope.text.plurals_and_suggestions import format_count

_RESULT_DESCRIPTIONS = {
    "result": "its result",
    "gradient": "a gradient that it gives",
    "overwritten": "the tensor that it writes to",
}
_REMEDY = (
    "Make the program deterministic, keep it to its first steps, prefer float32, and repeat: "
    "opscope compare SCRIPT --on eager --on inductor"
)


def _describe_difference(finding: dict[str, Any], exact_difference: TensorDifference | None) -> str:
    if finding.get("is_alias"):
        return "shares the memory of an input, where the eager one is a copy"
    if forms := finding.get("forms"):
        return f"is {forms[1]} where the eager one is {forms[0]}"
    if exact_difference and (
        exact_difference.unmatched or math.isinf(exact_difference.rel_l2) or not finding["allowed"]
    ):
        return (
            f"differs from the eager one in {exact_difference.differing:,} of "
            f"{format_count(finding['size'], 'element')}"
        )
    return (
        f"differs from the eager one "
        f"{format_error_clause(exact_difference.rel_l2 if exact_difference else float(finding['error']))}"
    )


def _describe_compiled_graph_mismatch(finding: dict[str, Any], exact_difference: TensorDifference | None) -> str:
    difference_text, group = _describe_difference(finding, exact_difference), finding["group"]
    if types := finding.get("mistyped"):
        return f"Its graph was compiled for an input of {types[0]} and is given {types[1]}. A result {difference_text}."
    if not finding["is_located"]:
        return (
            f"A result of its compiled graph {difference_text}. No new compilation of the graph or of a part of it "
            f"shows that, so "
            "this is only the operator nearest to the wrong result. It may lie in a cached or a frozen graph."
        )
    sentences = [
        f"Compiled, and on the same inputs, {_RESULT_DESCRIPTIONS[finding.get('what', 'result')]} {difference_text}."
    ]
    others = [
        operator
        for operator in group
        if operator["name"] != finding["op"]["name"] or operator["type"] != finding["op"]["type"]
    ]
    other_operators = ", ".join(
        f"{operator['type']} ({Path(operator['file'] or '').name}:{operator['line']})" for operator in others
    )
    if finding["group_size"] == 1:
        sentences.append("It does so when it is compiled on its own.")
    elif group and finding["is_minimal"]:
        sentences.append(f"It does so only when it is compiled together with {other_operators}.")
    else:
        operators = format_count(finding["group_size"] or finding["graph_size"], "operator")
        sentences.append(f"It does so among {operators}; no smaller subgraph reproduces it.")
    return " ".join(sentences)


def _build_compiled_graph_culprit(finding: dict[str, Any]) -> Culprit:
    group, stored_difference = finding["group"], finding.get("difference")
    fused = [operator["name"] for operator in group] if len(group) > 1 else None
    op = Op(finding["id"], rank=0, step=finding["step"], kind="opaque", fused=fused, **finding["op"])
    exact_difference = stored_difference and msgspec.convert(stored_difference, TensorDifference)
    details = {key: finding.get(key) for key in ("group", "reproducer")}
    error = exact_difference.rel_l2 if exact_difference and not exact_difference.unmatched else finding["error"]
    return Culprit(
        op,
        "fusion" if fused else "kernel",
        _describe_compiled_graph_mismatch(finding, exact_difference),
        False,
        None,
        None,
        None,
        float(error),
        finding["allowed"] or None,
        exact_difference,
        (op.step, op.id or 0),
        details=details,
    )


def _build_notes(counts: Counter[str]) -> list[str]:
    calls = f"{counts['forward']:,} forward" + (f" and {counts['backward']:,} backward" if counts["backward"] else "")
    notes = [f"Compiled graphs: {counts['graphs']:,}. Calls that were compared with an eager run: {calls}."]
    if counts["draws"]:
        notes.append("Inductor ran with fallback_random=True, to draw as eager mode does. Its own draws are unchecked.")
    return notes


def build_eager_vs_compiled_result(
    reference: Run, suspect: Run, failure: str | None = None, exact: bool = False
) -> CompareResult:
    audit = suspect.metadata.get("compiler_audit") or {}
    try:
        counts, notes = Counter(audit.get("counts", {})), [*filter(None, [failure]), *audit.get("notes", ())]
        culprits = list(map(_build_compiled_graph_culprit, audit.get("findings", ())))
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise RunError(f"the compiled-graph metadata of {suspect.path} is damaged: {error!r}") from error
    if not culprits and (failure or counts["unchecked"]):
        raise TargetError(" ".join([*notes, "No graph that was checked is wrong."]))
    if not counts["values"]:
        raise RunError(
            "nothing was compiled, so there is nothing to compare. Either the program calls no compiled function, or "
            "Dynamo captured no graph from it: TORCH_LOGS=dynamo says why."
        )
    call_check = CompiledCallCheck(reference, suspect, audit["allowed"], exact=exact)
    if counts["allocating"]:
        call_check.gap_description = "A compiled function may give uninitialised memory, so only graphs were checked."
    elif counts["redrawn"]:
        call_check.gap_description = (
            "A graph draws different random numbers than in eager mode. It was checked in one forward call only."
        )
    elif not culprits:
        culprits = list(filter(None, [call_check.find_culprit(has_trained=bool(counts["backward"]))]))
    gaps = find_recording_gaps(reference, suspect)
    gaps += [CoverageGap(call_check.gap_description, _REMEDY)] if call_check.gap_description else []
    if count := counts["unstable"]:
        gaps.append(
            CoverageGap(
                f"Rounding alone changes {count:,} of the outputs by over 10%, so no bound applies to them.", _REMEDY
            )
        )
    has_difference = bool(counts["differing"] or call_check.drift or call_check.has_difference)
    if exact and has_difference and not gaps:
        gaps.append(
            CoverageGap(
                "A graph differs from its eager run in its bits, though no compiled function's result does.", _REMEDY
            )
        )
    verdict = decide_verdict(bool(culprits), gaps, has_difference)
    reason = "Each compiled graph is bit-identical to its eager run."
    if verdict == "rounding":
        reason = "No compiled graph is further from its eager run than rounding explains."
        reason += (
            f" Their outputs differ by up to {format_relative_error(audit['largest'])}." if audit["largest"] else ""
        )
    elif verdict == "inconclusive":
        reason = f"No compiled graph that was checked is wrong. {gaps[0].description}"
    steps = sorted(set(suspect.read_table("ops", ["step"])["step"].to_pylist()))
    compared = counts["values"] + call_check.compared_count
    coverage = ComparisonCoverage(
        compared, compared + counts["skipped"], 0, steps, [0], "tensors", counts["forward"] + counts["backward"]
    )
    script = culprits and culprits[0].details.get("reproducer")
    return CompareResult(
        reference, suspect, verdict, culprits[0].reason if culprits else reason, culprits, len(culprits), 0, coverage,
        list(map(Note, [*_build_notes(counts), *notes])), None, False, np.empty(0, PAIR_DTYPE),
        shlex.join(["python", script]) if script else None, gaps,
    )  # fmt: skip
