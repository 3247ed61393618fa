"""Render the report rows that list what was examined, the coverage gaps, and how to close them."""

from dataclasses import replace

from rich.console import RenderableType

from opscope.analysis.coverage_gaps import CoverageGap
from opscope.analysis.recorded_content_counts import Coverage
from opscope.report import formatters


def list_coverage_gap_remedies(gaps: list[CoverageGap]) -> list[str]:
    return list(dict.fromkeys(gap.remedy for gap in gaps))


def render_coverage_rows(
    coverage: Coverage, gaps: list[CoverageGap], has_finding: bool
) -> list[tuple[str, RenderableType | None]]:
    descriptions = [gap.description for gap in gaps]
    # The gaps already describe an incomplete run, and some of them are also stored as notes.
    examined = replace(coverage, state="complete", notes=[note for note in coverage.notes if note not in descriptions])
    return [
        ("Examined", formatters.describe_coverage(examined)),
        ("Not examined", formatters.render_text_line_group(descriptions)),
        ("Next steps", None if has_finding else formatters.render_text_line_group(list_coverage_gap_remedies(gaps))),
    ]
