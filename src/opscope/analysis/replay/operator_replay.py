"""Replay one operator, and compare its result with the recording or with a rerun in the recorded configuration."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opscope.adapters import replay_dispatch
from opscope.analysis.compare.messages.finding_descriptions import format_relative_error
from opscope.analysis.replay import output_comparison
from opscope.analysis.replay.case_builder import PreparedCase, load_stored_tensor_elements
from opscope.analysis.replay.output_comparison import OutputComparison
from opscope.analysis.replay.result_types import ReplayResult
from opscope.analysis.small_tensor_reconstruction import matches_recorded_tensor_hash
from opscope.backend.operator_case import CaseResult, ExecutionConfig, UnsupportedCaseError
from opscope.backend.runtime_target import TORCH_TARGETS, RuntimeTarget
from opscope.errors import TargetError
from opscope.store.op_and_tensor import Op
from opscope.store.run_reader import Run
from opscope.text.plurals_and_suggestions import format_count

_RECORDING_BASELINE = "the recording"


@dataclass(frozen=True)
class ReplayOptions:
    """The requested target, device and precision. None selects the recorded one."""

    target: RuntimeTarget | None
    device: str | None
    precision: str | None


def resolve_recorded_and_replay_configs(
    prepared: PreparedCase, options: ReplayOptions, notes: list[str]
) -> tuple[ExecutionConfig, ExecutionConfig]:
    """Return the recorded and the requested configuration. Append to `notes` if the recorded device is unavailable."""
    device, recorded_config = prepared.case.device, ExecutionConfig(prepared.target, as_recorded=True)
    is_torch_target = (options.target or prepared.target).name in TORCH_TARGETS
    if prepared.target.name in TORCH_TARGETS and not replay_dispatch.is_device_available(device):
        recorded_config = ExecutionConfig(prepared.target, "cpu")
        notes += [] if options.device else [f"It ran on {device}, which this machine lacks."]
    requested_device = (
        options.device if options.device not in (device, device.removesuffix(":0")) or recorded_config.device else None
    )
    requested_config = ExecutionConfig(
        options.target or prepared.target,
        requested_device or (recorded_config.device if is_torch_target else None),
        options.precision,
    )
    return recorded_config, recorded_config if requested_config == recorded_config else requested_config


def _describe_worst_output_verdict(outputs: list[OutputComparison], baseline_name: str) -> tuple[Any, str]:
    """Return the verdict of the worst of `outputs`, and a sentence that explains it."""
    output = output_comparison.select_worst_output(outputs)
    exact_difference, output_label = output.difference, f"Output {output.slot}" if len(outputs) > 1 else "The result"
    if output.verdict == "identical":
        return "identical", f"The result is bit-identical to that of {baseline_name}."
    if exact_difference is None:
        return (
            "diverged",
            f"{output_label} has the shape {list(output.shape)}, and that of {baseline_name} has a different shape.",
        )
    if not exact_difference.differing:
        return output.verdict, f"The result has the same values as that of {baseline_name}, but different bit patterns."
    difference_text = f"by {format_relative_error(exact_difference.rel_l2)} (relative L2)"
    reports_element_count = (
        exact_difference.unmatched
        or np.isinf(exact_difference.rel_l2)
        or "int" in output.dtype
        or output.dtype == "bool"
    )
    if reports_element_count:
        difference_text = f"in {exact_difference.differing:,} of {format_count(int(np.prod(output.shape)), 'element')}"
        if exact_difference.unmatched:
            difference_text += (
                f", of which {format_count(exact_difference.unmatched, 'is', 'are')} NaN or Inf on one side only"
            )
    allowed_error_text = (
        f"; rounding explains {format_relative_error(output.allowed)}"
        if output.allowed and not reports_element_count
        else ""
    )
    return output.verdict, f"{output_label} differs from that of {baseline_name} {difference_text}{allowed_error_text}."


def _compare_shapes_and_strides(op: Op, case_result: CaseResult) -> tuple[Any, str]:
    """Return the verdict and the reason for an operator that computes no elements."""
    recorded_layouts = [(output.shape, output.strides) for output in op.outputs]
    replayed_layouts = [
        (None if output is None else output.shape, strides)
        for output, strides in zip(case_result.outputs, case_result.strides, strict=True)
    ]
    explanation = "It computes no elements of its own."
    if replayed_layouts == recorded_layouts:
        return (
            "identical" if op.kind == "allocate" else "ran",
            f"The result has the recorded shape and strides. {explanation}",
        )
    return (
        "diverged",
        f"The result has the shapes and strides {replayed_layouts}, and the recording has {recorded_layouts}. "
        f"{explanation}",
    )


def _load_recorded_outputs(run: Run, op: Op, replayed_result: CaseResult | None) -> list[np.ndarray | None]:
    """Return the stored outputs of `op`. For an output with only statistics, use that of `replayed_result` if it has
    the recorded hash.
    """
    outputs = [
        load_stored_tensor_elements(run, tensor) if tensor.note != "dequantised" else None for tensor in op.outputs
    ]
    for slot, (tensor, values) in enumerate(
        zip(op.outputs, replayed_result.outputs if replayed_result else (), strict=False)
    ):
        if outputs[slot] is None and values is not None and matches_recorded_tensor_hash(run, tensor, values):
            outputs[slot] = values
    return outputs


def replay_operator(
    prepared: PreparedCase, options: ReplayOptions, run: Run | None = None, op: Op | None = None
) -> ReplayResult:
    case, notes = prepared.case, []  # type: ignore[var-annotated]
    recorded_config, requested_config = resolve_recorded_and_replay_configs(prepared, options, notes)
    try:
        case_result = replay_dispatch.run_case(case, requested_config)
    except TargetError as error:
        if isinstance(error, UnsupportedCaseError) or not (prepared.synthetic_inputs and op):
            raise
        remedy = "without --no-weights" if run and run.omits_weights else "with --tensors"
        raise TargetError(f"{error} (Its inputs were generated. Record {remedy} to store the real ones.)") from error
    result = ReplayResult(
        op.type if op else case.type, op, "ran", "", str(requested_config), None, prepared.synthetic_inputs, [], notes
    )
    if (
        non_finite_kind := op
        and op.kind != "allocate"
        and output_comparison.detect_new_non_finite(case, case_result.outputs)
    ):
        notes.append(f"It produces {non_finite_kind} from inputs that have none.")
    if (
        op
        and requested_config.as_recorded
        and (op.kind == "allocate" or (op.kind == "view" and prepared.synthetic_inputs))
    ):
        verdict, reason = _compare_shapes_and_strides(op, case_result)
        return replace(result, verdict=verdict, reason=reason, against=_RECORDING_BASELINE)
    if op and op.kind == "allocate":
        return replace(result, reason="It leaves its result uninitialised.")
    has_same_random_state = (
        case.random_state is not None
        and requested_config.target.name in TORCH_TARGETS
        and not requested_config.precision
    )
    if case_result.is_random and not (
        has_same_random_state and (requested_config.device or case.device)[:3] == case.device[:3]
    ):
        explanation = (
            "were not drawn in the same way"
            if case.random_state is not None
            else "came from a generator state that was not stored"
        )
        return replace(result, reason=f"It draws random numbers, and the recorded ones {explanation}.")

    if (
        op
        and op.canonical_name in ("_local_scalar_dense", "item")
        and case_result.scalar is not None
        and not prepared.synthetic_inputs
    ):
        element = case.operands[0].values.reshape(())  # The scalar that the program received.
        outputs = output_comparison.compare_outputs(
            case, [element], [np.array(case_result.scalar, element.dtype)], (recorded_config, requested_config)
        )
        verdict, reason = _describe_worst_output_verdict(outputs, _RECORDING_BASELINE)
        return replace(result, verdict=verdict, reason=reason, against=_RECORDING_BASELINE, outputs=outputs)

    expected: list[np.ndarray | None] = []
    baseline_name = _RECORDING_BASELINE
    if run and op and not prepared.synthetic_inputs:
        expected = _load_recorded_outputs(run, op, case_result if requested_config.as_recorded else None)
    has_all_outputs = op and all(
        replayed_output is None or recorded_output is not None or tensor.stats is None
        for replayed_output, recorded_output, tensor in zip(case_result.outputs, expected, op.outputs, strict=False)
    )
    if requested_config != recorded_config and not (expected and has_all_outputs):
        expected, baseline_name = replay_dispatch.run_case(case, recorded_config).outputs, str(recorded_config)
    elif expected and not has_all_outputs:
        return replace(
            result, reason="Its hash differs from the recorded one, and the run does not store the elements."
        )
    outputs = output_comparison.compare_outputs(
        case, expected, case_result.outputs, (recorded_config, requested_config)
    )
    if not outputs:
        outputs_text = ", ".join(
            f"{output.dtype}{list(output.shape)}" for output in case_result.outputs if output is not None
        )
        outputs_text = outputs_text or ("nothing" if case_result.scalar is None else str(case_result.scalar))
        return replace(result, reason=f"It returns {outputs_text}, and there is no result to compare that with.")
    verdict, reason = _describe_worst_output_verdict(outputs, baseline_name)
    if verdict != "identical" and requested_config.as_recorded:
        repeat_comparisons = output_comparison.compare_outputs(
            case,
            case_result.outputs,
            replay_dispatch.run_case(case, requested_config).outputs,
            (requested_config, requested_config),
        )
        if any(output.verdict != "identical" for output in repeat_comparisons):
            reason += " Two replays differ too: the kernel is not deterministic."
    return replace(result, verdict=verdict, reason=reason, against=baseline_name, outputs=outputs)
