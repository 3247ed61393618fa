"""MindSpore-style and OpenVINO-style names (aliases) for the operators of any framework, and filters on those names."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from opscope.formats.mindspore.dump_names import PARAMETER_TYPE, escape_for_file_name
from opscope.store.coded_user_notes import Note, NoteCode
from opscope.text.plurals_and_suggestions import format_suggestions

if TYPE_CHECKING:
    from opscope.store.schema import GraphNodeRow
    from opscope.store.stream_metadata_schema import RunMetadata

_UNSAFE_CHARACTERS = re.compile(r"""[\x00-\x1f\x7f-\x9f\ud800-\udfff\u2028-\u202e\u2066-\u2069,"'\\:*?<>|]""")
_ROOT_SCOPES_BY_PHASE = {"backward": ("Gradients", "Default"), "optimizer": ("Default", "optimizer-Optimizer")}
_MAX_CACHED_MATCHES = 1 << 14


class OperatorAlias(NamedTuple):
    """The names of an operator in a MindSpore dump and in an OpenVINO dump."""

    type: str
    full_name: str
    """The name including its scopes, as in MindSpore."""
    order: int = -1
    node_type: str = ""
    node_name: str = ""
    """`order`, `node_type` and `node_name` come from OpenVINO if it ran the operator."""


def sanitize_name(text: str) -> str:
    """Replace each character that is special in CSV files, terminals or file systems, except `/`, with `_`."""
    return _UNSAFE_CHARACTERS.sub("_", text)


def make_weight_alias(name: str) -> OperatorAlias:
    return OperatorAlias(PARAMETER_TYPE, sanitize_name(name))


@lru_cache(1 << 14)
def _build_mindspore_type_and_scoped_name(
    type_name: str, name: str | None, module: str | None, phase: str
) -> tuple[str, str]:
    """Return the MindSpore-style operator type, and the full name without its `-opN` suffix."""
    operator_type = escape_for_file_name(sanitize_name(type_name.rpartition(".")[2])) or "Unknown"
    operator_type += "_" * (operator_type == PARAMETER_TYPE)
    # A scope that contains a dash is a cell, and the cells form the module path.
    cells = [f"{cell.replace('/', '_')}-Cell" for cell in (module or "").split(".") if cell]
    node_name = re.sub(r"[/-]", "_", (name or "").strip("/"))
    return operator_type, sanitize_name(
        "/".join(filter(None, (*_ROOT_SCOPES_BY_PHASE.get(phase, ("Default",)), *cells, node_name, operator_type)))
    )


class AliasGenerator:
    """Assigns aliases to the operators of one rank.

    It must receive every operator in order, because an alias contains a count of the earlier operators in the step.
    """

    def __init__(self, metadata: "RunMetadata") -> None:
        self._metadata = metadata
        self._step, self._execution_index = -1, 0
        self._name_counts: Counter[str] = Counter()

    def assign_operator_export_alias(
        self, step: int, type_name: str, node: "GraphNodeRow", model: str | None, module: str | None, phase: str
    ) -> OperatorAlias:
        if step != self._step:
            self._step, self._execution_index, self._name_counts = step, 0, Counter()
        operator_type, scoped_name = _build_mindspore_type_and_scoped_name(type_name, node.name, module, phase)
        if type_name.startswith("mindspore.") and re.search(r"-op\d+$", node.name or ""):
            full_name = sanitize_name(str(node.name))
        else:
            key = escape_for_file_name(scoped_name).casefold()
            full_name = f"{scoped_name}-op{self._name_counts[key]}"
            self._name_counts[key] += 1
        is_aten = type_name.startswith("aten.")
        default_node_fields = (
            self._execution_index,
            operator_type,
            (is_aten and module) or node.name or module or operator_type,
        )
        self._execution_index += 1
        runtime_nodes = {} if node.graph else self._metadata.get("runtime_nodes", {}).get(model or "", {})
        return OperatorAlias(operator_type, full_name, *runtime_nodes.get(node.name or "", default_node_fields))


class FilterPattern(NamedTuple):
    """One entry of a filter setting: its source `text` and the predicate that implements it."""

    text: str
    predicate: Callable[[Any], object]


class AliasFilter:
    """A dump setting that selects an operator if any of its `patterns` matches the alias attribute `field`."""

    def __init__(self, setting: str, field: str, patterns: Sequence[FilterPattern]) -> None:
        self.setting, self._field, self._patterns = setting, field, patterns
        self._unmatched_patterns = {pattern.text for pattern in patterns}
        self._match_cache: dict[Any, bool] = {}

    def matches_operator_alias(self, alias: OperatorAlias) -> bool:
        field_value = getattr(alias, self._field)
        is_match = self._match_cache.get(field_value)
        if is_match is None:
            matched_patterns = {
                pattern.text for pattern in self._patterns if field_value != "" and pattern.predicate(field_value)
            }
            self._unmatched_patterns -= matched_patterns
            is_match = bool(matched_patterns)
            if len(self._match_cache) < _MAX_CACHED_MATCHES:
                self._match_cache[field_value] = is_match
        return is_match

    def describe_unmatched_patterns(self) -> list[Note]:
        """Return a note for each pattern that has matched no operator."""
        observed_values = [
            field_value for field_value in self._match_cache if field_value and isinstance(field_value, str)
        ]
        return [
            Note(
                f"{pattern.text!r} in {self.setting} matched nothing."
                + format_suggestions(pattern.text, observed_values, cutoff=0),
                NoteCode.UNMATCHED_FILTER,
                f"{self.setting}={pattern.text!r}",
            )
            for pattern in self._patterns
            if pattern.text in self._unmatched_patterns
        ]


class LiveAliasFilter:
    """Applies alias filters during recording, and stores the aliases, which cannot be recomputed from the filtered
    run.
    """

    def __init__(self, filters: Sequence[AliasFilter], metadata: "RunMetadata", get_step: Callable[[], int]) -> None:
        self._filters, self._alias_generator, self._get_step = filters, AliasGenerator(metadata), get_step
        self.selected_aliases: dict[int, OperatorAlias] = {}

    def _matches_all_filters(self, alias: OperatorAlias) -> bool:
        # No short-circuit: each filter must record its matches.
        return False not in [alias_filter.matches_operator_alias(alias) for alias_filter in self._filters]

    def matches_operator(
        self, operator_id: int, type_name: str, node: "GraphNodeRow", model: str | None, module: str | None, phase: str
    ) -> bool:
        alias = self._alias_generator.assign_operator_export_alias(
            self._get_step(), type_name, node, model, module, phase
        )
        if self._matches_all_filters(alias):
            self.selected_aliases[operator_id] = alias
        return operator_id in self.selected_aliases

    def matches_weight(self, name: str) -> bool:
        return self._matches_all_filters(make_weight_alias(name))

    def describe_unmatched_filters(self) -> list[Note]:
        return [note for alias_filter in self._filters for note in alias_filter.describe_unmatched_patterns()]


def compile_ecmascript_regex(pattern: str) -> re.Pattern[str]:
    """Compile `pattern` with the semantics of C++ `std::regex`, including POSIX character classes. Raises re.error."""
    posix_classes = {
        "digit": "0-9",
        "lower": "a-z",
        "upper": "A-Z",
        "alpha": "A-Za-z",
        "alnum": "A-Za-z0-9",
        "space": r"\s",
    }
    posix_classes |= {
        "xdigit": "0-9A-Fa-f",
        "blank": r" \t",
        "punct": r"!-/:-@\[-`{-~",
        "d": "0-9",
        "s": r"\s",
        "w": r"\w",
    }

    def expand_posix_class(match: re.Match[str]) -> str:
        if match[1] not in posix_classes:
            raise re.error(f"the class {match[0]} is not supported")
        return posix_classes[match[1]]

    try:
        return re.compile(re.sub(r"\[:([a-z]+):\]", expand_posix_class, pattern), re.ASCII)
    except (OverflowError, RecursionError, ValueError) as error:
        raise re.error(str(error)) from error
