"""Translate the OV_CPU_BLOB_DUMP_* environment variables into recording options and export options."""

import re
from collections.abc import Mapping

from opscope.errors import UsageError
from opscope.formats.exporter.export_options import TranslatedDumpSettings
from opscope.formats.exporter.operator_aliases import AliasFilter, FilterPattern, compile_ecmascript_regex
from opscope.text.plurals_and_suggestions import format_suggestions

_VARIABLE_PREFIX = "OV_CPU_BLOB_DUMP_"
_FILTER_VARIABLES = tuple(f"{_VARIABLE_PREFIX}NODE_{name}" for name in ("EXEC_ID", "TYPE", "NAME", "PORTS"))
_EXEC_ID_VARIABLE, _TYPE_VARIABLE, _NAME_VARIABLE, _PORTS_VARIABLE = _FILTER_VARIABLES
_DIRECTORY_VARIABLE, _FORMAT_VARIABLE = f"{_VARIABLE_PREFIX}DIR", f"{_VARIABLE_PREFIX}FORMAT"
_KNOWN_VARIABLES = (*_FILTER_VARIABLES, _DIRECTORY_VARIABLE, _FORMAT_VARIABLE)


def get_blob_dump_environment_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the OV_CPU_BLOB_DUMP_* variables in `environ`. An empty variable counts as unset."""
    return {
        name: value for name, value in sorted(environ.items()) if name.startswith(_VARIABLE_PREFIX) and value.strip()
    }


def _describe_unknown_dump_env_variables(variables: Mapping[str, str]) -> list[str]:
    return [
        f"{name} is not a known variable, and has no effect.{format_suggestions(name, _KNOWN_VARIABLES, cutoff=0.85)}"
        for name in variables
        if name not in _KNOWN_VARIABLES
    ]


def describe_ineffective_dump_env_variables(environ: Mapping[str, str]) -> list[str]:
    """Return warnings about the dump variables that are set, for the case in which none of them enables a dump."""
    variables = get_blob_dump_environment_variables(environ)
    names = " and ".join(name for name in variables if name in _KNOWN_VARIABLES)
    return _describe_unknown_dump_env_variables(variables) + [
        f"{names} alone dump nothing, as in OpenVINO: set {_NAME_VARIABLE}='*' too."
    ] * bool(names)


def _parse_env_variable_choice(variables: Mapping[str, str], name: str, choices: Mapping[str, str]) -> str:
    """Return the value in `choices` that the variable `name` selects. The first is the default."""
    token = variables.get(name, next(iter(choices))).strip().upper()
    if token not in choices:
        raise UsageError(f"{name} cannot be {variables[name]!r}: choose from {', '.join(choices)}")
    return choices[token]


def _parse_execution_id_filter(text: str) -> list[FilterPattern]:
    tokens = [token for token in re.split(r"[\s,]+", text) if token]
    if not tokens or not all(re.fullmatch(r"[0-9]{1,18}", token) for token in tokens):
        raise UsageError(f"{_EXEC_ID_VARIABLE} cannot be {text!r}: expected space-separated integers, and no ranges")
    return [FilterPattern(token, int(token).__eq__) for token in tokens]


def _parse_type_patterns(text: str) -> list[FilterPattern]:
    return [FilterPattern(token, token.__eq__) for token in text.replace(",", " ").split() or [text]]


def _parse_node_name_regex_filter(text: str) -> list[FilterPattern]:
    try:
        return [FilterPattern(text, bool if text.strip() == "*" else compile_ecmascript_regex(text).fullmatch)]
    except re.error as error:
        raise UsageError(f"{_NAME_VARIABLE} cannot be {text!r}: it is not a regular expression: {error}") from error


def translate_openvino_env_to_options(environ: Mapping[str, str]) -> TranslatedDumpSettings | None:
    """Return the translated settings, or None if no filter variable is set, in which case OpenVINO dumps nothing."""
    variables = get_blob_dump_environment_variables(environ)
    if not any(name in variables for name in _FILTER_VARIABLES):
        return None
    filter_specs = (
        (_EXEC_ID_VARIABLE, "order", _parse_execution_id_filter),
        (_TYPE_VARIABLE, "node_type", _parse_type_patterns),
        (_NAME_VARIABLE, "node_name", _parse_node_name_regex_filter),
    )
    filters = [
        AliasFilter(name, field, parse_patterns(variables[name]))
        for name, field, parse_patterns in filter_specs
        if name in variables
    ]
    recording_options = {
        "export": _parse_env_variable_choice(variables, _FORMAT_VARIABLE, {"TEXT": "ieb-text", "BIN": "ieb"}),
        "export_to": variables.get(_DIRECTORY_VARIABLE, "cpu_dump"),
    }
    ports = _parse_env_variable_choice(variables, _PORTS_VARIABLE, {"ALL": "both", "IN": "inputs", "OUT": "outputs"})
    export_options = {"io": ports, "only_last": True, "digits": 6}
    return TranslatedDumpSettings(
        f"{_VARIABLE_PREFIX}*",
        recording_options,
        export_options,
        filters,
        _describe_unknown_dump_env_variables(variables),
    )
