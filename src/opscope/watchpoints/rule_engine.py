"""Evaluate watchpoint rules on tensors, and aggregate repeated hits."""

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

from opscope.operators.canonical_names import BACKWARD_SEED_TYPE, get_canonical_name
from opscope.store.coded_user_notes import Note, NoteCode
from opscope.store.hit_and_summary_events import Hit
from opscope.text.plurals_and_suggestions import format_count, format_suggestions, parse_word_set
from opscope.watchpoints.rule_keywords_and_types import PREVIOUS_VALUE_MEASURES, ParsedRule, RuleScope
from opscope.watchpoints.tensor_measures import (
    ElementsUnavailableError,
    MeasuredTensor,
    OperatorLocation,
    TensorHistory,
    TensorObservation,
)

COMPARISON_OPERATORS = {
    ">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le, "==": operator.eq, "!=": operator.ne,
}  # fmt: skip
_ACTIVATION_OPS = parse_word_set(
    """relu relu6 leaky_relu leakyrelu prelu _prelu_kernel elu selu celu gelu fastgelu quickgelu silu swish mish sigmoid
    hardsigmoid hardswish hardtanh tanh softplus softmax _softmax _safe_softmax log_softmax _log_softmax"""
)
_NON_COMPUTING_KINDS = ("view", "allocate", "read")
COOLDOWN_STEPS, _ESCALATION_FACTOR = 100, 100
_MAX_DISTINCT_HITS, _MAX_HISTORIES = 10_000, 1 << 17

ObservationLoader = Callable[[], Sequence[TensorObservation | None]]
TensorListener = Callable[[MeasuredTensor, Hashable], None]
"""Takes a tensor, and a key that distinguishes it from the other tensors of its step."""
_TensorHandlers = tuple[list[ParsedRule], list[TensorListener]]


class RuleEngineResult(NamedTuple):
    """The results of an engine, with rules given by index so that it can be sent to another process."""

    hits: list[tuple[int, Hit]]
    rule_states: list[tuple[int, int, bool, bool]]
    """For each rule: the checked and unchecked tensor counts, whether it measured anything, and whether it is still
    active.
    """
    failures: list[str]
    module_paths: set[str]


class RuleEngine:
    """Evaluates `rules` on the tensors of one rank, and collects their hits."""

    def __init__(self, rules: Iterable[ParsedRule], rank: int = 0) -> None:
        self.rules, self._rank = list(rules), rank
        self.listeners: list[tuple[RuleScope, TensorListener]] = []
        self.hits: list[tuple[ParsedRule, Hit]] = []
        self._aggregated_hits: dict[tuple[ParsedRule, Hashable], Hit] = {}
        self._measurable_rules: set[ParsedRule] = set()
        self.checked_counts: Counter[ParsedRule] = Counter()
        self.unchecked_counts: Counter[ParsedRule] = Counter()
        self._failures: list[str] = []
        self._module_paths: set[str] = set()
        self._histories: defaultdict[Hashable, TensorHistory] = defaultdict(TensorHistory)
        self._last_value_ids: dict[tuple[str, str], int | None] = {}
        self._step, self._occurrences = -1, Counter[OperatorLocation]()
        self._handler_cache: dict[Hashable, _TensorHandlers] = {}
        self._operator_handler_cache: dict[OperatorLocation, list[tuple[str, _TensorHandlers]]] = {}

    def set_rules(self, rules: Iterable[ParsedRule]) -> None:
        self.rules = list(rules)
        self._handler_cache.clear()
        self._operator_handler_cache.clear()

    def _select_matching_rules_and_listeners(
        self, roles: tuple[str | None, ...], location: OperatorLocation, name: str | None
    ) -> _TensorHandlers:
        """Return the rules and listeners whose scope matches. A scope without roles matches if `roles` contains
        None.
        """
        key = roles, location, name
        if key not in self._handler_cache:
            path, nodes = name or location.module, location.fused or ([location.node] if location.node else [])
            self._module_paths.update([path] if path else [])

            def matches_scope(scope: RuleScope) -> bool:
                has_role = any(role in roles for role in scope.roles or [None])
                return has_role and scope.matches_location(path, location.type, nodes, location.phase)

            rules = [rule for rule in self.rules if not isinstance(rule.condition, str) and matches_scope(rule.scope)]
            self._handler_cache[key] = rules, [listener for scope, listener in self.listeners if matches_scope(scope)]
        return self._handler_cache[key]

    def _get_operator_rules_and_listeners(self, location: OperatorLocation) -> list[tuple[str, _TensorHandlers]]:
        """Return the matching rules and listeners for the inputs, the outputs and the loss of the operator at
        `location`.
        """
        if location not in self._operator_handler_cache:
            is_activation = location.phase == "forward" and get_canonical_name(location.type or "") in _ACTIVATION_OPS
            roles_by_side: dict[str, Any] = {
                "input": ("input",),
                "output": (None, "output", *["activation"] * is_activation),
            }
            roles_by_side |= {"loss": ("loss",)} if location.type == BACKWARD_SEED_TYPE else {}
            handlers = (
                (side, self._select_matching_rules_and_listeners(roles, location, None))
                for side, roles in roles_by_side.items()
            )
            self._operator_handler_cache[location] = [
                entry for entry in handlers if any(entry[1]) and location.kind not in _NON_COMPUTING_KINDS
            ]
        return self._operator_handler_cache[location]

    def get_operator_rules(self, location: OperatorLocation) -> list[ParsedRule]:
        return [rule for _, (rules, _) in self._get_operator_rules_and_listeners(location) for rule in rules]

    def get_named_tensor_rules(self, role: str, name: str) -> list[ParsedRule]:
        return self._select_matching_rules_and_listeners(
            (role, *["initial"] * (role == "parameter")), _derive_module_location_from_weight(name), name
        )[0]

    def evaluate_rules_on_operator(
        self,
        location: OperatorLocation,
        operator_id: int,
        step: int,
        load_inputs: ObservationLoader,
        load_outputs: ObservationLoader,
    ) -> list[tuple[ParsedRule, Hit]]:
        """Evaluate the matching rules on an operator's tensors, and return each hit with its rule."""
        handlers_by_side = self._get_operator_rules_and_listeners(location)
        if not handlers_by_side:
            return []
        if step != self._step:
            self._step = step
            self._occurrences.clear()
        self._occurrences[location] += 1
        load_inputs, hits = cache(load_inputs), []

        def is_non_finite_origin() -> bool:
            return location.kind not in ("fill", "load") and not any(
                input_observation and input_observation.stats.nan + input_observation.stats.inf
                for input_observation in load_inputs()
            )

        for side, handlers in handlers_by_side:
            for slot, observation in enumerate((load_outputs if side == "output" else load_inputs)()):
                if observation and (side != "loss" or math.prod(observation.shape) == 1):
                    key = location, self._occurrences[location], side, slot
                    is_origin = is_non_finite_origin if side == "output" else bool
                    hits += self._evaluate_rules_on_tensor(
                        MeasuredTensor(
                            observation,
                            side,
                            None,
                            location,
                            step,
                            operator_id,
                            self._get_or_create_tensor_history(key),
                            is_origin,
                        ),
                        key,
                        *handlers,
                    )
        return hits

    def mark_prefiltered_tensors_checked(self, location: OperatorLocation, input_count: int, output_count: int) -> None:
        """Count tensors of the operators at `location` as checked. They are known to be measurable and to cause no
        hit.
        """
        for side, (rules, _) in self._get_operator_rules_and_listeners(location):
            if count := output_count if side == "output" else input_count:
                self.checked_counts.update(dict.fromkeys(rules, count))
                self._measurable_rules.update(rules)

    def check_watchpoints_on_named_tensor(
        self,
        role: str,
        name: str,
        load_observation: Callable[[], TensorObservation | None],
        value_id: int | None,
        step: int,
        ended_by: str | None,
        location: OperatorLocation | None = None,
        include_default_rules: bool = False,
    ) -> list[tuple[ParsedRule, Hit]]:
        """Evaluate the rules on a weight, a gradient or the loss: at its first occurrence, and after each step that
        could change it.

        Rules that specify no role are evaluated only with `include_default_rules`.
        """
        key = role, name
        is_first, is_same = (
            key not in self._last_value_ids,
            value_id is not None and self._last_value_ids.get(key) == value_id,
        )
        if not is_first and (ended_by is None or (is_same and ended_by in ("model", "skipped"))):
            return []
        self._last_value_ids[key] = value_id
        if role == "gradient" and ended_by == "skipped":  # A GradScaler is calibrating its loss scale.
            return []
        location = location or _derive_module_location_from_weight(name)
        roles = (
            role,
            *["initial"] * (is_first and role == "parameter" and ended_by is None),
            *[None] * include_default_rules,
        )
        handlers = self._select_matching_rules_and_listeners(roles, location, None if role == "loss" else name)
        if not any(handlers) or not (observation := load_observation()):
            return []
        return self._evaluate_rules_on_tensor(
            MeasuredTensor(observation, role, name, location, step, None, self._get_or_create_tensor_history(key)),
            key,
            *handlers,
        )

    def _get_or_create_tensor_history(self, key: Hashable) -> TensorHistory:
        return (
            self._histories[key] if key in self._histories or len(self._histories) < _MAX_HISTORIES else TensorHistory()
        )

    def _evaluate_rules_on_tensor(
        self, tensor: MeasuredTensor, key: Hashable, rules: list[ParsedRule], listeners: list[TensorListener]
    ) -> list[tuple[ParsedRule, Hit]]:
        hits = []
        for rule in rules:
            try:
                measurements = self._evaluate_rule(rule, tensor)
            except ElementsUnavailableError:
                self.unchecked_counts[rule] += 1
                continue
            self.checked_counts[rule] += 1
            if measurements is not None:
                hits.append(
                    (
                        rule,
                        self.deduplicate_hit_by_location(
                            rule, _create_tensor_hit(rule, tensor, measurements, self._rank)
                        ),
                    )
                )
        for listener in listeners:
            listener(tensor, key)
        tensor.update_tensor_rms_history(any(rule.measures & PREVIOUS_VALUE_MEASURES for rule in rules))
        return hits

    def _evaluate_rule(self, rule: ParsedRule, tensor: MeasuredTensor) -> dict[str, float] | None:
        """Return the values that the rule's comparisons measured if `rule` hits on `tensor`, or None."""
        if callable(rule.condition):
            try:
                return {} if rule.condition(tensor) else None
            except ElementsUnavailableError:
                raise
            except Exception as error:
                self._failures.append(f"The rule `{rule}` raised {error!r}, and was disabled.")
                self.set_rules(other_rule for other_rule in self.rules if other_rule is not rule)
                return None
        assert isinstance(rule.condition, tuple)
        measurements: dict[str, float] = {}

        def evaluate_comparison(comparison: Any) -> bool:
            if comparison.label not in measurements:
                value = getattr(tensor, comparison.measure)
                measurements[comparison.label] = value(*comparison.arguments) if comparison.arguments else value
            if math.isnan(measurements[comparison.label]):
                return False
            self._measurable_rules.add(rule)
            return bool(COMPARISON_OPERATORS[comparison.relation](measurements[comparison.label], comparison.threshold))

        # Every alternative is measured, so that a hit reports them all.
        return (
            measurements
            if True in [all(map(evaluate_comparison, comparisons)) for comparisons in rule.condition]
            else None
        )

    def deduplicate_hit_by_location(self, rule: ParsedRule, hit: Hit) -> Hit:
        """Count `hit` toward an earlier hit at the same location, and return that one.

        `hit` starts a new entry if its location is new, after `COOLDOWN_STEPS` without a hit, or if it is far more
        severe.
        """
        location_key = hit.rank, hit.role, hit.name, hit.type, hit.node, hit.module, hit.phase, hit.file, hit.line
        has_capacity = len(self.hits) < _MAX_DISTINCT_HITS
        key = (rule, location_key) if has_capacity or (rule, location_key) in self._aggregated_hits else (rule, None)
        first_hit = self._aggregated_hits.get(key)
        if first_hit is None or (
            has_capacity
            and (hit.step - first_hit.last_step >= COOLDOWN_STEPS or _has_hit_severity_escalated(hit, first_hit))
        ):
            first_hit = self._aggregated_hits[key] = hit
            hit.number = len(self.hits)
            self.hits.append((rule, hit))
        first_hit.count += first_hit is not hit
        first_hit.last_step = hit.step
        return first_hit

    def export_picklable_engine_result(self, rules: Sequence[ParsedRule]) -> "RuleEngineResult":
        """Return a picklable result. `rules` are the rules that the engine was created with."""
        return RuleEngineResult(
            [(rules.index(rule), hit) for rule, hit in self.hits],
            [
                (
                    self.checked_counts[rule],
                    self.unchecked_counts[rule],
                    rule in self._measurable_rules,
                    rule in self.rules,
                )
                for rule in rules
            ],
            self._failures,
            self._module_paths,
        )

    def merge_results(self, result: "RuleEngineResult", rules: Sequence[ParsedRule]) -> None:
        """Add the `result` of an engine that evaluated the same `rules` on another rank."""
        for rule_index, hit in result.hits:
            key = rules[rule_index], None
            if len(self.hits) >= _MAX_DISTINCT_HITS and self._aggregated_hits.setdefault(key, hit) is not hit:
                self._aggregated_hits[key].count += hit.count
                self._aggregated_hits[key].last_step = max(self._aggregated_hits[key].last_step, hit.last_step)
            else:
                hit.number = len(self.hits)
                self.hits.append((rules[rule_index], hit))
        for rule, (checked_count, unchecked_count, is_measurable, is_active) in zip(
            rules, result.rule_states, strict=True
        ):
            self.checked_counts[rule] += checked_count
            self.unchecked_counts[rule] += unchecked_count
            self._measurable_rules.update([rule] * is_measurable)
            self.set_rules(other_rule for other_rule in self.rules if is_active or other_rule is not rule)
        self._failures += [failure for failure in result.failures if failure not in self._failures]
        self._module_paths |= result.module_paths

    def describe_unapplied_rules(self, rules: Iterable[ParsedRule]) -> list[Note]:
        """Return a note for each of `rules` that failed, matched no tensor or could not be evaluated on every
        tensor.
        """
        notes = [Note(failure, NoteCode.UNAPPLIED_RULE) for failure in self._failures]
        for rule in (rule for rule in rules if rule in self.rules and not isinstance(rule.condition, str)):
            if count := self.unchecked_counts[rule]:
                text = (
                    f"The rule `{rule}` needs the elements of {format_count(count, 'tensor')} for which only "
                    f"statistics are available."
                )
                notes.append(Note(text, NoteCode.UNAPPLIED_RULE))
            elif not self.checked_counts[rule]:
                unknown_modules = [pattern for pattern in rule.scope.modules if pattern not in self._module_paths]
                suggestion = (
                    format_suggestions(unknown_modules[0], self._module_paths, cutoff=0.3) if unknown_modules else ""
                )
                notes.append(
                    Note(f"The rule `{rule}` matched no tensor.{suggestion}", NoteCode.UNMATCHED_RULE, str(rule))
                )
            elif rule.measures and rule not in self._measurable_rules:
                text = f"The rule `{rule}` had nothing to measure: it needs more steps, or finite elements."
                notes.append(Note(text, NoteCode.UNAPPLIED_RULE))
        return notes


def _derive_module_location_from_weight(weight_name: str) -> OperatorLocation:
    return OperatorLocation(module=weight_name.partition(":")[0].rpartition(".")[0])


def _has_hit_severity_escalated(hit: Hit, first_hit: Hit) -> bool:
    """Return whether `hit` is in a later step and has a measurement over `_ESCALATION_FACTOR` times that of
    `first_hit`.
    """
    value_pairs = ((value, first_hit.measured.get(label, 0)) for label, value in hit.measured.items())
    return hit.step > first_hit.step and any(0 < _ESCALATION_FACTOR * abs(old) < abs(new) for new, old in value_pairs)


def create_watchpoint_hit(
    location: OperatorLocation, rule: ParsedRule, role: str, step: int, rank: int, operator_id: int | None
) -> Hit:
    location_fields = {name: value for name, value in location._asdict().items() if name not in ("kind", "fused")}
    return Hit(rule.text, role, step, rank, operator_id, last_step=step, **location_fields)


def _create_tensor_hit(rule: ParsedRule, tensor: MeasuredTensor, measurements: dict[str, float], rank: int) -> Hit:
    hit = create_watchpoint_hit(tensor.where, rule, tensor.role, tensor.step, rank, tensor.op)
    hit.tensor, hit.name = tensor.id, tensor.name
    hit.measured = {label: value for label, value in measurements.items() if not math.isnan(value)}
    return hit
