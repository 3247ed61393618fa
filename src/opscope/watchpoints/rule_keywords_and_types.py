"""The keywords of the watchpoint rule language, and the data types of a parsed rule."""

import fnmatch
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from opscope.text.plurals_and_suggestions import parse_word_set

MEASURE_ARGUMENT_COUNTS = {
    **dict.fromkeys(
        parse_word_set("min max mean std abs_mean abs_max span l2 rms zeros nan inf overflow growth change"), 0
    ),
    "share": 2,
    "moved": 2,
}
"""The number of arguments of each measure."""

PRESETS = {
    "nan": "nan > 0",
    "inf": "inf > 0",
    "nonfinite": "nan > 0 or inf > 0",
    "overflow": "overflow > 0",
    "all_zero": "zeros >= 100",
    "jump": "growth > 10",
    "unchanged": "moved(1e-5, 1e-8) == 0 on weights",
    "changes_too_much": "change > 0.1 on weights",
    "changes_too_little": "change < 1e-4 on weights",
    "zero_init": "zeros >= 100 on initial in *weight",
    "exploding_gradients": "nan > 0 or inf > 0 or growth > 10 on gradients",
    "vanishing_gradients": "abs_max < 1e-10 on gradients",
}
HARMFUL_NAN, RAISES = "harmful_nan", "raises"
"""These two conditions apply to the program instead of one tensor, and cannot be combined with others."""

ROLES = {
    "outputs": "output", "inputs": "input", "activations": "activation", "weights": "parameter", "initial": "initial",
    "gradients": "gradient", "buffers": "buffer", "state": "state", "loss": "loss",
}  # fmt: skip
PHASES = ("setup", "forward", "backward", "optimizer")
ACTIONS = ("log", "save", "raise", "pause")
ELEMENT_MEASURES, PREVIOUS_VALUE_MEASURES = parse_word_set("share change moved"), parse_word_set("change moved")

RuleAction = str | Callable[..., Any]


class MeasureComparison(NamedTuple):
    """One comparison of a measure with a threshold, such as `max > 1e4`."""

    measure: str
    arguments: tuple[float, ...]
    relation: str
    threshold: float

    @property
    def label(self) -> str:
        return self.measure + (
            f"({', '.join(f'{argument:g}' for argument in self.arguments)})" if self.arguments else ""
        )


def _compile_globs(globs: Sequence[str], template: str, flags: int = 0) -> Callable[[str], Any]:
    patterns = (fnmatch.translate(template.format(glob)) for glob in globs)
    return re.compile("|".join(patterns), flags).match


@dataclass(frozen=True)
class RuleScope:
    """The tensors that a rule applies to. An empty field matches everything."""

    roles: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()
    types: tuple[str, ...] = ()
    nodes: tuple[str, ...] = ()
    phases: tuple[str, ...] = ()

    @cached_property
    def _matchers(self) -> list[Callable[[str], Any]]:
        modules = _compile_globs([*self.modules, *(f"{glob}.*" for glob in self.modules)], "{}")
        types = [type_glob + suffix for glob in self.types for type_glob in (glob, f"*.{glob}") for suffix in ("", "_")]
        return [modules, _compile_globs(types, "{}", re.IGNORECASE), _compile_globs(self.nodes, "{}")]

    def matches_location(
        self, path: str | None, type_name: str | None, nodes: Sequence[str], phase: str | None
    ) -> bool:
        """Return whether the module, type, node and phase filters all match. `path` is an operator's module or a
        weight's name.
        """
        match_module, match_type, match_node = self._matchers
        return bool(
            (not self.modules or (path is not None and match_module(path)))
            and (not self.types or (type_name and match_type(type_name)))
            and (not self.nodes or any(map(match_node, nodes)))
            and (not self.phases or phase in self.phases)
        )


@dataclass(frozen=True, eq=False)
class ParsedRule:
    text: str
    condition: tuple[tuple[MeasureComparison, ...], ...] | Callable[[Any], Any] | str
    """Comparisons in disjunctive normal form, a predicate, or one of `HARMFUL_NAN` and `RAISES`."""
    scope: RuleScope
    actions: tuple[RuleAction, ...] = ()

    @cached_property
    def measures(self) -> frozenset[str]:
        alternatives = self.condition if isinstance(self.condition, tuple) else ()
        return frozenset(comparison.measure for comparisons in alternatives for comparison in comparisons)

    def __str__(self) -> str:
        return self.text
