"""The result of an export: what was written, converted and omitted."""

import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opscope.text.plurals_and_suggestions import format_count

_MAX_EXAMPLES = 3


@dataclass
class ExportResult:
    path: Path
    format: str
    operators: int = 0
    tensors: int = 0
    """The number of tensors written, as elements or as statistics."""
    files: int = 0
    converted: dict[str, int] = field(default_factory=dict)
    """The number of tensors for each lossless conversion, such as `float8_e4m3fn to float32`."""
    left_out: dict[str, list[str]] = field(default_factory=dict)
    """For each reason, the tensors whose elements or statistics are missing."""
    notes: list[str] = field(default_factory=list)

    def convert(self, how: str) -> None:
        """Count one tensor for the conversion described by `how`."""
        self.converted[how] = self.converted.get(how, 0) + 1

    def leave_out(self, tensor: str, reason: str) -> None:
        """Record that `tensor` was omitted because of `reason`."""
        self.left_out.setdefault(reason, []).append(tensor)

    def lines(self) -> list[str]:
        """Return the report as lines of text."""
        quoted_path = shlex.quote(str(self.path))
        totals = f"{format_count(self.tensors, 'tensor')} of {format_count(self.operators, 'operator')}"
        lines = [f"exported {totals} as {self.format} into {quoted_path}"]
        lines += [f"Converted exactly: {count:,} from {conversion}." for conversion, count in self.converted.items()]
        for reason, tensors in self.left_out.items():
            remainder = f"; and {len(tensors) - _MAX_EXAMPLES:,} more" if len(tensors) > _MAX_EXAMPLES else ""
            lines.append(f"Left out, as {reason}: {'; '.join(tensors[:_MAX_EXAMPLES])}{remainder}.")
        return lines + self.notes

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"path": str(self.path)}
