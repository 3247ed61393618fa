"""Render the report of `opscope watch`."""

from collections.abc import Iterator, Sequence

from opscope.analysis.stored_run_watchpoints import WatchResult
from opscope.report.coverage_gaps import list_coverage_gap_remedies
from opscope.store.hit_and_summary_events import Hit
from opscope.text.plurals_and_suggestions import format_count

_MAX_DISPLAYED_HITS = 20


def format_watchpoint_hit_lines(hits: Sequence[Hit]) -> Iterator[str]:
    for hit in hits[:_MAX_DISPLAYED_HITS]:
        yield f"{hit}" + f" {hit.count:,} occurrences, until step {hit.last_step}." * (hit.count > 1)
    if len(hits) > _MAX_DISPLAYED_HITS:
        yield f"And hits in {format_count(len(hits) - _MAX_DISPLAYED_HITS, 'more location')}."
    yield from [] if hits else ["No hits."]


def format_watch_result_lines(result: WatchResult) -> list[str]:
    if result.verdict != "inconclusive":
        return [*format_watchpoint_hit_lines(result.hits), *result.notes]
    title = "Inconclusive: part of the program was not examined. The rest has no hits."
    return [title, *result.notes, *list_coverage_gap_remedies(result.gaps)]
