"""Compute the summary of a run that `opscope show` prints."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import partial

from opscope.analysis.recorded_content_counts import Coverage, count_recorded_ops_and_tensors
from opscope.analysis.task_executors import LOCAL_EXECUTOR, TaskExecutor
from opscope.formats.importer.directory_listing import list_files
from opscope.store import local_and_remote_paths
from opscope.store.hit_and_summary_events import read_summaries
from opscope.store.run_reader import Run


@dataclass(frozen=True)
class RunOverview:
    """The size and contents of a run. The field names are JSON keys."""

    path: str
    program: str | None
    framework: str | None
    created: str | None
    bytes: int
    has_tensors: bool
    coverage: Coverage
    phases: dict[str, int]
    types: dict[str, int]
    non_finite_tensors: int
    summaries: dict[str, int]
    """The number of summaries for each tag."""


def _count_rank_ops_by_phase_and_type(run: Run, rank: int) -> dict[str, Counter[str]]:
    """Count the operators of `rank` by phase and by type, its summaries by tag, and its non-finite scans."""
    counts: dict[str, Counter[str]] = {"phase": Counter(), "type": Counter()}
    for chunk in run.iter_table_chunks("ops", list(counts), rank):
        for column, counter in counts.items():
            counter.update({row["values"]: row["counts"] for row in chunk[column].value_counts().to_pylist()})
    tags = (summary.tag for stream in run.get_rank_streams(rank) for summary in read_summaries(stream.path, rank))
    return counts | {"tag": Counter(tags), "scans": Counter(non_finite=len(run.find_non_finite_scan_ids(rank)))}


def _compute_directory_size(path: local_and_remote_paths.StorageLocation) -> int:
    if isinstance(path, local_and_remote_paths.RemotePath):
        return sum(map(local_and_remote_paths.get_file_size, local_and_remote_paths.iter_files_recursively(path)))
    return sum((directory / name).stat().st_size for directory, names in list_files(path).items() for name in names)


def compute_run_overview(run: Run, executor: TaskExecutor = LOCAL_EXECUTOR) -> RunOverview:
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for rank_counts in executor.map_tasks(partial(_count_rank_ops_by_phase_and_type, run), run.ranks):
        for name, counter in rank_counts.items():
            counts[name].update(counter)
    metadata = run.metadata
    return RunOverview(
        str(run.path),
        metadata.get("program"),
        f"{metadata['framework']} {metadata.get('framework_version') or ''}".strip()
        if "framework" in metadata
        else None,
        metadata.get("dump") or run.manifest.get("created"),
        _compute_directory_size(run.path),
        run.has_tensors,
        count_recorded_ops_and_tensors(run, executor),
        dict(counts["phase"]),
        dict(counts["type"].most_common()),
        counts["scans"].total(),
        dict(counts["tag"]),
    )
