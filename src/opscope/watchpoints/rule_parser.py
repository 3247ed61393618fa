"""Parse the text of watchpoint rules. A syntax error quotes the rule and marks the invalid token."""

import math
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any, NoReturn

from opscope.errors import UsageError
from opscope.text.plurals_and_suggestions import format_suggestions
from opscope.watchpoints.rule_keywords_and_types import (
    ACTIONS,
    HARMFUL_NAN,
    MEASURE_ARGUMENT_COUNTS,
    PHASES,
    PRESETS,
    PREVIOUS_VALUE_MEASURES,
    RAISES,
    ROLES,
    MeasureComparison,
    ParsedRule,
    RuleAction,
    RuleScope,
)

_TOKEN_PATTERN = re.compile(r"""[<>=!]=|[<>=(),]|"[^"]*"|'[^']*'|[^\s<>=(),]+""")
_COMPARISON_TOKENS = (">", ">=", "<", "<=", "==", "!=")
_SCOPE_FIELD_BY_KEYWORD = {"in": "modules", "on": "roles", "type": "types", "node": "nodes", "during": "phases"}
_MAX_RULE_LENGTH, _MAX_ALTERNATIVES = 2000, 256

ConditionAlternatives = list[tuple[MeasureComparison, ...]]


class _RuleParser:
    def __init__(self, text: str) -> None:
        self._text, self._token_index = text, 0
        if len(text) > _MAX_RULE_LENGTH:
            raise UsageError(f"a rule may have at most {_MAX_RULE_LENGTH:,} characters, but this one has {len(text):,}")
        self._tokens = list(_TOKEN_PATTERN.finditer(text))
        self.preset_scope = RuleScope()
        """The scope that the rule's presets define. The rule's own clauses override it."""

    def _peek_token(self, offset: int = 0) -> str:
        index = self._token_index + offset
        return self._tokens[index][0].lower() if index < len(self._tokens) else ""

    def _raise_syntax_error(self, expectation: str, choices: Iterable[str] = ()) -> NoReturn:
        """Raise a `UsageError` that states `expectation`, marks the current token and suggests one of `choices`."""
        start, end = (
            self._tokens[self._token_index].span() if self._peek_token() else (len(self._text), len(self._text) + 1)
        )
        suggestion = format_suggestions(self._peek_token(), choices, 0.6) or (
            f" Choose from: {', '.join(sorted(choices))}." if choices else ""
        )
        printable_text = "".join(character if character.isprintable() else " " for character in self._text)
        raise UsageError(
            f"this rule needs {expectation}.{suggestion}\n    {printable_text}\n    {' ' * start}{'^' * (end - start)}"
        )

    def _accept_token(self, token: str) -> bool:
        """Consume the next token if it equals `token`, and return whether it did."""
        is_next = self._peek_token() == token
        self._token_index += is_next
        return is_next

    def _consume_expected_token(self, choices: Collection[str], expectation: str) -> str:
        """Consume and return the next token, which must be one of `choices` in singular or plural form."""
        token = self._peek_token()
        token = next(
            (candidate for candidate in (token, f"{token}s", token.removesuffix("s")) if candidate in choices), ""
        )
        if not token:
            self._raise_syntax_error(expectation, choices)
        self._token_index += 1
        return token

    def _consume_closing_parenthesis(self) -> None:
        if not self._accept_token(")"):
            self._raise_syntax_error("a closing parenthesis here")

    def _parse_number(self) -> float:
        try:
            number = float(self._peek_token().removesuffix("%"))
        except ValueError:
            self._raise_syntax_error("a number here")
        if not math.isfinite(number):
            self._raise_syntax_error("a finite number here. To find NaN or Inf, write nan, inf or nonfinite")
        self._token_index += 1
        return number

    def _parse_glob(self) -> str:
        if self._peek_token() in ("", ",", "(", ")", "=", "then", *_COMPARISON_TOKENS, *_SCOPE_FIELD_BY_KEYWORD):
            self._raise_syntax_error("a name or a pattern here, such as blocks.*.mlp")
        self._token_index += 1
        return self._tokens[self._token_index - 1][0].strip("\"'")

    def _parse_comma_separated_list(self, parse_item: Callable[[], Any]) -> tuple[Any, ...]:
        items = [parse_item()]
        while self._accept_token(","):
            items.append(parse_item())
        return tuple(items)

    def _parse_condition_term(self) -> ConditionAlternatives:
        """Parse a parenthesized condition, a preset or one comparison."""
        if self._accept_token("("):
            inner = self.parse_condition()
            self._consume_closing_parenthesis()
            return inner
        if self._peek_token() in PRESETS and self._peek_token(1) not in (*_COMPARISON_TOKENS, "="):
            preset = parse_rule(PRESETS[self._consume_expected_token(PRESETS, "")])
            self.preset_scope = preset.scope if preset.scope != RuleScope() else self.preset_scope
            return list(preset.condition)  # type: ignore[arg-type]
        if self._peek_token() in (HARMFUL_NAN, RAISES):
            self._raise_syntax_error("to be this keyword alone, with no other condition")
        if self._peek_token() not in MEASURE_ARGUMENT_COUNTS:
            self._raise_syntax_error(
                "a measure or a preset here", {*MEASURE_ARGUMENT_COUNTS, *PRESETS, HARMFUL_NAN, RAISES}
            )
        measure, arguments = self._consume_expected_token(MEASURE_ARGUMENT_COUNTS, ""), []
        for index in range(MEASURE_ARGUMENT_COUNTS[measure]):
            self._consume_expected_token(
                ("," if index else "(",), f"two numbers after {measure}, as in {measure}(0, 1)"
            )
            arguments.append(self._parse_number())
        if arguments:
            if measure == "share" and arguments[0] > arguments[1]:
                self._token_index -= 1
                self._raise_syntax_error("a range whose lower bound is at most its upper bound")
            self._consume_closing_parenthesis()
        return [
            (
                MeasureComparison(
                    measure,
                    tuple(arguments),
                    self._consume_expected_token(_COMPARISON_TOKENS, "a comparison here"),
                    self._parse_number(),
                ),
            )
        ]

    def parse_condition(self) -> ConditionAlternatives:
        """Parse terms joined by `and` and `or` into disjunctive normal form."""
        alternatives: ConditionAlternatives = []
        while True:
            conjunctions = self._parse_condition_term()
            while self._accept_token("and"):
                right_terms = self._parse_condition_term()
                conjunctions = [first + second for first in conjunctions for second in right_terms]
                if len(conjunctions) > _MAX_ALTERNATIVES:
                    self._raise_syntax_error("fewer alternatives")
            alternatives += conjunctions
            if not self._accept_token("or"):
                return alternatives

    def parse_harmful_nan_or_raises_keyword(self) -> str | None:
        """Consume and return `harmful_nan` or `raises`, or return None if the next token is neither."""
        token = self._peek_token()
        if token not in (HARMFUL_NAN, RAISES):
            return None
        self._token_index += 1
        if self._peek_token() not in ("", "then"):
            self._raise_syntax_error(f"to end here or to continue with `then`: {token} applies to the whole program")
        return token

    def parse_action_list(self) -> tuple[RuleAction, ...]:
        actions = self._parse_comma_separated_list(lambda: self._consume_expected_token(ACTIONS, "an action here"))
        if self._peek_token():
            self._raise_syntax_error("to end here")
        return actions

    def parse_scope_and_actions(self) -> tuple[RuleScope, tuple[RuleAction, ...]]:
        scope, parsed_clauses = self.preset_scope, set()
        while self._peek_token() and not self._accept_token("then"):
            if self._peek_token() in parsed_clauses:
                self._raise_syntax_error("this keyword only once. Separate several names with commas")
            if self._peek_token() not in _SCOPE_FIELD_BY_KEYWORD:
                self._raise_syntax_error(
                    "to end here, or to continue with a keyword", [*_SCOPE_FIELD_BY_KEYWORD, "then", "and", "or"]
                )
            parsed_clauses.add(clause := self._consume_expected_token(_SCOPE_FIELD_BY_KEYWORD, ""))
            parse_item = {
                "on": lambda: ROLES[self._consume_expected_token(ROLES, "a kind of tensor here")],
                "during": lambda: self._consume_expected_token(PHASES, "a phase here"),
            }.get(clause, self._parse_glob)
            scope = replace(scope, **{_SCOPE_FIELD_BY_KEYWORD[clause]: self._parse_comma_separated_list(parse_item)})
        has_actions = self._token_index and self._tokens[self._token_index - 1][0].lower() == "then"
        return scope, self.parse_action_list() if has_actions else ()


def parse_rule(text: str) -> ParsedRule:
    """Parse one rule. A rule that compares with the previous value applies to weights unless its scope specifies
    otherwise.
    """
    parser = _RuleParser(text := text.strip())
    try:
        rule = ParsedRule(
            text,
            parser.parse_harmful_nan_or_raises_keyword() or tuple(parser.parse_condition()),
            *parser.parse_scope_and_actions(),
        )
    except RecursionError:
        raise UsageError("this rule has too many nested parentheses") from None
    defaults_to_weights = rule.measures & PREVIOUS_VALUE_MEASURES and not (
        rule.scope.roles or rule.scope.types or rule.scope.nodes
    )
    return replace(rule, scope=replace(rule.scope, roles=("parameter",))) if defaults_to_weights else rule


def parse_scope(text: str) -> RuleScope:
    scope, actions = _RuleParser(text).parse_scope_and_actions()
    if actions:
        raise UsageError(f"{text!r} must be a scope only, without actions")
    return scope


def parse_actions(value: Any) -> tuple[RuleAction, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(
        action
        for item in items
        for action in ((item,) if callable(item) else _RuleParser(str(item)).parse_action_list())
    )


def Rule(condition: str | Callable[[Any], Any], where: str = "", then: Any = ()) -> ParsedRule:
    """A watchpoint: a rule's text or a predicate on a tensor, with a scope such as `in blocks.* on gradients`.

    `then` is an action or a list of them: log, save, raise, pause, or a function that takes the hit.
    """
    if callable(condition):
        rule = ParsedRule(
            f"{getattr(condition, '__name__', 'predicate')} {where}".strip(), condition, parse_scope(where)
        )
    else:
        rule = parse_rule(f"{condition} {where}")
    return replace(rule, actions=rule.actions + parse_actions(then))


def parse_rules(value: Any) -> tuple[ParsedRule, ...]:
    """Parse a rule or a list of rules. A string may contain several, separated by semicolons or line breaks."""
    items = value if isinstance(value, list | tuple) else [value]
    rules: list[ParsedRule] = []
    for item in items:
        if isinstance(item, str):
            rules += map(parse_rule, list(filter(str.strip, re.split("[;\r\n]", item))) or [""])
        elif isinstance(item, ParsedRule) or callable(item):
            rules.append(item if isinstance(item, ParsedRule) else Rule(item))
        else:
            raise UsageError(f"a rule must be a string, a function or an opscope.Rule, got {item!r}")
    return tuple(rules)
