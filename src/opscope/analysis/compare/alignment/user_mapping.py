"""The user's mapping file: explicit module and operator correspondences, and the differences to ignore."""

import os
from collections import abc
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opscope.errors import UsageError
from opscope.recording.options import read_json_or_toml_config
from opscope.text.plurals_and_suggestions import format_suggestions

_SECTIONS = ("modules", "operators", "ignore")


def _has_path_prefix(path: str, prefix: str) -> bool:
    return path == prefix or (path.startswith(prefix) and path[len(prefix)] in ".:")


@dataclass(frozen=True)
class UserMapping:
    modules: dict[str, str] = field(default_factory=dict)
    """Module path in the reference to module path in the suspect. An entry also applies to submodules and weights."""
    operators: dict[int, int] = field(default_factory=dict)
    ignore: tuple[str, ...] = ()
    """Modules, weights and operator types that are never reported as culprits."""

    def _find_longest_prefix(self, path: str | None) -> str | None:
        return max(
            (prefix for prefix in self.modules if path and _has_path_prefix(path, prefix)), key=len, default=None
        )

    def has_module_mapping_for_path(self, path: str | None) -> bool:
        return self._find_longest_prefix(path) is not None

    def map_reference_path_to_suspect(self, path: str | None) -> str | None:
        prefix = self._find_longest_prefix(path) if self.modules else None
        return path if path is None or prefix is None else (self.modules[prefix] + path[len(prefix) :]).lstrip(".")

    def is_ignored(self, *names: str | None) -> bool:
        return any(name and _has_path_prefix(name, pattern) for name in names for pattern in self.ignore)

    def validate_mapping_paths_exist(self, reference: set[str], suspect: set[str]) -> None:
        """Raise UsageError for a path that is not in its run, since a mistyped path would silently have no effect."""
        sides = [("the reference", self.modules, reference), ("the suspect", self.modules.values(), suspect)]
        for side, paths, known_names in [*sides, ("either run", self.ignore, reference | suspect)]:
            for path in paths:
                if path and not any(_has_path_prefix(name, path) for name in known_names):
                    raise UsageError(
                        f"the mapping names {path!r}, which is not in {side}.{format_suggestions(path, known_names)}"
                    )


def _flatten_dict_to_dotted_keys(table: abc.Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Join nested keys with dots, because TOML parses an unquoted `a.b = "c"` as nested tables."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= (
            _flatten_dict_to_dotted_keys(value, f"{prefix}{key}.")
            if isinstance(value, abc.Mapping)
            else {f"{prefix}{key}": value}
        )
    return flat


def read_user_mapping_config(source: "str | os.PathLike[str] | abc.Mapping[str, Any] | None") -> UserMapping:
    if source is None:
        return UserMapping()
    if not isinstance(source, str | os.PathLike | abc.Mapping):
        raise UsageError(f"mapping must be a file path or a dict, got {source!r}")
    content = source if isinstance(source, abc.Mapping) else read_json_or_toml_config(Path(source), "mapping file")
    sections = {str(key).strip().lower(): value for key, value in content.items()}
    for key in sections.keys() - _SECTIONS:
        raise UsageError(f"a mapping has the sections {', '.join(_SECTIONS)}, and no {key!r}")
    modules, operators, ignore = (sections.get(name, {}) for name in _SECTIONS)
    if not isinstance(modules, abc.Mapping) or not all(
        isinstance(path, str) for path in _flatten_dict_to_dotted_keys(modules).values()
    ):
        raise UsageError('the mapping\'s modules are written "path.in.reference" = "path.in.suspect"')
    if not isinstance(operators, abc.Mapping) or not all(
        str(operator_id).isascii() and str(operator_id).isdecimal()
        for pair in operators.items()
        for operator_id in pair
    ):
        raise UsageError("the mapping's operators are written as ids: reference = suspect, such as 12 = 15")
    if len(set(map(int, operators.values()))) < len(operators):
        raise UsageError("the mapping pairs two operators of the reference with one of the suspect")
    ignore = [ignore] if isinstance(ignore, str) else ignore or []
    if not isinstance(ignore, list | tuple) or not all(isinstance(name, str) for name in ignore):
        raise UsageError('the mapping\'s ignore is a list of modules, weights or types, such as ["head", "aten.randn"]')
    return UserMapping(
        _flatten_dict_to_dotted_keys(modules), {int(key): int(value) for key, value in operators.items()}, tuple(ignore)
    )
