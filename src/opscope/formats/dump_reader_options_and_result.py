"""The options that every dump reader takes, and the result that it returns."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from opscope.recording.dump_item_types import DumpItem


@dataclass(frozen=True)
class ImportOptions:
    """Options for reading a dump, as set by the flags of `opscope import`."""

    ieb_numbering: str | None = None
    device_layout: bool = False
    skip_damaged: bool = False


class DumpedStep(NamedTuple):
    step_index: int
    items: Iterable[DumpItem]


class UnobservedWorkNote(str):
    """A note about a computation that the dump does not contain. No analysis reports a pass for a dump with such a
    note.
    """


@dataclass
class ParsedDump:
    """The result of a dump reader: the steps of each rank, and metadata."""

    format: str
    """The display name of the format, such as "MindSpore dump"."""
    framework: str
    ranks: Mapping[int, Iterable[DumpedStep]]
    """The steps of each rank in ascending order. They are generated lazily."""
    estimated_tensor_count: int
    """The total for the progress bar."""
    version: str | None = None
    is_partial: bool = False
    """Whether some operators were omitted, so that a tensor without a known producer may have been computed."""
    significant_digits: int | None = None
    """The precision of the dump's numbers, if they were written as text."""
    notes: list[str] = field(default_factory=list)
    """A reader may append notes while its steps are iterated."""
