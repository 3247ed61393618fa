"""Verify the findings for one model on two targets, by rerunning kernels and bisecting the model."""

from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from opscope.adapters.onnx import model_bisection
from opscope.adapters.onnx.cross_runtime_kernel_rerun import KernelRerun
from opscope.adapters.onnx.kernel_provenance import get_domain_qualified_op_type, get_node_site
from opscope.adapters.onnx.model_loading_and_subgraphs import OnnxModel, get_node_name
from opscope.analysis.compare.attribution.culprits import Culprit
from opscope.analysis.compare.messages.finding_descriptions import format_error_clause
from opscope.analysis.compare.result import CompareResult
from opscope.analysis.compare.verdict.verdict_decision import decide_verdict
from opscope.dtypes import DTYPES
from opscope.errors import TargetError
from opscope.formats.importer.api import open_run
from opscope.numerics.local_error import LOW_PRECISION_EPSILON, MIN_RUNTIME_EPSILON, LocalError
from opscope.numerics.tensor_difference import compute_tensor_difference_metrics
from opscope.recording.options import RecordingOptions
from opscope.session.model_recording import ModelRunner
from opscope.store.coded_user_notes import NoteCode
from opscope.store.op_and_tensor import Op, Tensor
from opscope.store.run_reader import Run
from opscope.text.plurals_and_suggestions import format_count

_MAX_ROUNDING_ERROR = 3e-5
_MAX_CULPRITS = 5


class RuntimeVerifier:
    def __init__(
        self, result: CompareResult, reference: ModelRunner, suspect: ModelRunner, temporary_directory: Path
    ) -> None:
        self._result, self._reference, self._suspect, self._temporary_directory = (
            result,
            reference,
            suspect,
            temporary_directory,
        )
        precisions = (side.observer.settings.get("precision", "float32") for side in (reference, suspect))
        self._epsilon = max(MIN_RUNTIME_EPSILON, *(DTYPES[name].epsilon for name in precisions))
        self._error_limit = 16 * self._epsilon if self._epsilon > LOW_PRECISION_EPSILON else _MAX_ROUNDING_ERROR
        self._rerun_operator_ids: set[int | None] = set()

    @property
    def _model(self) -> OnnxModel:
        assert self._suspect.source
        return self._suspect.source

    @cached_property
    def _suspect_run_with_stored_tensors(self) -> Run:
        if self._result.coverage.method == "tensors":
            return self._result.suspect
        return open_run(
            self._suspect.record_batches(
                RecordingOptions(out=str(self._temporary_directory / "tensors"), tensors=True)
            ).path
        )

    def verify_culprits_by_rerun_or_bisect(self) -> CompareResult:
        result, pairs = self._result, self._result.pairs
        values = result.suspect.read_table("values", ["id", "dtype"]).to_pydict()
        integers = [value_id for value_id, dtype in zip(*values.values(), strict=True) if "float" not in dtype]
        differs = (pairs["error"] > _MAX_ROUNDING_ERROR) | ((pairs["error"] > 0) & np.isin(pairs["value"], integers))
        if self._suspect.source is None or not (result.culprits or differs.any()):
            return result
        culprits = self._find_culprits_by_rerun(
            set(pairs["value"][~differs].tolist()) - set(pairs["value"][differs].tolist())
        )
        if not culprits and result.culprits:
            culprits = self._find_culprits_by_bisection() or [
                item for item in result.culprits if item.op.id not in self._rerun_operator_ids
            ]
        coverage = replace(result.coverage, reruns=len(self._rerun_operator_ids))
        notes = [note for note in result.coded_notes if note.code is not NoteCode.RERUN_UNAVAILABLE]
        verdict = decide_verdict(bool(culprits), result.gaps, has_difference=True)
        reason = culprits[0].reason if culprits else "On the same inputs, each node agrees to within rounding."
        reason += f" {result.gaps[0].description}" if verdict == "inconclusive" else ""
        return replace(
            result, verdict=verdict, reason=reason, culprits=culprits, culprit_count=len(culprits), coverage=coverage,
            inherited=int(np.count_nonzero(differs)) - len(culprits) if culprits else 0, coded_notes=notes, replay=None,
        )  # fmt: skip

    def _compute_output_errors(self, step: int) -> dict[str, float]:
        """The reference evaluator has no unobserved run, so its outputs are computed here."""
        sides = (self._reference, self._suspect)
        reference_output, suspect_output = (
            side.outputs[step] or side.runtime.compile_model(self._model)(side.batches[step]) for side in sides
        )
        return {
            name: model_bisection.compute_relative_error(value, suspect_output[name])
            for name, value in reference_output.items()
            if name in suspect_output
        }

    def _find_culprits_by_rerun(self, agreeing_ids: set[int]) -> list[Culprit]:
        run = self._suspect_run_with_stored_tensors
        culprits: dict[str | None, Culprit] = {}
        for row in run.ops.to_pylist():
            if (
                agreeing_ids.issuperset(row["outputs"])
                or '"_original"' not in row["arguments"]
                or row["name"] in culprits
            ):
                continue
            op = Op.from_row(row, run.tensor)
            if not all(map(run.has_stored_elements, op.inputs)):
                continue
            kernel_rerun = KernelRerun(
                op,
                [item.numpy() for item in op.inputs],
                [item.numpy() if run.has_stored_elements(item) else None for item in op.outputs],
            )
            errors = kernel_rerun.measure_local_errors(self._reference.runtime, self._epsilon * (2 if op.fused else 1))
            self._rerun_operator_ids.update([op.id] if any(errors) else [])
            slot, local_error = next(
                (
                    (slot, local_error)
                    for slot, local_error in enumerate(errors)
                    if local_error and local_error.error_ratio > 1
                ),
                (0, None),
            )
            # A renamed value was matched heuristically. A wrong match does not affect the model's outputs.
            if local_error and not (
                op.arguments["_original"]["guessed"]
                and max(self._compute_output_errors(op.step).values()) < self._error_limit
            ):
                culprits[op.name] = self._build_kernel_culprit(kernel_rerun, slot, local_error, is_first=not culprits)
            if len(culprits) == _MAX_CULPRITS:
                break
        return list(culprits.values())

    def _get_suspect_and_reference_tensors(self, op: Op, slot: int) -> tuple[Tensor, Tensor]:
        result, pairs = self._result, self._result.pairs
        suspect_tensor = result.suspect.tensor(op.output_ids[slot])
        reference_ids = pairs["reference_value"][pairs["value"] == suspect_tensor.id]
        return suspect_tensor, result.reference.tensor(int(reference_ids[0])) if len(reference_ids) else suspect_tensor

    def _build_kernel_culprit(
        self, kernel_rerun: KernelRerun, slot: int, local_error: LocalError, is_first: bool
    ) -> Culprit:
        reference, suspect = self._reference, self._suspect
        op, fused = self._result.suspect.op(kernel_rerun.op.id or 0), kernel_rerun.op.fused
        faulty_node = (
            kernel_rerun.find_faulty_fused_node(
                suspect.runtime, reference.runtime, max(local_error.allowed, local_error.error / 100)
            )
            if fused
            else None
        )
        op = _relabel_operator_as_onnx_node(op, faulty_node) if faulty_node else op
        reference_output, suspect_output = (
            (kernel_rerun.run_on_runtime(reference.runtime) or [])[slot],
            kernel_rerun.outputs[slot],
        )
        assert reference_output is not None and suspect_output is not None
        exact_difference = compute_tensor_difference_metrics(reference_output, suspect_output)
        difference_text = (
            f"in {exact_difference.differing:,} of {format_count(suspect_output.size, 'element')}"
            if exact_difference.unmatched or not local_error.peak
            else format_error_clause(local_error.error)
        )
        sentences = [
            f"On the same inputs, its result on {suspect.target} differs from that on {reference.target} "
            f"{difference_text}."
        ]
        if fused and not faulty_node:
            sentences.append(f"It does so only as one kernel for the nodes {', '.join(fused)}.")
        details: dict[str, Any] = {"referee": kernel_rerun.find_target_matching_onnx_evaluator(reference.runtime, slot)}
        matching_target = {
            "reference": str(reference.target),
            "suspect": str(suspect.target),
            "neither": "neither",
        }.get(details["referee"])
        sentences.append(
            f"ONNX's reference evaluator agrees with {matching_target}."
            if matching_target
            else "ONNX's reference evaluator cannot run it."
        )
        tensors = self._get_suspect_and_reference_tensors(op, slot)
        sentences += self._attribute_to_optimizer_pass(tensors[0].name, op.step, details) if is_first else []
        return Culprit(
            op,
            "fusion" if fused and not faulty_node else "kernel",
            " ".join(sentences),
            False,
            None,
            *tensors,
            exact_difference.rel_l2,
            local_error.allowed or None,
            exact_difference,
            (op.step, op.id or 0),
            details=details,
        )

    def _attribute_to_optimizer_pass(self, name: str | None, step: int, details: dict[str, Any]) -> list[str]:
        sides = [side for side in (self._suspect, self._reference) if side.target.name == "onnxruntime"]
        if not sides or name not in {item for node in self._model.proto.graph.node for item in node.output}:
            return []
        from opscope.adapters.onnxruntime.faulty_pass_search import find_faulty_optimizer_passes

        submodel, feeds = model_bisection.truncate_model_after_value(
            self._model, name or "", self._suspect.batches[step]
        )
        for side in sides:
            other = self._reference if side is self._suspect else self._suspect
            try:
                expected, actual = (item.runtime.compile_model(submodel)(feeds)[name or ""] for item in (other, side))
            except TargetError:
                continue
            faulty_pass = find_faulty_optimizer_passes(
                side.runtime,
                submodel,
                feeds,
                partial(
                    _exceeds_error_limit,
                    expected,
                    min(model_bisection.compute_relative_error(expected, actual), 1.0) / 4,
                ),
            )
            if faulty_pass:
                details["level"], details["passes"] = faulty_pass
                passes_text = f", and disappears without {' or '.join(faulty_pass[1])}" if faulty_pass[1] else ""
                return [f"It first appears at ONNX Runtime's optimisation level {faulty_pass[0]}{passes_text}."]
        return []

    def _find_culprits_by_bisection(self) -> list[Culprit]:
        step, first = self._result.culprits[0].position[0], self._result.culprits[0]
        name, output_error = max(self._compute_output_errors(step).items(), key=lambda item: item[1])
        if output_error <= self._error_limit or name not in self._model.producers:
            return []
        runtimes = self._reference.runtime, self._suspect.runtime
        limit = max(self._error_limit, min(output_error, 1.0) / 100)
        node = model_bisection.bisect_to_first_divergent_node(
            self._model,
            name,
            model_bisection.make_divergence_predicate(self._model, runtimes, self._suspect.batches[step], limit),
        )
        rows = self._result.suspect.read_table("ops", ["id", "step", "name", "fused"]).to_pylist()
        ids = (
            row["id"] for row in rows if row["step"] == step and get_node_name(node) in (row["fused"] or [row["name"]])
        )
        op = _relabel_operator_as_onnx_node(self._result.suspect.op(next(ids, first.op.id or 0)), node)
        details: dict[str, Any] = {"referee": self._find_side_matching_evaluator(node.output[0], step)}
        sentences = [
            f"The output {name} differs {format_error_clause(output_error)}, though no kernel does when it is "
            f"observed on its own.",
            "The model's result differs when it is truncated after this node, and agrees when it is truncated "
            "before it.",
            *([f"ONNX's reference evaluator agrees with the {details['referee']}."] if details["referee"] else []),
            *self._attribute_to_optimizer_pass(node.output[0], step, details),
        ]
        return [
            replace(
                first,
                op=op,
                cause="fusion",
                reason=" ".join(sentences),
                error=output_error,
                is_measured=True,
                details=details,
                position=(step, op.id or 0),
            )
        ]

    def _find_side_matching_evaluator(self, name: str, step: int) -> str | None:
        from opscope.adapters.onnx.reference_runtime import OnnxReferenceRuntime

        submodel, feeds = model_bisection.truncate_model_after_value(self._model, name, self._suspect.batches[step])
        try:
            expected, reference_output, suspect_output = (
                item.compile_model(submodel)(feeds)[name]
                for item in (OnnxReferenceRuntime(), self._reference.runtime, self._suspect.runtime)
            )
        except TargetError:
            return None
        return (
            "reference"
            if model_bisection.compute_relative_error(expected, reference_output)
            < model_bisection.compute_relative_error(expected, suspect_output)
            else "suspect"
        )


def _exceeds_error_limit(expected: Any, limit: float, outputs: dict[str, Any]) -> bool:
    return any(model_bisection.compute_relative_error(expected, value) > limit for value in outputs.values())


def _relabel_operator_as_onnx_node(op: Op, node: Any) -> Op:
    site = get_node_site(node)
    return replace(
        op,
        name=get_node_name(node),
        type=get_domain_qualified_op_type(node),
        module=site.module,
        file=site.file,
        line=site.line,
        source=site.source,
    )
