"""Debugger state: the conditions that stop a recorded program, and queries at a stop. Independent of the user
interface.
"""

import re
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

from opscope.analysis.cross_step_operator_lookup import find_operator_calls_across_steps
from opscope.analysis.stored_run_watchpoints import WatchResult, watch
from opscope.errors import RunError, UsageError
from opscope.formats.importer.api import open_run
from opscope.recording.recorder import Recorder
from opscope.recording.source_location import USER_CODE, SourceFileClassifier
from opscope.store.hit_and_summary_events import Hit
from opscope.store.op_and_tensor import Op, Tensor
from opscope.store.run_reader import Run
from opscope.store.schema import NAME_ROLES
from opscope.text.plurals_and_suggestions import format_suggestions, pluralize_noun
from opscope.watchpoints.rule_keywords_and_types import ParsedRule, RuleScope
from opscope.watchpoints.rule_parser import parse_rules, parse_scope
from opscope.watchpoints.tensor_measures import OperatorLocation

_INDEX_PATTERN = re.compile(r"\.\.\.|-?[0-9]{1,18}|(-?[0-9]{1,18})?:(-?[0-9]{1,18})?(:(-?[0-9]{1,18})?)?")


@dataclass(frozen=True)
class DebuggerStop:
    """The location at which the program is stopped, and the reason."""

    reason: str
    """start, operator, step, hit or end."""
    step: int
    op: int | None = None
    hit: Hit | None = None
    frame: FrameType | None = None
    """The innermost frame of the user's own code."""
    unmatched_target: str | None = None
    """At the end of the program, the target of `run_until` if no operator matched it."""


def _parse_numpy_index_expression(text: str) -> tuple[Any, ...]:
    """Parse `text`, such as `0, :4`, into a NumPy index."""
    items = [item.replace(" ", "") for item in text.split(",")]
    if invalid_item := next((repr(item) for item in items if not _INDEX_PATTERN.fullmatch(item)), None):
        raise UsageError(f"{invalid_item} is not a valid index: use integers, slices and ..., as in out[0, :4]")
    return tuple(
        ...
        if item == "..."
        else slice(*(int(bound) if bound else None for bound in item.split(":")))
        if ":" in item
        else int(item)
        for item in items
    )


class Session:
    """Control a recorded program.

    `drive` is called at each stop, on the program's thread. The program resumes when it returns.
    """

    def __init__(self, recorder: Recorder, drive: Callable[["Session"], None]) -> None:
        assert recorder.watchpoint_monitor
        self._recorder, self._watcher, self._on_stop = recorder, recorder.watchpoint_monitor, drive
        self._watcher.operator_callback, self._watcher.pause_callback = (
            self._schedule_stop_if_operator_matches,
            self.pause_debugger_at_hit,
        )
        recorder.after_step_end_callbacks.append(self._count_down_steps_until_stop)
        self.stop = DebuggerStop("start", recorder.step)
        self.is_quitting = False
        self.clear_stop_conditions()

    def clear_stop_conditions(self) -> None:
        """Let the program run until a watchpoint pauses it or it ends."""
        self._remaining_operator_count = self._remaining_step_count = 0
        self._target_text: str | None = None
        self._matches_target: Callable[[OperatorLocation, int], bool] | None = None

    def stop_after_operators(self, count: int = 1) -> None:
        """Stop after `count` more operators. Views, allocations and operators of the setup phase are not counted."""
        self._remaining_operator_count = count

    def stop_after_steps(self, count: int = 1) -> None:
        self._remaining_step_count = count

    def run_until(self, target: str) -> None:
        """Stop after the next operator that matches `target`.

        `target` is an operator id, a module, type or node name, or a scope such as `in blocks.1 type addmm`.
        """
        self._target_text = target
        if target.isdecimal():
            if int(target) < self._recorder.next_operator_id:
                raise UsageError(f"operator {target} has already run")
            self._matches_target = lambda _, operator_id: operator_id >= int(target)
            return
        is_scope = len(target.split()) != 1
        scopes = (
            [parse_scope(target)]
            if is_scope
            else [RuleScope(**{field_name: (target,)}) for field_name in ("modules", "types", "nodes")]
        )
        if not target or scopes[0].roles:
            raise UsageError(
                "specify an operator: an id, a module, a type, or a scope such as `in blocks.1 type addmm`"
            )
        self._matches_target = lambda location, _: any(
            scope.matches_location(
                location.module, location.type, location.fused or [location.node or ""], location.phase
            )
            for scope in scopes
        )

    def _schedule_stop_if_operator_matches(self, location: OperatorLocation, operator_id: int) -> None:
        is_counted = (
            self._remaining_operator_count > 0
            and location.kind not in ("view", "allocate")
            and location.phase != "setup"
        )
        self._remaining_operator_count -= is_counted
        if (is_counted and not self._remaining_operator_count) or (
            self._matches_target and self._matches_target(location, operator_id)
        ):
            self._schedule_debugger_stop("operator", operator_id)

    def _count_down_steps_until_stop(self) -> None:
        if self._remaining_step_count:
            self._remaining_step_count -= 1
            if not self._remaining_step_count:
                self._schedule_debugger_stop("step", None)

    def _schedule_debugger_stop(self, reason: str, operator_id: int | None) -> None:
        # A pending watchpoint pause already stops at this operator.
        if not any(
            getattr(action, "func", None) == self.pause_debugger_at_hit for action in self._recorder.deferred_actions
        ):
            self._recorder.deferred_actions.append(partial(self.pause_program_in_debugger, reason, operator_id))

    def pause_debugger_at_hit(self, hit: Hit) -> None:
        self.pause_program_in_debugger("hit", hit.op, hit)

    def pause_program_in_debugger(self, reason: str, op: int | None = None, hit: Hit | None = None) -> None:
        """Set `stop` and call `drive`, which blocks the program until the user resumes it."""
        if self.is_quitting:
            return
        framework = sys.modules.get("torch")
        file_kinds = SourceFileClassifier(Path(framework.__file__ or "" if framework else __file__).parent)
        # After an uncaught exception, use the frames of its traceback.
        frames = [stack_frame for stack_frame, _ in traceback.walk_stack(sys._getframe())]
        if reason in ("start", "end"):
            frames = [stack_frame for stack_frame, _ in traceback.walk_tb(getattr(sys, "last_traceback", None))][::-1]
        frame = next(
            (stack_frame for stack_frame in frames if file_kinds[stack_frame.f_code.co_filename] == USER_CODE), None
        )
        unmatched_target = self._target_text if reason == "end" and self._matches_target else None
        self.stop = DebuggerStop(reason, self._recorder.step, op, hit, frame, unmatched_target)
        self.clear_stop_conditions()
        vars(self).pop("run", None)
        try:
            self._on_stop(self)
        finally:
            # Release the frame, which references the program's tensors.
            self.stop = DebuggerStop(reason, self._recorder.step)

    @cached_property
    def run(self) -> Run:
        """The run, flushed and opened at the current stop."""
        writer = self._recorder.writer
        self._recorder.call_locked_with_error_handling(self._recorder.capture.wait_for_scans)
        self._recorder.call_locked_with_error_handling(writer.write_buffered_steps)
        self._recorder.call_locked_with_error_handling(writer.flush)
        return open_run(writer.stream_directory.parents[1])

    def _get_rank(self) -> int:
        writer = self._recorder.writer
        return next(iter(self.run.get_stream_ranks([writer.stream_directory])), writer.rank)

    def get_operator(self, operator_id: int | None = None) -> Op:
        """Return the operator `operator_id`, by default the one at which the program is stopped."""
        operator_id = self.stop.op if operator_id is None else operator_id
        if operator_id is None:
            raise UsageError("the program is not stopped at an operator: pass an operator id, or use `next`")
        return self.run.op(operator_id, self._get_rank())

    def _group_annotations_by_name(self) -> dict[str, list[dict[str, Any]]]:
        annotations_by_name: dict[str, list[dict[str, Any]]] = {}
        for annotation in self.run.read_table("marks", rank=self._get_rank()).to_pylist():
            if annotation["role"] in NAME_ROLES:
                annotations_by_name.setdefault(
                    annotation["name"] + ".grad" * (annotation["role"] == "gradient"), []
                ).append(annotation)
        return annotations_by_name

    def _map_operand_names_to_value_ids(self, op: Op) -> dict[str, int]:
        """Map the names of the tensors of `op` (`in0`, `out`, argument names) to value ids."""
        value_ids = {name: op.input_ids[slot] for slot, name in op.get_input_names().items() if "[" not in name}
        for side, ids in (("in", op.input_ids), ("out", op.output_ids)):
            value_ids |= dict(zip([side], ids, strict=False)) | {
                f"{side}{slot}": value_id for slot, value_id in enumerate(ids)
            }
        return value_ids

    def list_tensor_names(self) -> list[str]:
        return [
            *(self._map_operand_names_to_value_ids(self.get_operator()) if self.stop.op is not None else ()),
            *self._group_annotations_by_name(),
        ]

    def get_tensor(self, name: str, previous: bool = False) -> Tensor:
        """Return the tensor `name`, or with `previous` its value in the previous step.

        `name` is `out`, `in1` or an argument name, optionally prefixed with `OPERATOR_ID:`, or the name of a weight.
        """
        rank, annotations_by_name = self._get_rank(), self._group_annotations_by_name()
        operator_id, _, local_name = name.partition(":") if re.match("[0-9]+:", name) else ("", "", name)
        op = (
            self.get_operator(int(operator_id) if operator_id else None)
            if operator_id or self.stop.op is not None
            else None
        )
        if op and local_name in self._map_operand_names_to_value_ids(op):
            if previous:
                previous_ids = [
                    row["id"]
                    for row in find_operator_calls_across_steps(self.run, op).to_pylist()
                    if row["step"] == op.step - 1
                ]
                if not previous_ids or local_name not in self._map_operand_names_to_value_ids(
                    op := self.get_operator(previous_ids[0])
                ):
                    raise RunError("the previous step of the run has no matching operator")
            return self.run.tensor(self._map_operand_names_to_value_ids(op)[local_name], rank)
        if name not in annotations_by_name:
            raise UsageError(f"there is no tensor {name!r} here.{format_suggestions(name, self.list_tensor_names())}")
        annotations = annotations_by_name[name]
        if previous:  # Use the last value that differs from the current one, or else the same value in an earlier step.
            stats = [self.run.tensor(annotation["value"], rank).stats for annotation in annotations]
            differing_annotations = [
                annotation for annotation, statistics in zip(annotations, stats, strict=True) if statistics != stats[-1]
            ]
            annotations = differing_annotations or [
                annotation for annotation in annotations if annotation["step"] < self.stop.step
            ]
        if not annotations:
            raise RunError(f"the run contains no earlier value of {name}")
        return self.run.tensor(annotations[-1]["value"], rank)

    def read_elements(self, expression: str, previous: bool = False) -> tuple[Tensor, np.ndarray]:
        """Return the tensor and the elements for `expression`, a tensor name with an optional slice such as `out[0,
        :4]`.
        """
        slice_match = (
            re.fullmatch(r"(.+?)\s*\[([^\[\]]*)\]", expression)
            if expression not in self._group_annotations_by_name()
            else None
        )
        tensor = self.get_tensor(slice_match[1] if slice_match else expression or "out", previous)
        try:
            return tensor, np.asarray(
                tensor.numpy()[_parse_numpy_index_expression(slice_match[2]) if slice_match else ...]
            )
        except (IndexError, ValueError) as error:
            raise UsageError(f"{error}: its shape is {list(tensor.shape)}") from error

    @property
    def rules(self) -> list[ParsedRule]:
        return self._watcher.engine.rules

    @property
    def hits(self) -> list[Hit]:
        return [hit for _, hit in self._watcher.engine.hits]

    def add_rule(self, text: str) -> None:
        self._watcher.engine.set_rules([*self.rules, *parse_rules(text)])

    def remove_rule(self, rule_number: int) -> None:
        """Remove the watchpoint `rule_number`, which is 1-based."""
        if not 1 <= rule_number <= len(self.rules):
            count = len(self.rules)
            raise UsageError(
                f"there is no watchpoint {rule_number}: there {pluralize_noun(count, 'is', 'are')} {count}"
            )
        self._watcher.engine.set_rules(rule for index, rule in enumerate(self.rules, 1) if index != rule_number)

    def apply_rules_to_recorded_steps(self) -> WatchResult:
        """Apply the current rules to the steps that the run still contains."""
        if not self.rules:
            raise UsageError("there is no watchpoint")
        return watch(self.run, *self.rules)
