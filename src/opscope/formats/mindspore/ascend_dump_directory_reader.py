"""Read the Ascend files in one directory of a dump: operators, and the overflow records that refer to them."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opscope.formats.dump_reader_options_and_result import ImportOptions
from opscope.formats.importer.file_grouping import suppress_damaged_file_error
from opscope.formats.mindspore import ascend_dump_file_parser
from opscope.formats.mindspore.dumped_tensor_listing import read_json_object, read_shortened_file_name_mapping
from opscope.recording.dump_item_types import DumpedOperator

AscendTaskKey = tuple[int, int]
"""A task id and a stream id."""

_CONVERTED_JSON_SUFFIX = re.compile(r"\.output\.\d+\.json$")


class AscendDirectory:
    def __init__(self, directory: Path, names: list[str], import_options: ImportOptions, notes: list[str]) -> None:
        original_names = read_shortened_file_name_mapping(directory, names)
        self._original_names = {name: original_names.get(name, name) for name in names}
        self._directory, self._import_options, self._notes = directory, import_options, notes

    def read_ascend_dumped_operators(self) -> Iterator[tuple[DumpedOperator, AscendTaskKey]]:
        for name, original_name in self._original_names.items():
            if ascend_dump_file_parser.is_ascend_file_name(
                original_name
            ) and not ascend_dump_file_parser.is_overflow_file_name(original_name):
                with suppress_damaged_file_error(self._import_options, self._notes):
                    yield (
                        ascend_dump_file_parser.read_ascend_operator_file(
                            self._directory / name, self._import_options, original_name
                        ),
                        ascend_dump_file_parser.parse_task_and_stream_ids(original_name),
                    )

    def read_overflow_statuses_by_task(self) -> dict[AscendTaskKey, dict[str, Any]]:
        """Return the status of each unit that overflowed, by task. Records are binary, or have been converted to
        JSON.
        """
        records: list[dict[str, Any]] = []
        for name, original_name in self._original_names.items():
            if not ascend_dump_file_parser.is_overflow_file_name(_CONVERTED_JSON_SUFFIX.sub("", original_name)):
                continue
            with suppress_damaged_file_error(self._import_options, self._notes):
                if ascend_dump_file_parser.is_overflow_file_name(original_name):
                    records += ascend_dump_file_parser.read_ascend_overflow_records(self._directory / name)
                else:
                    records.append(read_json_object(self._directory / name))
        statuses_by_task: dict[AscendTaskKey, dict[str, Any]] = {}
        for unit, block in (pair for record in records for pair in record.items()):
            task_key = (block.get("task_id"), block.get("stream_id")) if isinstance(block, dict) else ()
            if task_key and all(isinstance(identifier, int) for identifier in task_key) and block.get("status"):
                statuses_by_task.setdefault(task_key, {})[unit] = block["status"]  # type: ignore[arg-type]
        return statuses_by_task
