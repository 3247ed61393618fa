"""Remove from a report's text the numbers from which integer inputs, such as token ids, could be recovered.

The text is free-form, so the rule is an allowlist: a number stays only where its context shows that it is structural.
"""

import math
import re
from collections.abc import Iterable, Iterator

import pyarrow.compute as pc

from opscope.store.run_reader import Run
from opscope.text.plurals_and_suggestions import parse_word_set

REDACTED_PLACEHOLDER = "…"

_NUMBER_PATTERN = r"-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?"
_VALUE_PATTERN = rf"(?:\[[^\]]*\]|{_NUMBER_PATTERN}|the default|open)"
_STRUCTURAL_ARGUMENTS = parse_word_set(
    """dim dims dim0 dim1 axis axes perm size shape normalized_shape split_size split_sizes output_size kernel_size
    kernel_shape stride strides padding pads pad dilation dilations group groups num_heads num_weights num_classes
    exponent reduction ignore_index padding_idx to"""
)
_INDEX_ARGUMENTS = ("index", "indices")
_COUNTED_NOUNS = (
    r"(?:more|further|NaN|[-+]?Inf|compiled (?:call|region)s?|opaque operators?"
    r"|(?:operator|tensor|value|element|step|rank|rerun|output|result|occurrence|parameter|difference)s?)"
)
_SAFE_CONTEXTS = (
    r"`[^`]*`",
    r"(?:shape |(?:float|int|bool|complex)\w*)\[[\d, ]*\](?:, and \[[\d, ]*\])?",
    r"\b(?:[Oo]perator|[Ss]teps?|module|iteration|graph|line|Output) \d+(?:[-,.]\d+)*",
    r"\b[Rr]anks? \d+(?:(?:[-,]|, )\d+)*",
    r"(?<=steps |ranks )from \d+ to \d+|\b[Cc]all \d+",
    r"--[\w-]+[ =]\S+",
    r"[\w./-]*\.[A-Za-z]+:\d+",
    # The limits of a dtype, and the domain of a function.
    rf"whose largest value is {_NUMBER_PATTERN}|exceeds 65504\b",
    r"\boutside (?:-1|0) to 1\b|\ba number below -?1\b|\bis infinite at -?1\b",
    # Optimizer settings do not depend on the inputs.
    rf"A different hyperparameter: [a-z2 *]+ is {_NUMBER_PATTERN}, and {_NUMBER_PATTERN}",
    # Counts of elements, operators, ranks and calls.
    rf"(?<![\w.,])(?:[\d,]+ (?:of|of the) )?[\d,]+ (?:{_COUNTED_NOUNS}|would|only by|of the outputs)\b",
    r"(?<= NaN or Inf, )and [\d,]+(?= in the reference)|(?:(?<=ranks, )|(?<=rank, ))and the suspect [\d,]+",
    r"\bIt is one of \d+ in [\w.]+|(?<![\w.,])[\d,]+ (?=(?:aten|onnx|openvino|mindspore)\.)",
    r"\b[a-z_]\w*\.[A-Za-z_][\w.]* \([\d,]+\)",
    r"\bCompiled graphs: [\d,]+|(?<=eager run: )[\d,]+ forward(?: and [\d,]+ backward)?|\bruns make [\d,]+ and",
    r"\bsteps were compared: [-\d,]+|\bInputs \[[\d, ]*\](?= of this operator)",
    r"0/0|\b(?:by|at|to) 0(?![\w]|\.\d)",
    r"[\w.]*[A-Za-z_][\w./]*(?:\[\d\])?",
)
_TOKEN_PATTERN = re.compile(
    rf"(?P<name>[A-Za-z_]\w*)(?:=| is )(?P<values>{_VALUE_PATTERN}(?:, and {_VALUE_PATTERN})?)(?![\w%])"
    rf"|(?P<factor>{_NUMBER_PATTERN})(?= times that of)"
    rf"|(?P<scientific>-?\d+(?:\.\d+)?e[-+]?\d+)(?![\w%])|{'|'.join(_SAFE_CONTEXTS)}|(?P<number>{_NUMBER_PATTERN}%?)"
)
_SOURCE_INTEGER = re.compile(r"(?<![\w.])(?<![\d.]e[-+])\d[\d_]*(?![\w.])")


def may_contain_integer_tensors(runs: Iterable[Run]) -> bool:
    """Return whether a run has an integer tensor, or a tensor that unrecorded operators may have computed from one."""
    for run in runs:
        for rank in run.ranks:
            generator_states = run.read_table("ops", ["random_state"], rank)["random_state"].unique().drop_null()
            is_integer = pc.match_substring(pc.field("dtype"), "int") & ~pc.field("id").isin(generator_states)
            chunks = run.iter_table_chunks("values", ["id", "dtype", "origin"], rank)
            if any(len(chunk.filter(is_integer | (pc.field("origin") == "unrecorded"))) for chunk in chunks):
                return True
    return False


def round_to_power_of_ten(value: float, upwards: bool) -> float:
    """Return the nearest signed power of ten that is at least `value` if `upwards`, and else at most `value`."""
    if value == 0 or not math.isfinite(value):
        return value
    rounding = math.ceil if upwards == (value > 0) else math.floor
    return math.copysign(float(f"1e{rounding(math.log10(abs(value)))}"), value)


def round_to_one_significant_digit(error: float) -> float:
    """Keep one significant digit. The exact relative error of two integers is a ratio that identifies both."""
    return float(f"{error:.0e}")


def _round_ratio_for_redaction(factor: float) -> float:
    return (
        1 + round_to_one_significant_digit(factor - 1) if 0.5 < factor < 2 else round_to_one_significant_digit(factor)
    )


def redact_source_integer_literals(line: str) -> str:
    """Remove integer literals from 10 up, and all of them from a line that passes a list to a function."""
    has_list_argument = re.search(r"\(\s*\[", line)
    return _SOURCE_INTEGER.sub(
        lambda match: REDACTED_PLACEHOLDER if has_list_argument or len(match[0]) > 1 else match[0], line
    )


def redact_argument_integers(name: str, value: str) -> str:
    """Remove the whole numbers from the text of a scalar argument, unless it describes a shape or a setting."""

    def redact_number(match: re.Match[str]) -> str:
        number = float(match[0].replace(",", ""))
        return (
            REDACTED_PLACEHOLDER
            if number.is_integer() and (abs(number) >= 10 or name in _INDEX_ARGUMENTS)
            else match[0]
        )

    return value if name in _STRUCTURAL_ARGUMENTS else re.sub(rf"(?<![\w.]){_NUMBER_PATTERN}", redact_number, value)


class TextRedactor:
    """With `redacts_floats`, floating-point numbers are redacted too: an embedding's extremes identify its token."""

    def __init__(self, redacts_floats: bool, argument_names: Iterable[str] = ()) -> None:
        """In "NAME is 3", NAME is taken for an argument only if it is in `argument_names`."""
        self.redacts_floats, self._argument_names = redacts_floats, set(argument_names)

    @property
    def notice(self) -> str:
        withheld = "Integer values are withheld"
        if self.redacts_floats:
            withheld += ", statistics are rounded to powers of ten and errors to one digit"
        return f"{withheld}, so that inputs such as token ids cannot be recovered. The terminal shows them."

    def _coarsen_numeric_literal(self, literal: str) -> str:
        number = float(literal.replace(",", "").removesuffix("%"))
        is_integer = number.is_integer() and not literal.endswith("%")
        if not math.isfinite(number) or not (self.redacts_floats or (is_integer and abs(number) >= 10)):
            return literal
        if literal.endswith("%"):
            return f"{round_to_one_significant_digit(number):g}%"
        if re.fullmatch(r"\de-\d+|0\.0*1", literal):  # A threshold.
            return literal
        if re.fullmatch(r"\d\.\de-\d+", literal):  # An error.
            return f"{number:.0e}"
        return f"~{math.copysign(float(f'1e{round(math.log10(abs(number)))}'), number):g}" if number else literal

    def iter_redaction_replacements(self, text: str) -> Iterator[tuple[int, int, str]]:
        """Yield the start, the end and the new text of each range to replace, in order."""
        position = 0
        while match := _TOKEN_PATTERN.search(text, position):
            position, name = match.end(), match["name"]
            if name and (text[match.end("name")] == "=" or name in self._argument_names):
                yield *match.span("values"), redact_argument_integers(name, match["values"])
            elif name:
                position = match.start("values")
            elif match["factor"] and self.redacts_floats:
                yield *match.span(), f"~{_round_ratio_for_redaction(float(match['factor'].replace(',', ''))):.10g}"
            elif literal := match["number"] or match["scientific"]:
                yield *match.span(), self._coarsen_numeric_literal(literal)

    def redact_numbers_in_text(self, text: str) -> str:
        for start, end, replacement in reversed(list(self.iter_redaction_replacements(text))):
            text = text[:start] + replacement + text[end:]
        return text


def create_redactor(result: object) -> TextRedactor:
    """Return the redactor for the result of an analysis. If it refers to no run, floats are redacted."""
    runs = [run for name in ("run", "reference", "suspect") if isinstance(run := getattr(result, name, None), Run)]
    argument_names = (name for culprit in getattr(result, "culprits", ()) for name in culprit.arguments)
    return TextRedactor(not runs or may_contain_integer_tensors(runs), argument_names)
