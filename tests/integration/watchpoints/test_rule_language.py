"""Tests of the rule parser, and of rule measures against the values that MindSpore reports."""

import contextlib
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.run_helpers import SAMPLES_DIRECTORY, record_strictly, run_cli, write_script

import opscope
from opscope.text.plurals_and_suggestions import parse_word_set
from opscope.watchpoints.rule_keywords_and_types import MEASURE_ARGUMENT_COUNTS, PRESETS, ROLES
from opscope.watchpoints.rule_parser import parse_rule, parse_rules

MINDSPORE_RESULTS_PATH = SAMPLES_DIRECTORY / "v2.0_watchpoints.json"
MEASURE_BY_MINDSPORE_NAME = {
    "abs_mean": "abs_mean", "max_min": "span", "sd": "std", "zero_percentage": "zeros",
    "abs_mean_update_ratio": "change", "max": "max", "min": "min", "mean": "mean",
}  # fmt: skip


def translate_watchpoint(watchpoint):
    """Return the rule text for a MindSpore `watchpoint`, and the measure label of each of its threshold parameters."""
    code, parameters = watchpoint["code"], {name: value for name, value in watchpoint["params"] if value is not None}
    if code in (0, 1, 13):
        return {0: "nan", 1: "inf", 13: "nonfinite"}[code], {}
    if code == 20:
        return f"moved({parameters['rtol']}, {parameters['atol']}) == 0", {}
    predicates, labels = [], {}
    share = f"share({parameters.get('range_start_inclusive')}, {parameters.get('range_end_inclusive')})"
    for name, bound in parameters.items():
        measure, _, relation = (watchpoint["condition"] if name == "param" else name).rpartition("_")
        if relation in ("gt", "lt", "ge"):
            labels[name] = MEASURE_BY_MINDSPORE_NAME.get(measure, share)
            predicates.append(f"{labels[name]} { {'gt': '>', 'lt': '<', 'ge': '>='}[relation] } {bound}")
    return " or ".join(predicates), labels


@pytest.mark.skipif(not MINDSPORE_RESULTS_PATH.exists(), reason="the shared samples are not beside this checkout")
def test_hits_and_measured_values_match_mindspore(tmp_path):
    samples = json.loads(MINDSPORE_RESULTS_PATH.read_text())
    rules = [translate_watchpoint(item) for item in samples["watchpoints"]]
    texts = [f"{text} on outputs type clone" for text, _ in rules]
    compared_count = 0
    for name, steps in samples["tensors"].items():
        arrays = [np.array(item, np.float32) for item in (steps["previous"], steps["current"]) if item is not None]
        with record_strictly(tmp_path / name, watch=texts, tensors=True, on_hit="save") as recording:
            for values in arrays:
                torch.from_numpy(values).clone()
                recording.step()
        last_step, run = len(arrays) - 1, opscope.open_run(tmp_path / name)
        stored_hits = opscope.watch(run, texts).hits
        assert sorted((hit.rule, hit.count, hit.last_step) for hit in stored_hits) == sorted(
            (hit.rule, hit.count, hit.last_step) for hit in run.hits
        )
        for text, (_, labels), watchpoint in zip(texts, rules, samples["watchpoints"], strict=True):
            mindspore_result = watchpoint["reported"].get(name)
            if mindspore_result and mindspore_result["error_code"] in (1, 2, 3):
                continue  # opscope evaluates the finite elements, whereas MindSpore returns an error code.
            is_hit = any(hit.rule == text and hit.last_step == last_step for hit in stored_hits)
            # opscope likewise uses the elements that were finite in the previous step.
            if name != "prevnan" or watchpoint["code"] != 19:
                assert is_hit == bool(mindspore_result and not mindspore_result["error_code"]), (name, text)
            for parameter, label in labels.items() if is_hit and mindspore_result else ():
                measured_values = []
                opscope.watch(
                    run,
                    opscope.Rule(
                        lambda t, m=label, measured_values=measured_values: measured_values.append(
                            t.share(0, 1) if "(" in m else getattr(t, m)
                        ),
                        "type clone",
                    ),
                    text,
                )
                assert measured_values[-1] == pytest.approx(
                    mindspore_result["params"][parameter]["actual"], rel=1e-6, abs=1e-12
                ), (
                    name,
                    label,
                )
                compared_count += 1
    assert compared_count > 50


def test_a_tensor_with_nan_gets_a_verdict_on_its_finite_elements(out):
    with record_strictly(out):
        torch.tensor([float("nan"), -1, 0, 4]).clone()
    (hit,) = opscope.watch(out, "max > 3.5 and mean == 1 and zeros == 25 type clone").hits
    assert hit.measured == {"max": 4, "mean": 1, "zeros": 25}


@pytest.mark.parametrize(
    ("text", "invalid_token", "suggestion"),
    [
        ("maz > 1e4", "maz", "max"),
        ("max >> 3", ">", "a number"),
        ("max = 3", "=", "=="),
        ("max > 1e4 im blocks", "im", "Choose from"),
        ("max > 1e4 on weigths", "weigths", "weights"),
        ("nan during froward", "froward", "forward"),
        ("nan then rase", "rase", "raise"),
        ("max > nan", "nan", "nonfinite"),
        ("share(3, 1) > 5", "1", "lower bound is at most its upper bound"),
        ("nan in a in b", "in", "commas"),
        ("harmful_nan in blocks", "in", "whole program"),
        ("(nan or inf", "", "needs a closing parenthesis here."),
        ("max >", "", "a number"),
    ],
)
def test_a_syntax_error_marks_the_invalid_token(text, invalid_token, suggestion):
    with pytest.raises(opscope.UsageError) as error:
        parse_rule(text)
    message, source_line, caret_line = str(error.value).splitlines()
    assert source_line[caret_line.index("^") : len(caret_line)] == invalid_token
    assert suggestion in message


def test_an_invalid_rule_is_rejected_before_the_job_starts(tmp_path, out):
    completed = run_cli("record", "-o", out, "--watch", "maz > 1", write_script(tmp_path, "print('started')"))
    assert (completed.returncode, completed.stdout, out.exists()) == (2, "", False)
    assert "maz > 1\n    ^^^" in completed.stderr


def test_case_spacing_precedence_and_separators():
    assert parse_rule("MAX>1 On Weight").condition == parse_rule("max > 1 on weights").condition
    assert [len(tests) for tests in parse_rule("min < 0 and (nan or inf) or zeros > 5%").condition] == [2, 2, 1]
    assert [rule.text for rule in parse_rules("nan;\r\n inf ;")] == ["nan", "inf"]
    assert parse_rule("unchanged").scope.roles == ("parameter",) != parse_rule("unchanged on buffers").scope.roles


RULE_TOKENS = [
    *MEASURE_ARGUMENT_COUNTS,
    *PRESETS,
    *ROLES,
    *parse_word_set("( ) , > <= 1 -2e3 and or in on type then log [a ' *"),
]


@given(st.lists(st.sampled_from(sorted(RULE_TOKENS)) | st.text(max_size=3), max_size=9))
def test_any_text_parses_or_raises_usage_error(given):
    with contextlib.suppress(opscope.UsageError):
        rule = parse_rule(" ".join(given))
        assert rule.condition
        assert rule.scope.matches_location("a.b", "aten.mm", ["n"], "forward") in (True, False)
