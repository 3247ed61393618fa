"""The options of a recording. Flags, keywords, config keys and OPSCOPE_* variables come from `RecordingOptions`."""

import json
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from opscope.errors import UsageError
from opscope.store.coded_user_notes import Note, NoteCode
from opscope.text.plurals_and_suggestions import format_suggestions
from opscope.watchpoints.rule_keywords_and_types import PHASES, ParsedRule, RuleAction
from opscope.watchpoints.rule_parser import parse_actions, parse_rules, parse_scope

_MAX_CONFIG_BYTES = 1 << 20
_IGNORED_LEADING_BYTES = b" \t\r\n\0\xef\xbb\xbf\xfe\xff"  # White space and byte-order marks, in UTF-8 or UTF-16.
_DEFAULT_FLIGHT_BYTES = 2 << 30
_UNBOUNDED_STOP = 1 << 62

EXPORT_FORMATS = ("mindspore", "ieb", "ieb-text", "npy", "safetensors", "csv")


@dataclass(frozen=True)
class IntegerRanges:
    """A set of non-negative integers, written like `0,5-8,100-`."""

    ranges: tuple[range, ...]

    def __contains__(self, value: int) -> bool:
        return any(value in interval for interval in self.ranges)

    def reduce_open_ranges_to_start(self) -> "IntegerRanges":
        """Return this set with each open range, such as `100-`, reduced to its start."""
        return IntegerRanges(
            tuple(interval if interval.stop < _UNBOUNDED_STOP else interval[:1] for interval in self.ranges)
        )

    def __str__(self) -> str:
        return ",".join(
            str(interval.start)
            if len(interval) == 1
            else f"{interval.start}-{'' if interval.stop == _UNBOUNDED_STOP else interval[-1]}"
            for interval in self.ranges
        )


def _split_delimited_option_list(value: Any) -> list[str]:
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping):
        value = ",".join(map(str, value))
    items = [item for item in re.split(r"[\s,;]+", re.sub(r"\s*-\s*", "-", str(value))) if item]
    if not items:
        raise ValueError("the list is empty")
    return items


def _parse_integer_ranges(value: Any) -> IntegerRanges:
    if isinstance(value, range) and value and value.step > 0 and value.start >= 0:
        return IntegerRanges((value,) if value.step == 1 else tuple(range(n, n + 1) for n in value))
    ranges = []
    for item in _split_delimited_option_list(value):
        match = re.fullmatch(r"([0-9]{1,18})(-([0-9]{1,18})?)?", item)
        if not match:
            raise ValueError("expected non-negative integers or ranges, such as 0,5-8 or 100-")
        stop = int(match[3]) + 1 if match[3] else _UNBOUNDED_STOP if match[2] else int(match[1]) + 1
        if stop <= int(match[1]):
            raise ValueError(f"the range {item} ends before it starts")
        ranges.append(range(int(match[1]), stop))
    return IntegerRanges(tuple(ranges))


def _parse_positive_integer(value: Any) -> int:
    if not re.fullmatch(r"\s*0*[1-9][0-9]{0,17}\s*", str(value)):
        raise ValueError("expected a positive integer")
    return int(value)


def _parse_byte_size(value: Any) -> int:
    match = re.fullmatch(r"\s*([0-9]{1,18}(?:\.[0-9]+)?)\s*(?:([kmgt])(i)?)?b?\s*", str(value).lower())
    if not match:
        raise ValueError("expected a size such as 500MB, 2GiB or a number of bytes")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def _parse_directory_path(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value):
        raise ValueError("expected a directory path")
    return os.fspath(value)


def parse_boolean(value: Any) -> bool:
    text = str(value).strip().lower()
    if text not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("expected true or false")
    return text in ("1", "true", "yes", "on")


def make_choice_parser(choices: tuple[str, ...]) -> Callable[[Any], str]:
    def parse_choice(value: Any) -> str:
        if str(value).strip().lower() not in choices:
            raise ValueError(f"choose from {', '.join(choices)}")
        return str(value).strip().lower()

    return parse_choice


def _parse_phases(value: Any) -> tuple[str, ...]:
    return tuple(map(make_choice_parser(PHASES), _split_delimited_option_list(value)))


def _join_and_validate_regex(value: Any) -> str:
    parts = value if isinstance(value, list | tuple) else [value]
    pattern = "|".join(str(getattr(part, "pattern", part)) for part in parts)
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"invalid regular expression: {error}") from error
    return pattern


def _parse_type_patterns(value: Any) -> tuple[str, ...]:
    return tuple(map(_join_and_validate_regex, _split_delimited_option_list(value)))


def _validate_rule_scope_syntax(value: Any) -> str:
    parse_scope(str(value))
    return str(value)


def _define_option_dataclass_field(
    parse: Callable[[Any], Any], metavar: str | None, help_text: str, default: Any = None
) -> Any:
    """Return a dataclass field whose metadata holds the option's parser and its command-line help."""
    is_repeatable = parse in (
        _parse_integer_ranges,
        _parse_type_patterns,
        _join_and_validate_regex,
        _parse_phases,
        parse_rules,
    )
    return field(
        default=default, metadata={"parse": parse, "metavar": metavar, "help": help_text, "repeats": is_repeatable}
    )


@dataclass(frozen=True)
class RecordingOptions:
    """The field names are public: they are flags, keywords, `OPSCOPE_*` variables and keys in `stream.json`."""

    out: str | None = _define_option_dataclass_field(_parse_directory_path, "RUN", "The output directory for the run.")
    tensors: bool = _define_option_dataclass_field(
        parse_boolean, None, "Store the tensors as well as their statistics.", False
    )
    weights: bool = _define_option_dataclass_field(
        parse_boolean,
        None,
        "With --tensors, --no-weights keeps only the statistics of weights, their gradients and optimizer state.",
        True,
    )
    check: bool = _define_option_dataclass_field(
        parse_boolean, None, "Rerun each operator in float64 as it runs, for `opscope check`.", False
    )
    steps: IntegerRanges | None = _define_option_dataclass_field(
        _parse_integer_ranges, "LIST", "Record these steps, counted from 0: 0,5-8 or 100-."
    )
    every: int | None = _define_option_dataclass_field(_parse_positive_integer, "N", "Record every Nth step.")
    last: int | None = _define_option_dataclass_field(
        _parse_positive_integer, "N", "Keep only the last N recorded steps."
    )
    type: tuple[str, ...] | None = _define_option_dataclass_field(
        _parse_type_patterns, "LIST", "Record these operator types: addmm,relu or conv.*"
    )
    name: str | None = _define_option_dataclass_field(
        _join_and_validate_regex, "REGEX", "Record operators whose node name matches this regular expression."
    )
    module: str | None = _define_option_dataclass_field(
        _join_and_validate_regex, "REGEX", "Record operators whose module path matches this regular expression."
    )
    ids: IntegerRanges | None = _define_option_dataclass_field(
        _parse_integer_ranges, "LIST", "Record the operators with these execution ids: 120-130."
    )
    phase: tuple[str, ...] | None = _define_option_dataclass_field(
        _parse_phases, "LIST", f"Record these phases: {', '.join(PHASES)}."
    )
    ranks: IntegerRanges | None = _define_option_dataclass_field(
        _parse_integer_ranges, "LIST", "Record on these ranks only: 0,4-7."
    )
    io: str = _define_option_dataclass_field(
        make_choice_parser(("inputs", "outputs", "both")), "SIDE", "Read operators' inputs, outputs or both.", "both"
    )
    max_size: int | None = _define_option_dataclass_field(
        _parse_byte_size, "SIZE", "Size limit per process, such as 2GB. Tensor data is omitted first."
    )
    max_tensor: int | None = _define_option_dataclass_field(
        _parse_byte_size, "SIZE", "Keep only the statistics of tensors larger than this."
    )
    watch: tuple[ParsedRule, ...] | None = _define_option_dataclass_field(
        parse_rules, "RULE", "A watchpoint: 'max > 1e4 in blocks.*', harmful_nan."
    )
    on_hit: tuple[RuleAction, ...] | None = _define_option_dataclass_field(
        parse_actions, "LIST", "Actions on a hit: log, save, raise, pause."
    )
    only_watched: bool = _define_option_dataclass_field(
        parse_boolean, None, "Record only the operators and tensors in a rule's scope.", False
    )
    light: bool = _define_option_dataclass_field(
        parse_boolean, None, "Monitor only the loss, gradients and weights, until a rule hits.", False
    )
    flight: int | None = _define_option_dataclass_field(
        _parse_positive_integer, "N", "Buffer the last N steps in memory; write them on a hit, a crash or SIGUSR1."
    )
    paused: bool = _define_option_dataclass_field(
        parse_boolean, None, "Start with recording paused. SIGUSR2 toggles it.", False
    )
    tensorboard: str | None = _define_option_dataclass_field(
        _parse_directory_path, "DIR", "Write summaries as TensorBoard events to this directory."
    )
    tensorboard_ops: str | None = _define_option_dataclass_field(
        _validate_rule_scope_syntax, "SCOPE", "Also write the statistics of these tensors: 'in blocks.*'."
    )
    export: str | None = _define_option_dataclass_field(
        make_choice_parser((*EXPORT_FORMATS, "none")),
        "FORMAT",
        f"At the end, export the run: {', '.join(EXPORT_FORMATS)}, none.",
    )
    export_to: str | None = _define_option_dataclass_field(
        _parse_directory_path, "DIR", "The output directory for the export."
    )
    manual_steps: bool = _define_option_dataclass_field(
        parse_boolean, None, "End steps only at recorder.step().", False
    )
    overwrite: bool = _define_option_dataclass_field(
        parse_boolean, None, "Replace an existing run and export in the output directories.", False
    )

    def __post_init__(self) -> None:
        if self.only_watched and not self.watch:
            raise UsageError("only_watched requires a rule: set watch too")
        if not (self.weights or self.tensors):
            raise UsageError("weights=False (--no-weights) selects which tensors are stored: set tensors too")
        if self.flight and self.last:
            raise UsageError("flight and last both set the number of steps to keep: set only one")
        if self.tensorboard_ops is not None and not self.tensorboard:
            raise UsageError("tensorboard_ops requires an event directory: set tensorboard too")

    @property
    def size_limit_bytes(self) -> int | None:
        """The limit on the bytes that are written or that the flight recorder buffers, or None."""
        return _DEFAULT_FLIGHT_BYTES if self.flight and self.max_size is None else self.max_size

    def as_json(self) -> dict[str, Any]:
        """Return the options that differ from their defaults, except `out`."""
        non_defaults = {
            option.name: getattr(self, option.name)
            for option in fields(self)
            if getattr(self, option.name) != option.default
        }
        non_defaults.pop("out", None)
        non_defaults |= {
            name: [getattr(item, "__name__", str(item)) for item in non_defaults[name]]
            for name in ("watch", "on_hit")
            if name in non_defaults
        }
        return {name: str(value) if isinstance(value, IntegerRanges) else value for name, value in non_defaults.items()}


def parse_options(raw_options: Mapping[str, Any], format_key: Callable[[str], str] = repr) -> dict[str, Any]:
    """Parse and validate `raw_options`, skipping None values. `format_key` formats an option's key for error
    messages.
    """
    parsers = {option.name: option.metadata["parse"] for option in fields(RecordingOptions)}
    parsed = {}
    for key, value in raw_options.items():
        name = key.strip().lower().replace("-", "_")
        if name not in parsers:
            raise UsageError(f"{format_key(key)} is not an option.{format_suggestions(name, parsers)}")
        try:
            if value is not None:
                parsed[name] = parsers[name](value)
        except ValueError as error:
            raise UsageError(f"{format_key(key)} cannot be {value!r}: {error}") from error
        except UsageError as error:  # The error message already quotes the rule.
            raise UsageError(f"in {format_key(key)}, {error}") from error
    return parsed


def serialize_options(options: RecordingOptions) -> tuple[dict[str, Any], list[Note]]:
    """Return `options` as JSON for a child process, and notes on the Python functions that are left out."""

    def filter_string_actions(actions: Iterable[RuleAction]) -> list[RuleAction]:
        return [action for action in actions if isinstance(action, str)]

    rules = options.watch or ()
    textual_rules = [rule for rule in rules if not callable(rule.condition)]
    content = options.as_json() | {
        "out": options.out,
        "watch": [[rule.text, filter_string_actions(rule.actions)] for rule in textual_rules],
        "on_hit": filter_string_actions(options.on_hit or ()) or None,
        "only_watched": options.only_watched and bool(textual_rules),
        "tensorboard": options.tensorboard and str(Path(options.tensorboard).expanduser().absolute()),
    }
    actions = [*(options.on_hit or ()), *(action for rule in rules for action in rule.actions)]
    notes = [
        Note(
            f"The rule `{rule}` is a Python function, and was not applied in a child process that was not forked.",
            NoteCode.UNAPPLIED_RULE,
        )
        for rule in rules
        if callable(rule.condition)
    ]
    if any(map(callable, actions)):
        notes.append(Note("Actions that are Python functions were not called in a child process that was not forked."))
    return content, notes


def deserialize_options(content: dict[str, Any]) -> RecordingOptions:
    rules = [replace(parse_rules(text)[0], actions=tuple(actions)) for text, actions in content["watch"]]
    return RecordingOptions(**parse_options(content | {"watch": rules or None}))


def read_json_or_toml_config(path: Path, description: str = "config file", is_json: bool = False) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_CONFIG_BYTES:
            raise UsageError(f"the {description} {path} is larger than 1 MiB")
        raw = path.read_bytes()
        is_json = is_json or path.suffix.lower() == ".json" or raw.lstrip(_IGNORED_LEADING_BYTES).startswith(b"{")
        content = json.loads(raw) if is_json else tomllib.loads(raw.decode("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"cannot read the {description} {path} as {'JSON' if is_json else 'TOML'}: {error}") from error
    if not isinstance(content, dict):
        raise UsageError(f"the {description} {path} must contain a JSON object")
    return content


def load_config(config: str | os.PathLike[str] | None) -> tuple[dict[str, Any], str]:
    """Return the content and the path of `config` or else `OPSCOPE_CONFIG`. Both are empty if neither is set."""
    config = config or os.environ.get("OPSCOPE_CONFIG")
    return (read_json_or_toml_config(Path(config).expanduser()), os.fspath(config)) if config else ({}, "")


def merge_option_sources(
    explicit_options: Mapping[str, Any], config_options: Mapping[str, Any], config_path: str
) -> dict[str, Any]:
    """Return the parsed options. `explicit_options` override `OPSCOPE_*` variables, which override `config_options`."""
    from_file = parse_options(config_options, lambda key: f"{key!r} in {config_path}")
    variables = {
        option.name: os.environ.get(f"OPSCOPE_{option.name.upper()}") or None for option in fields(RecordingOptions)
    }
    from_variables = parse_options(variables, lambda key: f"OPSCOPE_{key.upper()}")
    return from_file | from_variables | parse_options(explicit_options)
