"""Tests that notes keep their codes in `stream.json`, and that the notes of earlier releases get theirs."""

import json
import shutil

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from support.run_helpers import DATA_DIRECTORY

import opscope
from opscope.store.coded_user_notes import Note, NoteCode
from opscope.store.note_serialization import deserialize_notes, serialize_notes

LEGACY_NOTE_CODES = {
    "Something was left unrecorded: KeyError(0) at a.py:1.": NoteCode.UNOBSERVED_WORK,
    "2 tensors were over a size cap; their statistics are kept.": NoteCode.TENSOR_SIZE_LIMIT,
    "Summaries were left out, since they reached the size cap.": NoteCode.GENERAL,
    "The rule `f` raised KeyError(0), and was turned off.": NoteCode.UNAPPLIED_RULE,
    "The rule `nan in head` matched no tensor.": NoteCode.UNAPPLIED_RULE,
    "The rules saw nothing: the light mode needs a PyTorch program with a backward pass.": NoteCode.UNAPPLIED_RULE,
}
"""Notes in the wording of release 0.4.0."""


@pytest.fixture
def archived_run_directory(tmp_path):
    shutil.unpack_archive(DATA_DIRECTORY / "stored_runs" / "version-1.zip", tmp_path)
    return tmp_path / "healthy"


def write_stream_metadata(run_directory, rank, **changes):
    """Write the metadata of `rank` as that of rank 0 with `changes`, copying the stream if it does not exist."""
    source, destination = run_directory / "streams/rank-0", run_directory / f"streams/rank-{rank}"
    if not destination.exists():
        shutil.copytree(source, destination)
    metadata = json.loads((source / "stream.json").read_text()) | {"rank": rank} | changes
    (destination / "stream.json").write_text(json.dumps(metadata))


@seed(0)
@settings(deadline=None, database=None)
@given(st.lists(st.builds(Note, st.sampled_from(list(LEGACY_NOTE_CODES)), st.sampled_from(NoteCode), st.text())))
def test_notes_round_trip_through_json_regardless_of_their_wording(notes):
    assert deserialize_notes(json.loads(json.dumps(serialize_notes(notes)))) == notes


def test_a_code_of_a_later_release_becomes_general():
    assert deserialize_notes({"notes": ["The rule"], "note_codes": ["new_code"]}) == [Note("The rule")]


def test_notes_of_an_archived_run_get_codes_from_their_wording(archived_run_directory):
    write_stream_metadata(archived_run_directory, 0, notes=list(LEGACY_NOTE_CODES))
    run = opscope.open_run(archived_run_directory)
    assert run.notes == list(LEGACY_NOTE_CODES)
    assert {note.text: note.code for note in run.coded_notes} == LEGACY_NOTE_CODES
    gap_codes = (NoteCode.UNAPPLIED_RULE, NoteCode.UNOBSERVED_WORK)
    assert set(opscope.watch(run).notes) == {text for text, code in LEGACY_NOTE_CODES.items() if code in gap_codes}


def test_metadata_keys_yield_coded_notes(archived_run_directory):
    write_stream_metadata(archived_run_directory, 0, state="incomplete", reason="disk full", observation_error=1e-3)
    codes = [note.code for note in opscope.open_run(archived_run_directory).coded_notes]
    assert codes == [NoteCode.STOPPED_EARLY, NoteCode.OBSERVATION_ERROR]


def test_the_key_unobserved_work_overrides_the_wording():
    metadata = {"notes": ["A file is named unrecorded.", "No statistics."], "unobserved_work": ["No statistics."]}
    assert [note.code for note in deserialize_notes(metadata)] == [NoteCode.GENERAL, NoteCode.UNOBSERVED_WORK]


@pytest.mark.parametrize("has_codes", [False, True])
def test_an_unmatched_filter_is_reported_only_if_it_matched_in_no_rank(archived_run_directory, has_codes):
    filter_notes = [
        Note(f"The filter ids=99 matched nothing: the last id was {last_id}.", NoteCode.UNMATCHED_FILTER, "ids=99")
        for last_id in (5, 6)
    ]
    rule_note = Note("The rule `nan in head` matched no tensor.", NoteCode.UNMATCHED_RULE, "nan in head")
    for rank, notes in enumerate([[filter_notes[0], rule_note], [filter_notes[1]]]):
        metadata = serialize_notes(notes)
        if not has_codes:
            del metadata["note_codes"], metadata["note_subjects"]
        write_stream_metadata(archived_run_directory, rank, **metadata)
    assert opscope.open_run(archived_run_directory).notes == [note.text for note in filter_notes]
