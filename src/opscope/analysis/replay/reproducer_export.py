"""Export an operator case as a reproducer that runs without opscope."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from opscope.adapters import replay_dispatch
from opscope.analysis.describe.descriptor import Descriptor
from opscope.analysis.replay import output_comparison
from opscope.analysis.replay.input_minimizer import minimize_faulty_case_inputs
from opscope.backend import reproducer_script
from opscope.backend.operator_case import ExecutionConfig, OperatorCase
from opscope.backend.runtime_target import TORCH_TARGETS, RuntimeTarget
from opscope.dtypes import DTYPES
from opscope.errors import TargetError
from opscope.numerics.local_error import HIGH_PRECISION_ERROR_FACTOR


@dataclass(frozen=True)
class ReproducerInfo:
    """A reproducer that was written. The field names are JSON keys."""

    script: Path
    suspect: str
    reference: str
    shows_fault: bool
    elements: int
    elements_before: int
    """The number of input elements before shrinking."""

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"script": str(self.script)}


class _CaseComparison(NamedTuple):
    """The result of running one case with the suspect and the reference configuration."""

    outputs: list[output_comparison.OutputComparison]
    non_finite_kind: str | None
    is_random: bool

    @property
    def fault_kind(self) -> str | None:
        """`NaN`, `Inf`, `values`, `shape` or None. Shrinking must preserve it."""
        diverged_outputs = [output for output in self.outputs if output.verdict == "diverged" and not self.is_random]
        return self.non_finite_kind or (
            ("values" if any(output.difference for output in diverged_outputs) else "shape")
            if diverged_outputs
            else None
        )


def _run_and_compare_case_configs(
    case: OperatorCase, suspect: ExecutionConfig, reference: ExecutionConfig
) -> _CaseComparison:
    suspect_result, reference_result = (replay_dispatch.run_case(case, config) for config in (suspect, reference))
    outputs = output_comparison.compare_outputs(
        case, suspect_result.outputs, reference_result.outputs, (suspect, reference)
    )
    return _CaseComparison(
        outputs,
        output_comparison.detect_new_non_finite(case, suspect_result.outputs),
        suspect_result.is_random and suspect != reference,
    )


def _list_reference_config_candidates(recorded_config: ExecutionConfig) -> list[ExecutionConfig]:
    if recorded_config.target.name in TORCH_TARGETS:
        return [
            ExecutionConfig(RuntimeTarget("eager"), "cpu", "float64"),
            ExecutionConfig(RuntimeTarget("eager"), recorded_config.device, "float64"),
            recorded_config,
        ]
    graph_targets = (RuntimeTarget("reference"), RuntimeTarget("onnxruntime", {"opt": "none"}))
    return [*(ExecutionConfig(target) for target in graph_targets if target != recorded_config.target), recorded_config]


def _select_suspect_and_reference_config(
    case: OperatorCase, recorded_config: ExecutionConfig, requested_config: ExecutionConfig
) -> tuple[ExecutionConfig, ExecutionConfig, _CaseComparison]:
    """Return the suspect configuration, the reference configuration and their comparison.

    If no other configuration is requested, the reference is the first candidate that can run `case`.
    """
    if requested_config != recorded_config:
        is_lower_precision = requested_config.precision not in (None, "float64")
        pair = (
            (requested_config, recorded_config)
            if is_lower_precision or requested_config.target.name == "inductor"
            else (recorded_config, requested_config)
        )
        return *pair, _run_and_compare_case_configs(case, *pair)
    *candidates, fallback_config = _list_reference_config_candidates(recorded_config)
    for candidate in candidates:
        try:
            if not (comparison := _run_and_compare_case_configs(case, recorded_config, candidate)).is_random:
                return recorded_config, candidate, comparison
        except TargetError:
            continue
    return recorded_config, fallback_config, _run_and_compare_case_configs(case, recorded_config, fallback_config)


def _count_input_elements(case: OperatorCase) -> int:
    return sum(operand.values.size for operand in case.operands)


def _get_allowed_error(output: output_comparison.OutputComparison, is_random: bool) -> float:
    default_allowed_error = DTYPES[output.dtype].epsilon * (
        HIGH_PRECISION_ERROR_FACTOR if DTYPES[output.dtype].itemsize > 2 else 2
    )
    return math.inf if is_random else default_allowed_error if output.allowed is None else output.allowed


def write_reproducer(
    case: OperatorCase,
    descriptor: Descriptor,
    recorded_config: ExecutionConfig,
    requested_config: ExecutionConfig,
    output_directory: Path,
    should_shrink: bool,
    metadata: dict[str, Any],
) -> ReproducerInfo:
    """Write a reproducer for `case` to `output_directory`. With `should_shrink`, minimize its inputs first."""
    # The runtime's optimized node is not portable, so the fault must reproduce with the model's original nodes.
    suspect, reference, comparison = _select_suspect_and_reference_config(
        case, replace(recorded_config, as_recorded=False), replace(requested_config, as_recorded=False)
    )
    fault_kind, original_element_count = comparison.fault_kind, _count_input_elements(case)

    def has_same_fault(smaller_case: OperatorCase) -> bool:
        try:
            return _run_and_compare_case_configs(smaller_case, suspect, reference).fault_kind == fault_kind
        except TargetError:
            return False

    if should_shrink and fault_kind:
        case = minimize_faulty_case_inputs(case, has_same_fault)
        comparison = _run_and_compare_case_configs(case, suspect, reference)
    with reproducer_script.stage_output_in_temporary_directory(output_directory) as temporary_directory:
        sources = [
            replay_dispatch.generate_reproducer_source(case, *entry, temporary_directory)
            for entry in ((suspect, "suspect"), (reference, "reference"))
        ]
        metadata = {"operator": case.type, **metadata, "suspect": str(suspect), "reference": str(reference)}
        reproducer_script.write_reproducer_script(
            temporary_directory,
            sources,
            metadata,
            [_get_allowed_error(entry, comparison.is_random) for entry in comparison.outputs],
            comparison.non_finite_kind,
        )
        (temporary_directory / "descriptor.json").write_text(json.dumps(descriptor.as_json(), indent=2) + "\n")
    return ReproducerInfo(
        output_directory / reproducer_script.SCRIPT_FILE_NAME,
        str(suspect),
        str(reference),
        bool(fault_kind),
        _count_input_elements(case),
        original_element_count,
    )
