"""Watchpoints in a live run: pass the recorder's tensors to the rule engine, and run the actions of its hits."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

from opscope.errors import WatchpointError
from opscope.recording.non_finite_monitor import HarmfulNanFinder, NonFiniteMonitor
from opscope.recording.operator_call import OperatorCall, OperatorScope
from opscope.recording.operator_snapshot import (
    OperatorExecution,
    OperatorSnapshotCache,
    SavedTensor,
    build_tensor_observation,
)
from opscope.recording.recording_state import RecordingState
from opscope.recording.tensor_scan_and_save import copy_tensor_elements_to_array
from opscope.recording.tensor_storage_and_view_types import TensorRef, TensorValue
from opscope.store.coded_user_notes import Note, NoteCode
from opscope.store.hit_and_summary_events import Hit
from opscope.store.schema import MAX_CONSECUTIVE_SKIPPED_STEPS, AnnotationRow, CallSite, GraphNodeRow
from opscope.text.warnings_and_progress import print_warning
from opscope.watchpoints.rule_engine import COOLDOWN_STEPS, RuleEngine, create_watchpoint_hit
from opscope.watchpoints.rule_keywords_and_types import ELEMENT_MEASURES, HARMFUL_NAN, RAISES, ParsedRule, RuleAction
from opscope.watchpoints.rule_parser import parse_rule, parse_rules
from opscope.watchpoints.tensor_measures import OperatorLocation

_DEFAULT_ACTIONS = ("log", "save")
_REQUIRED_LIGHT_MODE_RULES = ("nonfinite on loss, gradients, weights", HARMFUL_NAN)
_DEFAULT_LIGHT_MODE_RULE = "jump on loss, gradients, weights"
_UNRESTRICTED_SCOPE = parse_rule("nan").scope
_MAX_REPORTS_PER_RULE = 10
"""How often one rule may log, save and dump the flight recorder. The count resets after `COOLDOWN_STEPS` steps without
a hit.
"""
_TRIGGERED_STEP_COUNT = 10
"""The number of steps that are fully recorded after a hit in light mode."""


@lru_cache(1 << 14)
def _build_cached_operator_location(
    type_name: str, kind: str, site: CallSite, node: GraphNodeRow, phase: str
) -> OperatorLocation:
    return OperatorLocation(
        type_name, kind, node.name, node.fused, site.module, phase, site.file, site.line, site.source
    )


def _get_operator_location(call: OperatorCall, scope: OperatorScope) -> OperatorLocation:
    return _build_cached_operator_location(call.row.type, call.row.kind, scope.site, scope.node, scope.context.phase)


class WatchpointMonitor:
    """The recorder calls this with its lock held. Actions that may raise or block go to `recorder.deferred_actions`."""

    def __init__(
        self, recorder: RecordingState, find_harmful_nan: HarmfulNanFinder, pause: Callable[[Hit], None]
    ) -> None:
        """`find_harmful_nan` and `pause` are provided by higher layers."""
        self._recorder, self.pause_callback = recorder, pause
        options = recorder.options
        rules = list(options.watch or parse_rules([_DEFAULT_LIGHT_MODE_RULE] * options.light))
        rule_texts = {rule.condition if isinstance(rule.condition, str) else rule.text for rule in rules}
        rules += [parse_rule(text) for text in _REQUIRED_LIGHT_MODE_RULES if options.light and text not in rule_texts]
        self.engine = RuleEngine(rules, recorder.writer.rank)
        self._consecutive_skipped_steps = 0
        self.default_actions: Sequence[RuleAction] = options.on_hit or _DEFAULT_ACTIONS
        self.operator_callback: Callable[[OperatorLocation, int], None] | None = None
        """Called with the location and the id of each operator after it has run."""
        self._executions: dict[int, OperatorExecution] = {}
        self._report_counts: Counter[str] = Counter()
        self._last_hit_steps: dict[ParsedRule, int] = {}
        self.non_finite_monitor = NonFiniteMonitor(recorder.writer, find_harmful_nan)

    def reassign_all_to_step_zero(self) -> None:
        """Reassign every hit so far to step 0."""
        for _, hit in self.engine.hits:
            hit.step = hit.last_step = 0
        self._last_hit_steps = dict.fromkeys(self._last_hit_steps, 0)

    def _find_rule_by_condition_keyword(self, keyword: str) -> ParsedRule | None:
        """Return the active rule whose condition is `keyword` (`HARMFUL_NAN` or `RAISES`), or None."""
        return next((rule for rule in self.engine.rules if rule.condition == keyword), None)

    @property
    def _is_harmful_nan_rule_active(self) -> bool:
        return (
            not self.non_finite_monitor.has_harmful_nan
            and self._find_rule_by_condition_keyword(HARMFUL_NAN) is not None
        )

    def _get_rule_actions_or_defaults(self, rule: ParsedRule) -> Sequence[RuleAction]:
        return rule.actions or self.default_actions

    def _should_save_tensors(self, rule: ParsedRule) -> bool:
        has_cooled_down = self._recorder.step - self._last_hit_steps.get(rule, 0) >= COOLDOWN_STEPS
        return (has_cooled_down or self._report_counts[rule.text] < _MAX_REPORTS_PER_RULE) and any(
            action != "log" for action in self._get_rule_actions_or_defaults(rule)
        )

    def is_operator_required_by_rule(self, call: OperatorCall, scope: OperatorScope) -> bool:
        """Return whether a rule needs an operator that the filters exclude. A rule without a scope follows the
        filters.
        """
        rules = self.engine.get_operator_rules(_get_operator_location(call, scope))
        if self._recorder.options.only_watched:
            return (
                bool(rules)
                or self._find_rule_by_condition_keyword(HARMFUL_NAN) is not None
                or self._find_rule_by_condition_keyword(RAISES) is not None
            )
        return any(rule.scope != _UNRESTRICTED_SCOPE for rule in rules)

    def copy_inputs_before_overwrite(
        self, operator_id: int, call: OperatorCall, scope: OperatorScope, tensor_refs: Sequence[TensorRef]
    ) -> None:
        """Copy the inputs that the operator will overwrite, if a rule may need them."""
        execution = self._executions[operator_id] = OperatorExecution(call, tensor_refs)
        if call.written_slots:
            rules = self.engine.get_operator_rules(_get_operator_location(call, scope))
            needs_copies = (
                self._should_save_tensors(rule) or callable(rule.condition) or rule.measures & ELEMENT_MEASURES
                for rule in rules
            )
            if any(needs_copies) or self._is_harmful_nan_rule_active:
                execution.overwritten_inputs = {
                    slot: copy_tensor_elements_to_array(tensor_refs[slot])
                    for slot in call.written_slots
                    if call.reads_input[slot]
                }

    def save_random_state(self, operator_id: int, value: TensorValue, tensor_ref: TensorRef) -> None:
        """Copy the generator state from which operator `operator_id` draws its random numbers."""
        if (state := copy_tensor_elements_to_array(tensor_ref)) is not None:
            self._executions[operator_id].random_state = [SavedTensor(value.id, state)]

    def check_watchpoints_after_operator(
        self,
        operator_id: int,
        call: OperatorCall,
        scope: OperatorScope,
        inputs: Sequence[TensorValue],
        outputs: list[tuple[TensorValue, TensorRef]],
        error: str | None,
    ) -> None:
        """Evaluate the rules on an operator that has run or has raised `error`, and handle their hits."""
        execution = self._executions.pop(operator_id, None) or OperatorExecution(call, ())
        execution.input_values, execution.outputs = inputs, outputs
        location, step = _get_operator_location(call, scope), self._recorder.step
        if error is not None:
            rule = self._find_rule_by_condition_keyword(RAISES) or _DEFAULT_RAISES_RULE
            hit = create_watchpoint_hit(location, rule, "output", step, self._recorder.writer.rank, operator_id)
            hit.detail = f"It raised: {error}"
            self.run_watchpoint_hit_actions(
                [(rule, self.engine.deduplicate_hit_by_location(rule, hit))], execution.copy_tensors
            )
            return
        if call.has_opaque_backward:
            self.non_finite_monitor.snapshots.cache_operator_tensor_copies(location, operator_id, execution)
        elif call.row.kind == "opaque":
            execution.forward_tensors = (
                self.non_finite_monitor.snapshots.get_cached_operator_tensors(scope.forward_operator_id) or []
            )
        if call.row.kind != "view" and self._is_harmful_nan_rule_active:
            self.non_finite_monitor.track_operator_if_non_finite(location, operator_id, execution)
        observe_inputs, observe_outputs = (
            lambda: list(execution.observe_inputs()),
            lambda: [build_tensor_observation(*output) for output in outputs],
        )
        if hits := self.engine.evaluate_rules_on_operator(location, operator_id, step, observe_inputs, observe_outputs):
            self.run_watchpoint_hit_actions(hits, execution.copy_tensors)
        if self.operator_callback:
            self.operator_callback(location, operator_id)

    def track_annotation_if_non_finite(self, label: AnnotationRow, value: TensorValue) -> None:
        if self._is_harmful_nan_rule_active:
            self.non_finite_monitor.track_annotation_if_non_finite(label, value)

    def check_watchpoints_on_named_tensor(
        self, label: AnnotationRow, value: TensorValue, tensor_ref: TensorRef, ended_by: str | None
    ) -> None:
        step = self._recorder.step
        self.run_watchpoint_hit_actions(
            self.engine.check_watchpoints_on_named_tensor(
                label.role,
                label.name or "",
                partial(build_tensor_observation, value, tensor_ref),
                value.id,
                step,
                ended_by,
            )
        )

    def handle_step_end(self, ended_by: str) -> None:
        recorder, rule = self._recorder, self._find_rule_by_condition_keyword(HARMFUL_NAN)
        self._consecutive_skipped_steps = self._consecutive_skipped_steps + 1 if ended_by == "skipped" else 0
        if recorder.is_recording:
            self.check_harmful_nan_rule(force=self._consecutive_skipped_steps == MAX_CONSECUTIVE_SKIPPED_STEPS)
            if recorder.step in recorder.selection.triggered_steps:
                recorder.writer.write_buffered_steps()
        if (
            rule
            and self._consecutive_skipped_steps == MAX_CONSECUTIVE_SKIPPED_STEPS
            and not self.non_finite_monitor.has_harmful_nan
        ):
            hit = Hit(rule.text, "gradient", recorder.step, recorder.writer.rank, name="some weight")
            hit.detail = f"A GradScaler has skipped {MAX_CONSECUTIVE_SKIPPED_STEPS} steps in a row."
            self.run_watchpoint_hit_actions([(rule, self.engine.deduplicate_hit_by_location(rule, hit))])

    def check_harmful_nan_rule(self, force: bool = False) -> None:
        rule = self._find_rule_by_condition_keyword(HARMFUL_NAN)
        self._recorder.capture.wait_for_scans()
        if rule and (hit := self.non_finite_monitor.check_for_harmful_nan(force)):
            hit.rule, tensors, self.non_finite_monitor.snapshots = (
                rule.text,
                self.non_finite_monitor.snapshots.get_cached_operator_tensors(hit.op),
                OperatorSnapshotCache(),
            )
            self.run_watchpoint_hit_actions(
                [(rule, self.engine.deduplicate_hit_by_location(rule, hit))],
                None if tensors is None else lambda: tensors,
            )

    def run_watchpoint_hit_actions(
        self, hits: list[tuple[ParsedRule, Hit]], copy_tensors: Callable[[], list[SavedTensor]] | None = None
    ) -> None:
        """Run the actions of `hits`. A callable action runs at every hit, and the others at a rule's first hit in a
        step.
        """
        recorder = self._recorder
        for rule, hit in hits:
            actions = self._get_rule_actions_or_defaults(rule)
            steps_since_hit = hit.last_step - self._last_hit_steps.get(rule, -COOLDOWN_STEPS)
            is_first_in_step, self._last_hit_steps[rule] = steps_since_hit > 0, hit.last_step
            if steps_since_hit >= COOLDOWN_STEPS:
                self._report_counts[rule.text] = 0
            if hit.count == 1 and is_first_in_step and self._report_counts[rule.text] < _MAX_REPORTS_PER_RULE:
                self._save_tensors_and_log_hit(rule, hit, copy_tensors)
            if recorder.options.light and steps_since_hit >= COOLDOWN_STEPS and not recorder.is_recording:
                recorder.selection.triggered_steps = range(hit.last_step + 1, hit.last_step + 1 + _TRIGGERED_STEP_COUNT)
            if hit.count & (hit.count - 1) == 0:
                recorder.writer.events.append_watchpoint_hit_event(hit)
            recorder.deferred_actions += [partial(action, hit) for action in actions if callable(action)]
            if is_first_in_step and "pause" in actions:
                recorder.deferred_actions.append(partial(self.pause_callback, hit))
            if is_first_in_step and "raise" in actions and rule.condition != RAISES:
                recorder.deferred_actions.append(partial(_raise_watchpoint_error, hit))

    def _save_tensors_and_log_hit(
        self, rule: ParsedRule, hit: Hit, copy_tensors: Callable[[], list[SavedTensor]] | None
    ) -> None:
        """Save the operator's tensors, dump the flight recorder and log `hit`, according to the actions of `rule`."""
        recorder, writer = self._recorder, self._recorder.writer
        if copy_tensors and self._should_save_tensors(rule):
            stores_all_tensors = recorder.options.tensors and recorder.options.weights
            saved_tensors, max_bytes = [] if stores_all_tensors else copy_tensors(), recorder.options.max_size
            hit.saved = (
                max_bytes is None
                or writer.events.size_bytes + sum(tensor.elements.nbytes for tensor in saved_tensors) <= max_bytes
            )
            for tensor in saved_tensors if hit.saved else ():
                writer.events.save_tensor(tensor.value_id, tensor.elements)
        self._report_counts[rule.text] += 1
        # The program may catch the error. If it does not, the crash dumps the flight recorder.
        if rule is not _DEFAULT_RAISES_RULE:
            writer.write_buffered_steps()
        if "log" in self._get_rule_actions_or_defaults(rule):
            print_warning(
                f"{hit}"
                + " Further hits of this rule are only counted, until it stops triggering."
                * (self._report_counts[rule.text] == _MAX_REPORTS_PER_RULE)
            )

    def close(self) -> None:
        self.check_harmful_nan_rule(force=True)
        for _, hit in self.engine.hits:
            if hit.count & (hit.count - 1):
                self._recorder.writer.events.append_watchpoint_hit_event(hit)
        options, notes = self._recorder.options, self._recorder.notes
        if options.light and not self.engine.checked_counts:
            text = "The rules checked no tensor: light mode requires a PyTorch program with a backward pass."
            notes.append(Note(text, NoteCode.UNAPPLIED_RULE))
        else:
            notes += self.engine.describe_unapplied_rules(options.watch or () if options.light else self.engine.rules)


_DEFAULT_RAISES_RULE = parse_rule(f"{RAISES} then save")


def _raise_watchpoint_error(hit: Hit) -> Any:
    raise WatchpointError(hit)
