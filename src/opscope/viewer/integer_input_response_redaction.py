"""Remove data that could disclose integer inputs, such as token ids, from the API responses in an HTML report.

An unknown key is redacted as free text or as a statistic, so a new key discloses nothing.
"""

from typing import Any

from opscope.report.integer_input_redaction import (
    TextRedactor,
    redact_argument_integers,
    redact_source_integer_literals,
    round_to_one_significant_digit,
    round_to_power_of_ten,
)
from opscope.text.plurals_and_suggestions import parse_word_set
from opscope.viewer.api.serializers import JsonObject, tokenize_python_source_line

_STRUCTURAL_KEYS = parse_word_set(
    """id rank ranks step steps op ops culprit flawed previous next forward unlisted skipped layer more edges key
    version type name module file line place overload kernel fused side role dtype shape device replay
    nan pos_inf neg_inf"""
)
_NESTING_KEYS = ("op", "culprit")
_NON_FINITE_COUNTS = ("nan", "pos_inf", "neg_inf")


def _has_float_dtype(tensor: JsonObject) -> bool:
    return "float" in tensor["dtype"] or "complex" in tensor["dtype"]


def _round_min_max_to_power_of_ten(name: str, value: float | None) -> float | None:
    """Return a power of ten that bounds the statistic `name`. Only the extremes are kept."""
    return None if value is None or name not in ("min", "max") else round_to_power_of_ten(value, name == "max")


class ResponseRedactor:
    def __init__(self, text_redactor: TextRedactor) -> None:
        self._text_redactor, self._redacts_floats = text_redactor, text_redactor.redacts_floats

    def _redact_statistics(self, tensor: JsonObject) -> JsonObject:
        statistics: JsonObject = tensor["stats"]
        counts = {name: statistics[name] for name in _NON_FINITE_COUNTS}
        if not _has_float_dtype(tensor):
            return counts | {"is_withheld": True}
        if not self._redacts_floats or tensor["role"] == "parameter":
            return statistics
        return (
            counts
            | {"is_bound": True}
            | {name: _round_min_max_to_power_of_ten(name, statistics[name]) for name in ("min", "max")}
        )

    def _redact_field(self, parent: JsonObject, key: str) -> Any:
        value = parent[key]
        if value is None or (key in _STRUCTURAL_KEYS and not (key in _NESTING_KEYS and isinstance(value, dict))):
            return value
        if key == "stats":
            return self._redact_statistics(parent)
        if key == "title" and "dtype" in parent:  # The name or the index of an input.
            return value
        if key == "source":
            return tokenize_python_source_line(redact_source_integer_literals("".join(text for _, text in value)))
        if key == "arguments":
            return [[name, redact_argument_integers(name, text)] for name, text in value]
        if key == "error" and isinstance(value, float):
            return round_to_one_significant_digit(value) if self._redacts_floats else value
        return self.redact_json_recursively(value)

    def redact_json_recursively(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._redact_field(value, key) for key in value}
        if isinstance(value, list | tuple):
            return list(map(self.redact_json_recursively, value))
        if isinstance(value, str):
            return self._text_redactor.redact_numbers_in_text(value)
        if value is None or isinstance(value, bool) or not self._redacts_floats:
            return value
        return round_to_power_of_ten(value, upwards=value > 0)

    def redact_verdict(self, verdict: JsonObject) -> JsonObject:
        # Drop `result`: it contains hashes and elements, and the page never reads it.
        redacted: JsonObject = self.redact_json_recursively(
            {key: value for key, value in verdict.items() if key != "result"}
        )
        return redacted | {"rows": [*redacted["rows"], ["Redacted", self._text_redactor.notice]]}

    def redact_statistics_history(self, history: JsonObject, output: JsonObject | None) -> JsonObject:
        """`history` has a column for each statistic of the operator's first `output`, with a row for each step."""
        if not self._redacts_floats:
            return history
        is_float = output is not None and _has_float_dtype(output)
        return {
            name: column
            if name in _STRUCTURAL_KEYS
            else [_round_min_max_to_power_of_ten(name, value) if is_float else None for value in column]
            for name, column in history.items()
        }
