"""Find the ranks, graphs and iterations of a MindSpore dump, or of any directory inside one."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from opscope.errors import DumpError
from opscope.formats.dump_reader_options_and_result import DumpedStep, ImportOptions, ParsedDump
from opscope.formats.importer.directory_listing import DirectoryListing
from opscope.formats.mindspore import statistics_reader
from opscope.formats.mindspore.ascend_dump_file_parser import is_ascend_file_name
from opscope.formats.mindspore.dump_names import parse_tensor_file_name
from opscope.formats.mindspore.dumped_tensor_listing import MAPPING_FILE, read_json_object
from opscope.formats.mindspore.graph_file_parser import read_graph_iteration_numbers
from opscope.formats.mindspore.iteration_reader import CONSTANTS_DIRECTORY, RankDumpReader
from opscope.formats.mindspore.summary_reader import is_event_file_name, parse_event_file_rank, read_summaries
from opscope.store.hit_and_summary_events import Summary

_RANK_DIRECTORY_PATTERN = re.compile(r"(?:rank|device)_?([0-9]{1,9})", re.I)
_ITERATION_DIRECTORY_PATTERN = re.compile(r"(?:iteration_)?([0-9]{1,18})")


def _is_dump_file_name(name: str) -> bool:
    return (
        name.lower() in (MAPPING_FILE, statistics_reader.STATISTICS_FILE)
        or bool(parse_tensor_file_name(name))
        or is_ascend_file_name(name)
    )


def _find_rank_directory(directory: Path) -> tuple[Path, int]:
    """Return the rank directory above `directory`, and its rank. If it was renamed, assume rank 0 and three levels
    up.
    """
    candidates = (
        (ancestor, match)
        for ancestor in (directory, *list(directory.parents)[:4])
        if (match := _RANK_DIRECTORY_PATTERN.fullmatch(ancestor.name))
    )
    if candidate := next(candidates, None):
        return candidate[0], int(candidate[1][1])
    is_in_tree = directory.parent.name.isdecimal() and len(directory.parents) > 2
    return (directory.parents[2] if is_in_tree else directory), 0


def _is_filtered_dump(rank_directory: Path) -> bool:
    """Return whether the dump config in `rank_directory` selected only some operators."""
    file = rank_directory / ".dump_metadata" / "data_dump.json"
    settings = read_json_object(file).get("common_dump_settings") if file.is_file() else None
    return isinstance(settings, dict) and bool(settings.get("dump_mode") or settings.get("op_debug_mode"))


def _generate_step_per_dump_iteration(
    rank_reader: RankDumpReader, iterations: dict[int, DirectoryListing], summaries: Iterator[Summary]
) -> Iterator[DumpedStep]:
    """Yield a step for each of `iterations`. All `summaries` go into the first, since they carry their own step
    numbers.
    """
    for iteration in sorted(iterations):
        yield DumpedStep(
            iteration, itertools.chain(rank_reader.read_dump_items_of_iteration(iterations[iteration]), summaries)
        )


def _describe_repeated_graph_runs(rank_directory: Path, iterations: dict[int, DirectoryListing]) -> list[str]:
    """Return up to three notes about graphs that ran more than once in one iteration."""
    graph_ids = {directory.parent.name for files in iterations.values() for directory in files}
    run_counts = Counter(
        (graph_id, iteration)
        for graph_id in sorted(graph_ids)
        for iteration in read_graph_iteration_numbers(rank_directory, graph_id)
    )
    return [
        f"Graph {graph_id} ran {count} times under the iteration number {iteration}, and these runs form one step."
        for (graph_id, iteration), count in run_counts.items()
        if count > 1 and iteration in iterations
    ][:3]


def read_dump(path: Path, listing: DirectoryListing, import_options: ImportOptions) -> ParsedDump | None:
    """Return the MindSpore dump in `listing`, or None if it has no dump files."""
    dump_directories = {
        directory.resolve(): names for directory, names in listing.items() if any(map(_is_dump_file_name, names))
    }
    rank_directories: dict[int, Path] = {}
    ranks: dict[int, dict[int, DirectoryListing]] = defaultdict(lambda: defaultdict(dict))
    for directory, names in dump_directories.items():
        rank_directory, rank = _find_rank_directory(directory)
        if rank_directories.setdefault(rank, rank_directory) != rank_directory:
            raise DumpError(
                f"{path} contains several dumps, such as {rank_directories[rank]} and {rank_directory}. Specify "
                f"one of them."
            )
        if directory.name != CONSTANTS_DIRECTORY:
            match = _ITERATION_DIRECTORY_PATTERN.fullmatch(directory.name)
            ranks[rank][int(match[1]) if match else 0][directory] = names
    if not ranks:
        return None
    metadata_file = rank_directories[min(rank_directories)] / ".dump_metadata" / "config.json"
    notes = [note for rank in ranks for note in _describe_repeated_graph_runs(rank_directories[rank], ranks[rank])]
    has_tensors = any(
        name.endswith(".npy") or is_ascend_file_name(name) for names in dump_directories.values() for name in names
    )
    event_files = [
        directory / name for directory, names in listing.items() for name in names if is_event_file_name(name)
    ]

    def read_rank_summaries(rank: int) -> Iterator[Summary]:
        rank_files = (file for file in event_files if parse_event_file_rank(file.name) == rank)
        return (summary for file in rank_files for summary in read_summaries(file, import_options, notes))

    return ParsedDump(
        "MindSpore dump",
        "mindspore",
        {
            rank: _generate_step_per_dump_iteration(
                RankDumpReader(rank_directories[rank], import_options, notes), ranks[rank], read_rank_summaries(rank)
            )
            for rank in sorted(ranks)
        },
        sum(map(len, dump_directories.values())),
        read_json_object(metadata_file).get("ms_version") if metadata_file.is_file() else None,
        is_partial=any(map(_is_filtered_dump, rank_directories.values())),
        significant_digits=None if has_tensors else statistics_reader.STATISTICS_DIGITS,
        notes=notes,
    )
