"""The options of an export, which come from flags or from another tool's dump settings."""

import re
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opscope.formats.mindspore.dump_names import STATISTIC_CATEGORIES
from opscope.recording.options import RecordingOptions
from opscope.text.plurals_and_suggestions import format_suggestions

if TYPE_CHECKING:
    from opscope.formats.exporter.operator_aliases import AliasFilter

CONTENT_CHOICES = ("tensors", "statistics", "both")
FORMATS_WITH_STATISTICS = ("mindspore", "csv")
HASH_CATEGORIES = ("md5", "hash")
"""The statistics that need a tensor's elements."""


@dataclass(frozen=True)
class ExportOptions:
    format: str
    output_directory: Path
    filter_options: RecordingOptions = field(default_factory=RecordingOptions)
    """Only the filters of these options are used."""
    ranks: Container[int] | None = None
    content: str | None = None
    """One of `CONTENT_CHOICES`, or None for the format's default."""
    overwrite: bool = False
    net_name: str = "Net"
    categories: Sequence[str] | None = None
    kernel_args: bool = True
    layout: str | None = None
    first_iteration: int = 0
    sample: int | None = None
    """Larger tensors are truncated to this many leading elements."""
    devices: Container[int] | None = None
    overflows: int | None = None
    """If set, export only operators with a non-finite output, and at most this many; 0 means no limit."""
    only_raised: bool = False
    only_last: bool = False
    """Export only the last step in which each model ran."""
    digits: int | None = None
    """The significant digits of a float in a text blob, or None for enough to round-trip it."""
    config: dict[str, Any] | None = None
    """The MindSpore dump config that these options were translated from."""


@dataclass
class TranslatedDumpSettings:
    """Another tool's dump settings, translated into opscope's options."""

    source: str
    recording_options: dict[str, Any]
    """Keyword arguments of `Options`, including `export` and `export_to`."""
    export_options: dict[str, Any]
    """Keyword arguments of `ExportOptions`, and optionally `io`."""
    filters: list["AliasFilter"] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """A sentence for each unsupported setting."""


def parse_net_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,255}", name) or name in ("execution_order", "graphs"):
        raise ValueError("use only letters, digits, - and _, and neither graphs nor execution_order")
    return name


def parse_statistic_categories(categories: Iterable[str]) -> list[str]:
    """Return the canonical names of the statistic `categories` in order, without duplicates. Raises ValueError."""
    normalized = (" ".join(category.lower().replace("_", " ").split()) for category in categories)
    names = [{"hash:md5": "md5", "hash:sha1": "hash"}.get(category, category) for category in normalized]
    if unknown_names := [name for name in names if name not in STATISTIC_CATEGORIES]:
        raise ValueError(
            f"{unknown_names[0]!r} is not a "
            f"statistic.{format_suggestions(unknown_names[0], STATISTIC_CATEGORIES, cutoff=0)}"
        )
    return list(dict.fromkeys(names))
