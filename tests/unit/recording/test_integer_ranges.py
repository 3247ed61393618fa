"""Tests of the set type behind `--steps` and `--ranks`."""

from opscope.recording.options import _parse_integer_ranges


def test_only_open_ranges_are_truncated():
    assert str(_parse_integer_ranges("0,5-8,100-").reduce_open_ranges_to_start()) == "0,5-8,100"
