"""Read msprobe's `step*/rank*/dump.json`. Each call of an API or a module becomes an operator."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from opscope.errors import DumpError
from opscope.formats.binary_io import wrap_read_errors_with_path
from opscope.formats.dump_reader_options_and_result import ImportOptions, ParsedDump
from opscope.formats.importer.directory_listing import DirectoryListing
from opscope.formats.importer.file_grouping import (
    RankAndStep,
    group_steps_by_rank,
    parse_rank_and_step,
    suppress_damaged_file_error,
)
from opscope.formats.msprobe.entry_arguments import (
    MsprobeTensorEntry,
    compute_tensor_statistics_fingerprint,
    extract_non_tensor_arguments,
    find_tensor_entries,
    make_tensor_source,
)
from opscope.formats.msprobe.entry_locations import MsprobeEntryLocations, MsprobeEntryName, parse_msprobe_entry_name
from opscope.recording.dump_item_types import DumpedOperator, DumpItem, TensorSource
from opscope.store.schema import GraphNodeRow

_DUMP_FILE, _STACK_FILE, _CONSTRUCT_FILE, _TENSOR_DIRECTORY = (
    "dump.json",
    "stack.json",
    "construct.json",
    "dump_tensor_data",
)
_MAX_JSON_BYTES = 2 << 30
_ESTIMATED_JSON_BYTES_PER_TENSOR = 300


def _read_json(file: Path) -> dict[str, Any]:
    with wrap_read_errors_with_path(file):
        if file.stat().st_size > _MAX_JSON_BYTES:
            raise ValueError("it is larger than 2 GiB")
        try:
            content = json.loads(file.read_bytes())
        except RecursionError as error:
            raise ValueError("it is nested too deeply") from error
        if not isinstance(content, dict):
            raise ValueError("it is not a JSON object")
    return content


class _MsprobeStepBuilder:
    """Converts the entries of one step to dump items. Entries are in completion order, so a module follows its inner
    calls.
    """

    def __init__(self, directory: Path, locations: MsprobeEntryLocations) -> None:
        self._tensor_directory, self._locations = directory / _TENSOR_DIRECTORY, locations
        self._weight_names: set[str] = set()
        self._output_fingerprints: set[str] = set()
        self._inner_outputs_by_module: defaultdict[str, list[TensorSource]] = defaultdict(list)
        self._forward_inputs: dict[str, list[TensorSource]] = {}

    def _make_tensor_sources(self, *values: Any) -> list[TensorSource]:
        return [make_tensor_source(tensor, self._tensor_directory) for tensor in find_tensor_entries(list(values))]

    def _make_named_tensor_sources(self, entry: MsprobeEntryName, tensors: Any, role: str) -> Iterator[TensorSource]:
        for key, tensor in tensors.items() if isinstance(tensors, dict) else ():
            for tensor_source in self._make_tensor_sources(tensor):
                name = f"{entry.module}.{key}".lstrip(".")
                yield replace(tensor_source, name=name, role=role, key=(role, name))

    def collect_new_weights(self, entry: MsprobeEntryName, content: dict[str, Any]) -> list[TensorSource]:
        """Return the parameters of `entry` that no earlier entry has listed."""
        weights = self._make_named_tensor_sources(entry, content.get("parameters"), "parameter")
        new_weights = [tensor_source for tensor_source in weights if tensor_source.name not in self._weight_names]
        self._weight_names.update(str(tensor_source.name) for tensor_source in new_weights)
        return new_weights

    def _is_pass_through_module(self, entry: MsprobeEntryName, results: list[MsprobeTensorEntry]) -> bool:
        """Return whether `entry` is a module that only passes on the results of the entries inside it."""
        is_known = self._output_fingerprints.issuperset(map(compute_tensor_statistics_fingerprint, results))
        return entry.forward_name in self._inner_outputs_by_module and (is_known or entry.direction == "backward")

    def convert_msprobe_entry_to_dump_items(
        self, name: str, entry: MsprobeEntryName, content: dict[str, Any]
    ) -> list[DumpItem]:
        if entry.direction == "parameters_grad":
            return list(self._make_named_tensor_sources(entry, content, "gradient"))
        results = list(find_tensor_entries(content.get("output")))
        outputs, is_redundant = self._make_tensor_sources(results), self._is_pass_through_module(entry, results)
        if entry.direction == "forward" and (parent := self._locations.parents.get(name)):
            self._inner_outputs_by_module[parent] += outputs
        if is_redundant:
            return []
        self._output_fingerprints.update(map(compute_tensor_statistics_fingerprint, results))
        inputs = self._make_tensor_sources(*map(content.get, ("input_args", "input_kwargs", "input")))
        if entry.direction == "forward":
            inputs += [
                *self._make_named_tensor_sources(entry, content.get("parameters"), "parameter"),
                *self._inner_outputs_by_module.get(name, ()),
            ]
            self._forward_inputs[name] = inputs
        else:  # A gradient also depends on the forward inputs, although the entry lists only the incoming gradients.
            inputs += self._forward_inputs.get(entry.forward_name, ())
        operator_type, locations = (
            f"msprobe.{entry.canonical_name}{'_backward' * (entry.direction == 'backward')}",
            self._locations,
        )
        return [
            DumpedOperator(
                operator_type,
                inputs,
                outputs,
                GraphNodeRow(name),
                locations.get_site(entry),
                locations.get_phase(entry),
                extract_non_tensor_arguments(content),
            )
        ]


def _read_msprobe_step_items(directory: Path, import_options: ImportOptions, notes: list[str]) -> Iterator[DumpItem]:
    documents: dict[str, dict[str, Any]] = {name: {} for name in (_DUMP_FILE, _CONSTRUCT_FILE, _STACK_FILE)}
    for name in documents:
        with suppress_damaged_file_error(import_options, notes):
            documents[name] = _read_json(directory / name) if (directory / name).is_file() else {}
    data = documents[_DUMP_FILE].get("data")
    if not data or not isinstance(data, dict):
        notes.append(f"{directory / _DUMP_FILE} lists no API and no module.")
        return
    builder = _MsprobeStepBuilder(
        directory, MsprobeEntryLocations(documents.pop(_CONSTRUCT_FILE), documents.pop(_STACK_FILE))
    )
    entries = [
        (name, parse_msprobe_entry_name(name), content) for name, content in data.items() if isinstance(content, dict)
    ]
    for is_first_pass in (True, False):  # Weights come first, so that the calls that read them are linked to them.
        for name, entry, content in entries:
            with (
                suppress_damaged_file_error(import_options, notes),
                wrap_read_errors_with_path(f"{name[:300]} in {directory / _DUMP_FILE}"),
            ):
                yield from (
                    builder.collect_new_weights(entry, content)
                    if is_first_pass
                    else builder.convert_msprobe_entry_to_dump_items(name, entry, content)
                )


def _is_msprobe_directory(directory: Path, names: list[str]) -> bool:
    """Return whether `directory` has a dump.json from msprobe. Other programs use that file name too."""
    if _DUMP_FILE not in names:
        return False
    with (directory / _DUMP_FILE).open("rb") as file:
        prefix = file.read(4096)
    return {_STACK_FILE, _CONSTRUCT_FILE} <= set(names) or all(
        re.search(rb'"%b"\s*:' % key, prefix) for key in (b"task", b"level")
    )


def read_dump(path: Path, listing: DirectoryListing, import_options: ImportOptions) -> ParsedDump | None:
    """Return the msprobe dump in `listing`, or None if there is none."""
    steps: dict[RankAndStep, Path] = {}
    for directory, names in listing.items():
        if _is_msprobe_directory(directory, names):
            position, _ = parse_rank_and_step(directory, path)
            if steps.setdefault(position, directory) != directory:
                raise DumpError(
                    f"{path} contains several dumps, such as {steps[position]} and {directory}. Specify one."
                )
    if not steps:
        return None
    notes = [
        "msprobe dumps only the APIs on its own list, or only modules, so other operators are missing from the dump."
    ]
    estimated_tensor_count = (
        sum((directory / _DUMP_FILE).stat().st_size for directory in steps.values()) // _ESTIMATED_JSON_BYTES_PER_TENSOR
    )
    ranks = group_steps_by_rank(steps, partial(_read_msprobe_step_items, import_options=import_options, notes=notes))
    return ParsedDump("msprobe dump", "msprobe", ranks, estimated_tensor_count, is_partial=True, notes=notes)
