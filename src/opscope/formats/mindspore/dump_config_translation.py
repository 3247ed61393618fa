"""Translate a MindSpore dump config into recording options and export options."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opscope.errors import UsageError
from opscope.formats.exporter.export_options import (
    HASH_CATEGORIES,
    TranslatedDumpSettings,
    parse_net_name,
    parse_statistic_categories,
)
from opscope.formats.exporter.operator_aliases import AliasFilter, FilterPattern, compile_ecmascript_regex
from opscope.recording.options import IntegerRanges, make_choice_parser, parse_boolean, parse_options
from opscope.text.plurals_and_suggestions import format_suggestions

DUMP_CONFIG_VARIABLE = "MINDSPORE_DUMP_CONFIG"
MISSING_PATH_MESSAGE = "the dump config has no path. Add one, set MS_DIAGNOSTIC_DATA_PATH, or pass --export-to DIR."

_COMMON_SECTION, _E2E_SECTION = "common_dump_settings", "e2e_dump_settings"
_CONTENT_BY_SAVED_DATA = {"tensor": "tensors", "statistic": "statistics", "full": "both"}
_DEFAULT_CATEGORIES = ("max", "min", "l2norm")
_OVERFLOW_MODE, _EXCEPTION_MODE = 3, 4


def _parse_non_negative_integer(value: Any) -> int:
    if isinstance(value, bool) or not re.fullmatch(r"\s*[0-9]{1,18}(\.0*)?\s*", str(value)):
        raise ValueError("expected a non-negative integer")
    return int(str(value).partition(".")[0])


def _make_bounded_integer_parser(maximum: int) -> Callable[[Any], int]:
    def parse_bounded_integer(value: Any) -> int:
        if _parse_non_negative_integer(value) > maximum:
            raise ValueError(f"expected an integer from 0 to {maximum}")
        return _parse_non_negative_integer(value)

    return parse_bounded_integer


def _validate_and_strip_string(value: Any) -> str:
    if not isinstance(value, str) or "\0" in value:
        raise ValueError("expected a quoted string")
    return value.strip()


def _make_list_parser(parse_item: Callable[[Any], Any]) -> Callable[[Any], list[Any]]:
    """Return a parser that applies `parse_item` to each element of a list, or to a single value."""
    return lambda value: list(map(parse_item, value if isinstance(value, list) else [value]))


def _parse_iteration_ranges_setting(value: Any) -> list[str] | None:
    """Split the `iteration` setting into numbers and ranges. Return None for "all"."""
    text = "|".join(map(str, value)) if isinstance(value, list) else str(value)
    if text.strip().lower() == "all":
        return None
    items = [item for item in re.split(r"[\s|,]+", re.sub(r"\s?-\s?", "-", " ".join(text.split()))) if item]
    if not items or not all(re.fullmatch(r"[0-9-]{1,40}", item) for item in items):
        raise ValueError('expected "all", or numbers and ranges such as "0|5-8"')
    return items


def _parse_kernel_pattern(entry: Any) -> FilterPattern:
    """Parse one entry of `kernels`: `name-regex(...)`, an exact full name, or a substring of the operator type."""
    text = re.sub(r'[ "]', "", _validate_and_strip_string(entry))
    if regex := re.fullmatch(r"name-regex\((.*)\)", text, re.S):
        try:
            return FilterPattern(text, compile_ecmascript_regex(regex[1]).fullmatch)
        except re.error as error:
            raise ValueError(f"{text} is not a valid regular expression: {error}") from error
    if "/" in text or "-op" in text:
        return FilterPattern(text, text.__eq__)
    return FilterPattern(text, lambda name: text.lower() in name.rpartition("/")[2].rsplit("-", 1)[0].lower())


_PARSERS_BY_SECTION: dict[str, dict[str, Callable[[Any], Any]]] = {
    _COMMON_SECTION: {
        "dump_mode": _make_bounded_integer_parser(2),
        "path": _validate_and_strip_string,
        "net_name": lambda value: parse_net_name(_validate_and_strip_string(value)),
        "iteration": _parse_iteration_ranges_setting,
        "initial_iteration": _parse_non_negative_integer,
        "input_output": _make_bounded_integer_parser(2),
        "kernels": _make_list_parser(_parse_kernel_pattern),
        "support_device": _make_list_parser(_parse_non_negative_integer),
        "saved_data": make_choice_parser(tuple(_CONTENT_BY_SAVED_DATA)),
        "statistic_category": lambda value: parse_statistic_categories(
            _make_list_parser(_validate_and_strip_string)(value)
        ),
        "op_debug_mode": _make_bounded_integer_parser(4),
        "overflow_number": _parse_non_negative_integer,
        "file_format": make_choice_parser(("npy", "bin")),
    },
    _E2E_SECTION: {
        "enable": parse_boolean,
        "trans_flag": parse_boolean,
        "save_kernel_args": parse_boolean,
        "sample_mode": _make_bounded_integer_parser(1),
        "sample_num": _parse_non_negative_integer,
        "stat_calc_mode": make_choice_parser(("host", "device")),
        "device_stat_precision_mode": make_choice_parser(("high", "low")),
    },
}
_UNSUPPORTED_SETTINGS = {
    ("dump_mode", 2): "set_dump annotations are not detected, so every operator is dumped. Select with dump_mode 1",
    ("file_format", "bin"): "tensors are written as .npy files",
    ("trans_flag", False): "tensors are written in logical order. `opscope export --layout` writes a device layout",
    ("stat_calc_mode", "device"): "statistics are computed on the host",
    ("device_stat_precision_mode", "low"): "statistics are computed in float64",
}


def _normalize_config_key(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def is_mindspore_dump_config(content: Mapping[str, Any]) -> bool:
    return any(_normalize_config_key(key).endswith(("dump_settings", "dump_setting")) for key in content)


def _extract_known_config_section_keys(
    content: Any, known_keys: Sequence[str], section_name: str, notes: list[str]
) -> dict[str, Any]:
    """Return the entries of `content` whose normalized keys are in `known_keys`, and add a note for each other key."""
    if not isinstance(content, dict):
        raise UsageError(f"{section_name} must be a JSON object")
    normalized: dict[str, Any] = {}
    for key, value in content.items():
        name = _normalize_config_key(key)
        if name not in known_keys:
            section_hint = next(
                (f" It belongs in {section}." for section, keys in _PARSERS_BY_SECTION.items() if name in keys), ""
            )
            notes.append(
                f"{key!r} in {section_name} is not a known key, and has no "
                f"effect.{section_hint or format_suggestions(name, known_keys)}"
            )
        elif repr(normalized.setdefault(name, value)) != repr(value):
            raise UsageError(f"{section_name} has {name} twice, with different values")
    return normalized


def _parse_dump_config_sections(content: Mapping[str, Any], source: str, notes: list[str]) -> dict[str, Any]:
    """Return the parsed settings of all sections in one dictionary."""
    sections, settings = _extract_known_config_section_keys(content, list(_PARSERS_BY_SECTION), source, notes), {}
    if _COMMON_SECTION not in sections:
        raise UsageError(f"{source} has no {_COMMON_SECTION}. {' '.join(notes)}".strip())
    for section, section_content in sections.items():
        for key, value in _extract_known_config_section_keys(
            section_content, list(_PARSERS_BY_SECTION[section]), f"{section} of {source}", notes
        ).items():
            try:
                if value is not None:
                    settings[key] = _PARSERS_BY_SECTION[section][key](value)
            except ValueError as error:
                raise UsageError(f"{key} in {source} cannot be {value!r:.200}: {error}") from error
    return settings


def _convert_iterations_to_steps(
    items: list[str], first_iteration: int, source: str, notes: list[str]
) -> IntegerRanges:
    """Return the steps that the iteration `items` select. Step 0 is `first_iteration`."""
    ranges = []
    for item in items:
        match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", item)
        step_range = (
            range(max(int(match[1]) - first_iteration, 0), int(match[2] or match[1]) - first_iteration + 1)
            if match
            else range(0)
        )
        if step_range:
            ranges.append(step_range)
        else:
            notes.append(f"The item {item} of iteration matches nothing: write N or LOW-HIGH, from {first_iteration}.")
    if not ranges:
        raise UsageError(f"iteration in {source} selects no step. {notes[-1]}")
    return IntegerRanges(tuple(ranges))


def _apply_debug_mode_overrides(settings: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    """Return `settings` with the values that MindSpore forces in its `op_debug_mode`."""
    mode = _OVERFLOW_MODE if settings.get("op_debug_mode") in (1, 2) else settings.get("op_debug_mode", 0)
    overrides: dict[str, Any] = {"dump_mode": 0} if mode else {}
    if mode == _OVERFLOW_MODE:
        overrides |= {"input_output": 0}
    elif mode == _EXCEPTION_MODE:
        overrides |= {"iteration": None, "saved_data": "tensor", "sample_mode": 0, "input_output": 1}
    # A value of 0, such as the default input_output, is not an explicit request, so overriding it needs no note.
    overridden_keys = [key for key, value in overrides.items() if settings.get(key) and settings[key] != value]
    notes += [f"{key} is overridden by op_debug_mode {mode}, as in MindSpore." for key in overridden_keys]
    return settings | overrides | {"op_debug_mode": mode}


def translate_dump_config_to_options(
    content: Mapping[str, Any], source: str, environ: Mapping[str, str]
) -> TranslatedDumpSettings:
    """Translate the dump config `content`. Notes and errors refer to it as `source`."""
    notes: list[str] = []
    settings = _apply_debug_mode_overrides(_parse_dump_config_sections(content, source, notes), notes)
    notes += [
        f"{key} {str(value).lower()} is not supported: {reason}."
        for (key, value), reason in _UNSUPPORTED_SETTINGS.items()
        if settings.get(key) == value
    ]
    mode, first_iteration = settings["op_debug_mode"], settings.get("initial_iteration", 0)
    if settings.get("overflow_number") and mode != _OVERFLOW_MODE:
        raise UsageError(f"overflow_number in {source} needs op_debug_mode 3")
    saved_data, categories = (
        settings.get("saved_data", "tensor"),
        settings.get("statistic_category") or _DEFAULT_CATEGORIES,
    )
    needs_elements = saved_data != "statistic" or any(category in HASH_CATEGORIES for category in categories)
    recording_options: dict[str, Any] = {"export": "mindspore", "tensors": needs_elements and mode != _EXCEPTION_MODE}
    diagnostic_path = environ.get("MS_DIAGNOSTIC_DATA_PATH")
    if path := settings.get("path") or (diagnostic_path and f"{diagnostic_path}/debug_dump"):
        recording_options["export_to"] = path
    if settings.get("iteration"):
        recording_options["steps"] = _convert_iterations_to_steps(settings["iteration"], first_iteration, source, notes)
    if mode == _EXCEPTION_MODE:
        recording_options |= parse_options({"watch": "raises then save"})
        notes.append("op_debug_mode 4 detects operator exceptions only in PyTorch.")
    export_options = {
        "content": _CONTENT_BY_SAVED_DATA[saved_data],
        "io": ("both", "inputs", "outputs")[settings.get("input_output", 0)],
        "net_name": settings.get("net_name", "Net"),
        "categories": categories,
        "kernel_args": settings.get("save_kernel_args", False),
        "first_iteration": first_iteration,
        "sample": settings.get("sample_num", 100) if settings.get("sample_mode") else None,
        "devices": settings.get("support_device"),
        "overflows": settings.get("overflow_number", 0) if mode == _OVERFLOW_MODE else None,
        "only_raised": mode == _EXCEPTION_MODE,
        "config": dict(content),
    }
    patterns = [pattern for pattern in settings.get("kernels", ()) if pattern.text]
    filters = [AliasFilter("kernels", "full_name", patterns)] if patterns and settings.get("dump_mode") == 1 else []
    if patterns and not filters:
        notes.append("kernels has no effect, as dump_mode is not 1.")
    return TranslatedDumpSettings(source, recording_options, export_options, filters, notes)
