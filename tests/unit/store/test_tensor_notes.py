"""Tests that the codes of tensor notes match those in stored runs."""

import pyarrow as pa
import pyarrow.compute as pc

from opscope.store.tensor_note_codes import TensorNoteCode, format_unreadable_tensor_note


def test_not_read_selects_new_and_stored_notes():
    notes = pa.array(
        [format_unreadable_tensor_note("unknown dtype"), "not read: its file is damaged", "not dumped", None]
    )
    assert pc.starts_with(notes, TensorNoteCode.NOT_READ).to_pylist() == [True, True, False, None]


def test_not_dumped_equals_the_stored_note():
    assert TensorNoteCode.NOT_DUMPED == "not dumped"
