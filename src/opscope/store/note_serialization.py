"""Convert notes to and from a stream's metadata, and infer the codes that earlier releases did not store."""

from collections.abc import Sequence

from opscope.store.coded_user_notes import UNMATCHED_CODES, Note, NoteCode
from opscope.store.stream_metadata_schema import RunMetadata


def serialize_notes(notes: Sequence[Note]) -> RunMetadata:
    return {
        "notes": [note.text for note in notes],
        "note_codes": [note.code.value for note in notes],
        "note_subjects": [note.subject for note in notes],
        "unmatched_filters": [note.text for note in notes if note.code in UNMATCHED_CODES],
    }


def deserialize_notes(metadata: RunMetadata) -> list[Note]:
    """Return the notes in `metadata`. A code that only a later release defines becomes `GENERAL`."""
    texts = metadata.get("notes", [])
    if "note_codes" not in metadata:
        return [_infer_legacy_note(text, metadata) for text in texts]
    codes = (NoteCode(code) if code in NoteCode else NoteCode.GENERAL for code in metadata["note_codes"])
    return list(map(Note, texts, codes, metadata.get("note_subjects", [""] * len(texts))))


def list_unrecorded_work_notes(metadata: RunMetadata) -> list[str]:
    """Return a sentence for each part of the program that ran and was not recorded."""
    if "unobserved_work" in metadata:
        return metadata["unobserved_work"]
    # Releases up to 0.4.0 store these sentences only among their notes.
    return [text for text in metadata.get("notes", []) if "unrecorded" in text]


def _infer_legacy_note(text: str, metadata: RunMetadata) -> Note:
    """Classify a note without a stored code. The phrases are those of earlier releases, so they must not change."""
    is_about_rule = text.startswith("The rule")
    if text in metadata.get("unmatched_filters", []):
        code = NoteCode.UNMATCHED_RULE if is_about_rule else NoteCode.UNMATCHED_FILTER
        return Note(text, code, text.partition(" matched no")[0])
    if is_about_rule:
        return Note(text, NoteCode.UNAPPLIED_RULE)
    if text in list_unrecorded_work_notes(metadata):
        return Note(text, NoteCode.UNOBSERVED_WORK)
    return Note(text, NoteCode.TENSOR_SIZE_LIMIT if "over a size cap" in text else NoteCode.GENERAL)
