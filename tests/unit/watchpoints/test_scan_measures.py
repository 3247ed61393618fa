"""A property test that rules give the same hits while recording and on the stored run."""

import math
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import opscope
from opscope.analysis.rule_prefilter import can_prefilter_watchpoint_rules
from opscope.watchpoints.rule_engine import COMPARISON_OPERATORS
from opscope.watchpoints.rule_parser import parse_rules
from opscope.watchpoints.scan_measures import SCAN_MEASURE_NAMES

# The thresholds are among the elements, so that measures often equal them.
THRESHOLDS = st.sampled_from((-2.0, 0.0, 1.0, 2.0, 3.0))
ELEMENTS = THRESHOLDS | st.sampled_from((math.nan, math.inf, -math.inf, 1e308, -1e308)) | st.floats(-4, 4)
DTYPES = st.sampled_from((torch.float64, torch.float32, torch.float16))


def summarize_hits(hits):
    return sorted((hit.rule, hit.role, hit.op, hit.count, hit.measured) for hit in hits)


@pytest.mark.parametrize("measure", sorted(SCAN_MEASURE_NAMES))
@settings(max_examples=8)
@given(st.lists(st.lists(ELEMENTS, max_size=4), min_size=1, max_size=4), DTYPES, THRESHOLDS)
def test_live_and_stored_evaluation_agree(measure, element_lists, dtype, threshold):
    tensors = [torch.tensor(elements, dtype=dtype) for elements in ([1.0], *element_lists)]
    rules = [f"{measure} {relation} {threshold}" for relation in COMPARISON_OPERATORS]
    assert can_prefilter_watchpoint_rules(parse_rules(rules))
    with tempfile.TemporaryDirectory() as directory:
        run_path = Path(directory) / "run"
        with opscope.record(run_path, watch=rules):
            for tensor in tensors:
                tensor * 2
        live_hits = opscope.open_run(run_path).hits
        assert live_hits
        # One rule at a time, since the prefilter keeps an operator if any rule may hit it.
        stored_hits = [hit for rule in rules for hit in opscope.watch(run_path, rule).hits]
    assert summarize_hits(stored_hits) == summarize_hits(live_hits)
