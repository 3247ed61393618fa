"""Group the files of a dump by rank and step, sort their names naturally, and skip damaged files."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from opscope.errors import DumpError
from opscope.formats.dump_reader_options_and_result import DumpedStep, ImportOptions, UnobservedWorkNote
from opscope.recording.dump_item_types import DumpItem

_RANK_OR_STEP_PATTERN = re.compile(r"(rank|step|iter|iteration)[-_ ]?([0-9]{1,9})", re.IGNORECASE)


class RankAndStep(NamedTuple):
    rank: int
    step: int


def parse_rank_and_step(directory: Path, root: Path) -> tuple[RankAndStep, tuple[str, ...]]:
    """Parse the rank and step from directory names such as `step_3` and `rank0`, from the parent of `root` downward.

    Also return the other components of `directory` below `root`.
    """
    # If `root` is a single file, `directory` is its parent.
    base_directory = root if directory.is_relative_to(root) else directory
    root_parts, relative_parts = base_directory.resolve().parts[-2:], directory.relative_to(base_directory).parts
    indices = {"rank": 0, "step": 0}
    for part in (*root_parts, *relative_parts):
        if match := _RANK_OR_STEP_PATTERN.fullmatch(part):
            indices["rank" if match[1].lower() == "rank" else "step"] = int(match[2])
    return RankAndStep(**indices), tuple(part for part in relative_parts if not _RANK_OR_STEP_PATTERN.fullmatch(part))


def group_steps_by_rank[Content](
    contents: Mapping[RankAndStep, Content], generate_items: Callable[[Content], Iterable[DumpItem]]
) -> dict[int, list[DumpedStep]]:
    """Return the sorted steps of each rank. `generate_items` must be a generator function, so steps are read lazily."""
    ranks: dict[int, list[DumpedStep]] = {}
    for rank_and_step in sorted(contents):
        ranks.setdefault(rank_and_step.rank, []).append(
            DumpedStep(rank_and_step.step, generate_items(contents[rank_and_step]))
        )
    return ranks


def make_natural_sort_key(text: str) -> list[str | int]:
    """Return a key that sorts `layer2` before `layer10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]{1,30})", text))]


@contextmanager
def suppress_damaged_file_error(import_options: ImportOptions, notes: list[str]) -> Iterator[None]:
    """If `import_options.skip_damaged` is set, suppress a DumpError and append it to `notes`."""
    try:
        yield
    except DumpError as error:
        if not import_options.skip_damaged:
            raise
        notes.append(UnobservedWorkNote(f"Left unrecorded: {error}"))
