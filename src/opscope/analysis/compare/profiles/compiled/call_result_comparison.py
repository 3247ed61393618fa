"""Compare the results of each compiled function call with the eager ones, to detect an incorrectly captured graph."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from opscope.analysis.compare.attribution.culprits import Culprit
from opscope.analysis.compare.messages.finding_descriptions import format_error_clause
from opscope.analysis.compare.profiles.compiled.gradient_check import find_faulty_gradient_hook_operator, pair_gradients
from opscope.analysis.compare.tensor_distance import estimate_tensor_distance, load_value_scan
from opscope.dtypes import DTYPES
from opscope.store.op_and_tensor import Op, Tensor
from opscope.store.run_reader import Run

# The two programs drift apart, so only a sudden increase counts. In training, a sign flip in Adam causes one too.
_MAX_DRIFT_GROWTH = 30
_MIN_ALLOWED_ERROR, _MIN_ALLOWED_TRAINING_ERROR = 1e-3, 0.05
_FLIP_MARGIN = 6
_MAX_DRIFT, _MAX_ERROR = 0.1, 0.5


def _estimate_tensor_error(reference: Run, suspect: Run, reference_tensor: Tensor, suspect_tensor: Tensor) -> float:
    if (reference_tensor.shape, reference_tensor.dtype) != (suspect_tensor.shape, suspect_tensor.dtype):
        return math.inf
    reference_scan, suspect_scan = (
        load_value_scan(reference, reference_tensor),
        load_value_scan(suspect, suspect_tensor),
    )
    return estimate_tensor_distance(reference_tensor, reference_scan, suspect_tensor, suspect_scan).error


def _collect_input_hashes(run: Run) -> set[int]:
    """Return the hashes that compilation cannot affect: loaded data, and all values before the first compiled call."""
    first = min((call["op"] for call in run.metadata.get("compiled_calls", [])), default=0)
    condition = f"(kind = 'load' or (kind in ('compute', 'mix') and ops.id < {first:d})) and len(shape) > 0"
    return set(run.query(f"select hash from tensors join ops on op = ops.id where {condition}")["hash"].to_pylist())


@dataclass
class CompiledCallCheck:
    reference: Run
    suspect: Run
    allowed_error: float
    """The error that rounding explains in one graph."""
    compared_count: int = 0
    drift: float = 0.0
    gap_description: str | None = None
    """Why the results of some calls could not be verified."""
    exact: bool = False
    has_difference: bool = False

    def _iter_tensor_pair_errors(
        self, reference_ids: list[int], suspect_ids: list[int]
    ) -> Iterator[tuple[Tensor, Tensor, float]]:
        for first, second in zip(
            map(self.reference.tensor, reference_ids), map(self.suspect.tensor, suspect_ids), strict=False
        ):
            self.compared_count += 1
            yield first, second, _estimate_tensor_error(self.reference, self.suspect, first, second)

    def _find_first_trained_step(self) -> float:
        steps = self.reference.read_table("steps").to_pylist()
        return next((row["step"] + 1 for row in steps if row["ended_by"] != "model"), math.inf)

    def find_culprit(self, has_trained: bool) -> Culprit | None:
        first_trained_step = self._find_first_trained_step()
        if has_trained and first_trained_step == math.inf:
            first_trained_step = 0
        if not _collect_input_hashes(self.suspect) <= _collect_input_hashes(self.reference):
            self.gap_description = (
                "The program differs from run to run outside what is compiled, so only graphs were checked."
            )
            return None
        calls = [run.metadata.get("compiled_calls", []) for run in (self.reference, self.suspect)]
        for call_index, (reference_call, suspect_call) in enumerate(zip(*calls, strict=False)):
            inputs = list(self._iter_tensor_pair_errors(reference_call["inputs"], suspect_call["inputs"]))
            self.drift = max([self.drift, *(error for _, _, error in inputs)])
            if (reference_call["file"], reference_call["line"]) != (
                suspect_call["file"],
                suspect_call["line"],
            ) or self.drift > _MAX_DRIFT:
                self.gap_description = (
                    f"From call {call_index + 1} on the inputs of the two programs differ, so only graphs were checked."
                )
                return None
            step = self.reference.tensor(reference_call["outputs"][0]).step if reference_call["outputs"] else 0
            min_allowed_error = (
                _MIN_ALLOWED_TRAINING_ERROR
                if (call_index or first_trained_step) and step >= first_trained_step
                else _MIN_ALLOWED_ERROR
            )
            allowed_error = (
                0.0
                if self.exact
                else max(min_allowed_error, 4 * self.allowed_error, min(_MAX_DRIFT_GROWTH * self.drift, _MAX_ERROR))
            )
            check_results = self._check_gradients if suspect_call.get("is_backward") else self._check_outputs
            if culprit := check_results(call_index, reference_call, suspect_call, allowed_error):
                return culprit
        if len(calls[0]) != len(calls[1]):
            eager_count, compiled_count = map(len, calls)
            self.gap_description = (
                f"The runs make {eager_count:,} and {compiled_count:,} compiled calls and backward passes."
            )
        return None

    def _check_outputs(
        self, call_index: int, expected: dict[str, Any], actual: dict[str, Any], allowed_error: float
    ) -> Culprit | None:
        outputs = list(self._iter_tensor_pair_errors(expected["outputs"], actual["outputs"]))
        for first, second, error in outputs:
            is_float = second.dtype in DTYPES and DTYPES[second.dtype].is_float
            if error > allowed_error and (is_float or self.exact or not (self.allowed_error or self.drift)):
                return _build_dynamo_capture_culprit(actual, call_index, first, second, error, allowed_error)
            if error > _MAX_ERROR:
                self.gap_description = (
                    self.gap_description
                    or f"A result of call {call_index + 1} differs {format_error_clause(error)}, where no "
                    f"bound applies."
                )
        self.drift = max([self.drift, *(error for _, _, error in outputs)])
        return None

    def _check_gradients(
        self, call_index: int, expected: dict[str, Any], actual: dict[str, Any], allowed_error: float
    ) -> Culprit | None:
        # A rounding error of d flips a share d of the ReLUs, which moves a gradient by about sqrt(d).
        flip_error = 0.0 if self.exact else _FLIP_MARGIN * math.sqrt(max(self.drift, self.allowed_error))
        allowed_error = max(allowed_error, flip_error)
        pairs = pair_gradients(self.reference, self.suspect, (expected, actual), noise=min(allowed_error, 1.0))
        self.compared_count += len(pairs)
        self.has_difference |= any(pair.error for pair in pairs)
        worst = max(pairs, key=lambda pair: pair.error, default=None)
        if worst is None or worst.error <= allowed_error:
            if worst and worst.error > _MAX_ERROR:
                self.gap_description = (
                    self.gap_description
                    or f"A gradient of call {call_index + 1} differs {format_error_clause(worst.error)}, "
                    f"where no bound applies."
                )
            return None
        differing, agreeing = (
            [pair.reference for pair in pairs if (pair.error > allowed_error) == differs] for differs in (True, False)
        )
        culprit = _build_dynamo_capture_culprit(
            actual, call_index, worst.reference, worst.suspect, worst.error, allowed_error
        )
        reason = (
            f"A gradient of the shape {list(worst.reference.shape)} differs from the eager one "
            f"{format_error_clause(worst.error)}, though each compiled graph matches its eager execution."
        )
        if hook := find_faulty_gradient_hook_operator(self.reference, expected, differing, agreeing):
            reason = f"This operator of a gradient hook acts on the gradient only in eager mode. {reason}"
            return replace(culprit, op=hook, cause="dropped", reason=reason, in_reference=True)
        reason += " So compiling has changed the autograd graph between them."
        return replace(culprit, op=replace(culprit.op, phase="backward"), reason=reason)


def _build_dynamo_capture_culprit(
    call: dict[str, Any],
    call_index: int,
    reference_tensor: Tensor,
    suspect_tensor: Tensor | None,
    error: float,
    allowed_error: float,
) -> Culprit:
    op = Op(
        None,
        "compiled.call",
        reference_tensor.rank,
        (suspect_tensor or reference_tensor).step,
        "forward",
        file=call["file"],
        line=call["line"],
        source=call["source"],
    )
    difference_text = format_error_clause(error)
    reason = (
        f"Call {call_index + 1} of a compiled function gives a result that differs from the eager one "
        f"{difference_text}, though its "
        "arguments agree and each graph matches its eager execution. So either Dynamo captured something other "
        "than the "
        "code, such as a Python value that has since changed, or the program does not give the same result twice."
    )
    if not allowed_error:
        reason = (
            f"Call {call_index + 1} of a compiled function is the first whose result differs in its bits, "
            f"{difference_text}."
        )
    return Culprit(
        op, "capture", reason, False, None, suspect_tensor, reference_tensor, error, allowed_error, None, (op.step, 0)
    )
