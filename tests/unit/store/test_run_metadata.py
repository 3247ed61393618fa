"""Tests for the validation of `stream.json`."""

import contextlib
from pathlib import Path

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from opscope.errors import RunError
from opscope.store.stream_metadata_schema import RunMetadata, parse_run_metadata

PATH = Path("run/streams/rank-0/stream.json")
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=4),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(st.text(max_size=4), children, max_size=3),
    max_leaves=5,
)


def test_unknown_keys_are_kept():
    content = {"rank": 1, "options": {"new_option": 2}, "new_key": [3]}
    assert parse_run_metadata(content, PATH) == content


def test_a_file_name_that_is_not_utf8_is_accepted():
    content = {"program": "\udcff.py", "notes": ["\udcff"], "runtime_nodes": {"\udcff": {}}}
    assert parse_run_metadata(content, PATH) == content


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ({"rank": "0"}, r"Expected `int`, got `str` - at `\$\.rank`"),
        ({"state": "paused"}, r"'paused' - at `\$\.state`"),
        ({"notes": [1]}, r"\$\.notes\[0\]"),
        ({"process": {"attempt": -1}}, r"\$\.process\.attempt"),
        ({"notes": ["a"], "note_codes": []}, "'note_codes' has length 0, and 'notes' has 1"),
        ({"codec": "h264"}, "not from opscope"),
    ],
)
def test_the_error_names_the_file_and_the_invalid_key(content, expected_message):
    with pytest.raises(RunError, match=f"{PATH} is damaged.*{expected_message}"):
        parse_run_metadata(content, PATH)


@seed(0)
@settings(deadline=None, database=None)
@given(st.dictionaries(st.sampled_from([*RunMetadata.__annotations__, "\ud800"]), JSON_VALUES, max_size=3))
def test_any_json_object_is_accepted_or_raises_run_error(content):
    with contextlib.suppress(RunError):
        assert parse_run_metadata(content, PATH).keys() == content.keys()
