"""`Note`: a message for the user, with a code so that no logic depends on its wording."""

from enum import StrEnum
from typing import NamedTuple


class NoteCode(StrEnum):
    """The values are stored in `stream.json`, so they must not change."""

    GENERAL = "general"
    UNOBSERVED_WORK = "unobserved_work"
    """A part of the program ran and was not recorded."""
    STOPPED_EARLY = "stopped_early"
    OBSERVATION_ERROR = "observation_error"
    """Exposing a model's intermediate values changed its outputs."""
    TENSOR_SIZE_LIMIT = "tensor_size_limit"
    """Tensors over a size limit were stored as statistics only."""
    UNMATCHED_FILTER = "unmatched_filter"
    """A filter matched nothing in this process. It may have matched in another."""
    UNMATCHED_RULE = "unmatched_rule"
    """A watchpoint rule matched no tensor in this process. It may have matched in another."""
    UNAPPLIED_RULE = "unapplied_rule"
    """A watchpoint rule failed, or could not be evaluated on all tensors in its scope."""
    RERUN_UNAVAILABLE = "rerun_unavailable"
    """A comparison used error budgets for operators that it could not rerun."""


UNMATCHED_CODES = (NoteCode.UNMATCHED_FILTER, NoteCode.UNMATCHED_RULE)
RULE_CODES = (NoteCode.UNMATCHED_RULE, NoteCode.UNAPPLIED_RULE)


class Note(NamedTuple):
    text: str
    code: NoteCode = NoteCode.GENERAL
    subject: str = ""
    """The filter or rule of a note in `UNMATCHED_CODES`. Unlike `text`, it is the same in every process."""


def make_early_stop_note(reason: str) -> Note:
    return Note(f"Recording stopped early: {reason}.", NoteCode.STOPPED_EARLY)
