"""Tests of importing MindSpore's summary event files, on a sample that MindSpore 2.10 wrote."""

import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.dump_fuzzer import are_arrays_identical, assert_fails_safely, draw_corrupted_bytes, read_all_arrays
from support.run_helpers import SAMPLES_DIRECTORY, needs_samples, run_cli

import opscope
from opscope.errors import DumpError
from opscope.formats.mindspore import summary_reader

pytestmark = needs_samples
SAMPLE_DIRECTORY = SAMPLES_DIRECTORY / "v2.10_summary"
FILE_NAME = "events.out.events.summary.1798909508.0.host_MS"


def write_event_file(directory, data):
    (directory / FILE_NAME).write_bytes(data)
    return directory / FILE_NAME


def test_the_sample_has_the_expected_values():
    values_by_key = {
        (entry.tag, entry.kind, entry.step): entry.values[0] for entry in opscope.open_run(SAMPLE_DIRECTORY).summaries
    }
    assert len(values_by_key) == 12
    for step in (1, 2):
        y = 2 * step * np.arange(12, dtype=np.float32).reshape(3, 4)
        assert values_by_key["loss", "scalar", step] == y.sum() and are_arrays_identical(
            values_by_key["act", "tensor", step], y
        )
        np.testing.assert_allclose(
            values_by_key["act", "histogram", step], [[0, 11 * step, 6], [11 * step, 22 * step, 6]]
        )
    image = (np.arange(32).reshape(2, 4, 4) / 32 * 255).astype(np.uint8)
    assert are_arrays_identical(
        values_by_key["picture", "image", 1], np.hstack(image)[None, :, :, None].repeat(3, axis=3)
    )
    assert values_by_key["nonfinite", "histogram", 2][:, 2].sum() == 3 and values_by_key["zero", "scalar", 2] == 0
    assert values_by_key["ints", "tensor", 2].tolist() == [1, -2, 16777216]


def test_show_and_tensorboard(tmp_path):
    assert "loss" in run_cli("show", SAMPLE_DIRECTORY).stdout
    assert opscope.write_tensorboard(SAMPLE_DIRECTORY, tmp_path) >= 12


def test_a_truncated_record_is_dropped_with_a_note(tmp_path):
    run = opscope.open_run(write_event_file(tmp_path, (SAMPLE_DIRECTORY / FILE_NAME).read_bytes()[:-9]))
    assert {entry.step for entry in run.summaries} == {1} and "is truncated" in run.notes[0]


def test_a_checksum_mismatch_is_reported_or_skipped(tmp_path):
    data = bytearray((SAMPLE_DIRECTORY / FILE_NAME).read_bytes())
    data[100] ^= 1
    with pytest.raises(DumpError, match=f"{FILE_NAME}: the record at byte .* fails its checksum"):
        opscope.open_run(write_event_file(tmp_path, data))
    assert {entry.step for entry in opscope.open_run(tmp_path, skip_damaged=True).summaries} == {2}


@given(st.data())
def test_fuzzed_frames_yield_only_original_values(tmp_path_factory, data):
    file = write_event_file(
        tmp_path_factory.getbasetemp(), data.draw(draw_corrupted_bytes((SAMPLE_DIRECTORY / FILE_NAME).read_bytes()))
    )
    expected = read_all_arrays(summary_reader, SAMPLE_DIRECTORY)
    with assert_fails_safely():
        assert all(map(are_arrays_identical, read_all_arrays(summary_reader, file), expected))


@given(st.data())
def test_fuzzed_payloads_with_valid_checksums(tmp_path_factory, data):
    *_, (_, payload) = summary_reader._read_checksummed_event_records(
        SAMPLE_DIRECTORY / FILE_NAME, summary_reader.ImportOptions(), []
    )
    payload = data.draw(draw_corrupted_bytes(payload))
    parts = (struct.pack("<Q", len(payload)), payload)
    record = b"".join(part + struct.pack("<I", summary_reader._compute_masked_crc32c(part)) for part in parts)
    with assert_fails_safely():
        assert all(
            array.size < 1000
            for array in read_all_arrays(summary_reader, write_event_file(tmp_path_factory.getbasetemp(), record))
        )
