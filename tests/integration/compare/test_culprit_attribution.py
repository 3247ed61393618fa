"""Tests that `compare` reports the marked culprit of each pair in tests/data/cases/pairs, and none if it is healthy."""

import inspect
import re

import pytest
import torch
from injection.trials import compare_with_both_methods
from support.pairs import faulty_functions, faulty_models, healthy_pairs  # noqa: F401
from support.pairs.case_registry import CASES
from support.run_helpers import record_strictly

import opscope

# Only tensors can match the values of these different programs.
UNMATCHED_BY_STATISTICS = ("batch_size", "layernorm_port_unbiased")
DRIFTING_PAIRS = ("precision_generation", "precision_long_adam")


def parametrize_pairs(kind):
    cases = [(name, dtypes) for name, case in CASES.items() if case[1] == kind for dtypes in case[2]]
    return pytest.mark.parametrize(("name", "dtypes"), cases, ids=[f"{name}-{dtypes[1]}" for name, dtypes in cases])


def record_pair(directory, name, dtypes):
    for is_suspect, dtype in enumerate(dtypes):
        torch.manual_seed(0)
        program = CASES[name][0](bool(is_suspect), dtype)
        with record_strictly(directory / str(is_suspect), tensors=True):
            program()
    return directory / "0", directory / "1"


def is_expected_culprit(culprit, function, expected):
    source, first_line = inspect.getsourcelines(function)
    marked_lines = {
        line_number for line_number, line in enumerate(source, first_line) if line.rstrip().endswith("# culprit")
    }
    op = culprit.op
    attributes = vars(op) | {"cause": culprit.cause, "where": op.name if op.type == "parameter" else op.module}
    matches = (
        re.search(expected[key], "" if attributes[key] is None else str(attributes[key]))
        for key in attributes.keys() & expected
    )
    return all(matches) and (
        not marked_lines or not marked_lines.isdisjoint((op.line, getattr(culprit.counterpart, "line", None)))
    )


@parametrize_pairs("fault")
def test_the_fault_is_the_first_culprit(tmp_path, name, dtypes):
    function, _, _, expected = CASES[name]
    count = expected.get("count", 1)
    for method, result in compare_with_both_methods(*record_pair(tmp_path, name, dtypes)):
        if method == "statistics" and name in UNMATCHED_BY_STATISTICS and result.verdict == "inconclusive":
            assert "--tensors" in result.gaps[0].remedy
            continue
        assert sum(is_expected_culprit(finding, function, expected) for finding in result.culprits[:count]) == count, (
            method,
            result,
        )


@parametrize_pairs("healthy")
def test_a_healthy_pair_agrees(tmp_path, name, dtypes):
    for method, result in compare_with_both_methods(*record_pair(tmp_path, name, dtypes)):
        is_undecidable = name in DRIFTING_PAIRS or (method == "statistics" and name.startswith("time_major"))
        assert result.verdict in ("identical", "rounding", *["inconclusive"] * is_undecidable), (method, result)


@parametrize_pairs("unrelated")
def test_unrelated_runs_are_rejected(tmp_path, name, dtypes):
    with pytest.raises(opscope.RunError, match=r"too little in common|nothing to examine"):
        opscope.compare(*record_pair(tmp_path, name, dtypes))
