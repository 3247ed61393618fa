"""Select steps and operators according to the options, and report the filters that never matched."""

import re
from collections.abc import Callable
from typing import Protocol

from opscope.recording.options import RecordingOptions
from opscope.store.coded_user_notes import Note, NoteCode
from opscope.store.schema import GraphNodeRow
from opscope.text.plurals_and_suggestions import format_suggestions

_MAX_CACHED_RESULTS = 1 << 16


class OperatorFilter(Protocol):
    """An additional filter on the operator names that a higher layer assigns."""

    def matches_operator(
        self, operator_id: int, type_name: str, node: GraphNodeRow, model: str | None, module: str | None, phase: str
    ) -> bool: ...
    def matches_weight(self, name: str) -> bool: ...
    def describe_unmatched_filters(self) -> list[Note]: ...


def _make_unmatched_filter_note(filter_text: str, suffix: str) -> Note:
    return Note(f"The filter {filter_text} matched nothing{suffix}", NoteCode.UNMATCHED_FILTER, filter_text)


class _CachedNameFilter:
    """The predicate of one option, with its results cached by name."""

    def __init__(self, option: str, pattern: str, predicate: Callable[[str], object]) -> None:
        self.option, self.pattern, self._predicate = option, pattern, predicate
        self.cached_results: dict[str | None, bool] = {None: False}
        self.has_matched = False

    def matches_name(self, name: str | None) -> bool:
        is_match = self.cached_results.get(name)
        if is_match is None:
            is_match = bool(self._predicate(name or ""))
            self.has_matched |= is_match
            if len(self.cached_results) < _MAX_CACHED_RESULTS:
                self.cached_results[name] = is_match
        return is_match


def _make_type_filter(pattern: str) -> _CachedNameFilter:
    # `relu` must match `aten.relu_`, and `add` must not match `aten.addmm`.
    return _CachedNameFilter("type", pattern, re.compile(rf"(?:.+\.)?(?:{pattern})_?", re.IGNORECASE).fullmatch)


class OperatorSelection:
    def __init__(self, options: RecordingOptions) -> None:
        self._options = options
        self.is_enabled = not (options.paused or options.light)
        self.triggered_steps = range(0)
        """The steps that a hit has triggered, which are recorded even while `is_enabled` is False."""
        self._type_filters = [_make_type_filter(pattern) for pattern in options.type or ()]
        self._name_filter, self._module_filter = (
            None if pattern is None else _CachedNameFilter(option, pattern, re.compile(pattern).search)
            for option, pattern in (("name", options.name), ("module", options.module))
        )
        self._phase_filter = options.phase and _CachedNameFilter(
            "phase", ",".join(options.phase), options.phase.__contains__
        )
        self.has_operator_filters = bool(
            self._type_filters or self._name_filter or self._module_filter or self._phase_filter or options.ids
        )
        self._excludes_all_operators = options.only_watched and not self.has_operator_filters
        self.has_operator_filters |= options.only_watched
        self._extra_filter: OperatorFilter | None = None

    def set_additional_operator_filter(self, operator_filter: OperatorFilter) -> None:
        self._extra_filter, self.has_operator_filters, self._excludes_all_operators = operator_filter, True, False

    def is_weight_matched_by_filter(self, weight_name: str) -> bool:
        """Return whether a filter matches `weight_name`. That weight is then recorded even if no recorded operator
        reads it.
        """
        return self._extra_filter is not None and self._extra_filter.matches_weight(weight_name)

    def includes_step(self, step: int) -> bool:
        steps, every = self._options.steps, self._options.every
        if not self.is_enabled:
            return step in self.triggered_steps
        return (steps is None or step in steps) and (every is None or step % every == 0)

    def includes_operator(
        self,
        operator_id: int,
        type_name: str,
        node: GraphNodeRow,
        module: str | None,
        phase: str,
        model: str | None = None,
    ) -> bool:
        # No short-circuit evaluation: every filter must test every operator to know whether it ever matched.
        matches = [
            not self._type_filters
            or True in [type_filter.matches_name(type_name) for type_filter in self._type_filters],
            not self._name_filter
            or True in [self._name_filter.matches_name(name) for name in node.fused or (node.name,)],
            not self._module_filter or self._module_filter.matches_name(module),
            not self._phase_filter or self._phase_filter.matches_name(phase),
            self._options.ids is None or operator_id in self._options.ids,
            self._extra_filter is None
            or self._extra_filter.matches_operator(operator_id, type_name, node, model, module, phase),
        ]
        return all(matches) and not self._excludes_all_operators

    def describe_unmatched_filters(self, step_count: int, executed_count: int, recorded_count: int) -> list[Note]:
        """Return a note for each filter that selected nothing, given the numbers of steps and of executed and recorded
        operators.
        """
        options = self._options
        if (
            self.is_enabled
            and options.steps
            and not executed_count
            and not any(map(self.includes_step, range(step_count)))
        ):
            every_clause = f" with every={options.every}" if options.every else ""
            hint = f": the last step was {max(step_count - 1, 0)}."
            return [_make_unmatched_filter_note(f"steps={options.steps}{every_clause}", hint)]
        if not executed_count:
            return []
        notes = [
            _make_unmatched_filter_note(
                f"{name_filter.option}={name_filter.pattern!r}",
                "."
                + (
                    format_suggestions(name_filter.pattern, filter(None, name_filter.cached_results), cutoff=0)
                    or f" No operator has a {name_filter.option}."
                ),
            )
            for name_filter in (*self._type_filters, self._name_filter, self._module_filter, self._phase_filter)
            if name_filter and not name_filter.has_matched
        ]
        notes += self._extra_filter.describe_unmatched_filters() if self._extra_filter else []
        if options.ids and min(interval.start for interval in options.ids.ranges) >= executed_count:
            notes.append(_make_unmatched_filter_note(f"ids={options.ids}", f": the last id was {executed_count - 1}."))
        return notes or (
            []
            if recorded_count or self._excludes_all_operators
            else [Note("Each filter matched some operator, but none matched them all.", NoteCode.UNMATCHED_FILTER)]
        )
