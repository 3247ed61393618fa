"""The codes of the column `note` of the table `values`."""

from enum import StrEnum


class TensorNoteCode(StrEnum):
    """A note with a code is stored as `CODE` or `CODE: reason`, so the values must not change."""

    NOT_READ = "not read"
    """The tensor exists, and its elements could not be read."""
    NOT_DUMPED = "not dumped"
    """Another tool's dump refers to the tensor and does not contain it."""


def format_unreadable_tensor_note(reason: str) -> str:
    return f"{TensorNoteCode.NOT_READ}: {reason}"
