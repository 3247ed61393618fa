"""Read a directory of .ieb files as one inference of a compiled graph."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from opscope.errors import DumpError
from opscope.formats.dump_reader_options_and_result import ImportOptions, ParsedDump
from opscope.formats.importer.directory_listing import DirectoryListing
from opscope.formats.importer.file_grouping import (
    RankAndStep,
    group_steps_by_rank,
    make_natural_sort_key,
    parse_rank_and_step,
    suppress_damaged_file_error,
)
from opscope.formats.openvino import ieb_file
from opscope.formats.openvino.ieb_file_names import IebFileName, parse_ieb_file_name
from opscope.formats.openvino.ieb_precision_codes import NUMBERINGS, RELEASES_BY_NUMBERING, parse_ieb_numbering_option
from opscope.recording.dump_item_types import DumpedOperator, DumpItem, TensorSource
from opscope.store.schema import GraphNodeRow
from opscope.store.tensor_note_codes import format_unreadable_tensor_note

_NUMBERING_OPTION_HINT = "`opscope import DUMP -o RUN --ieb-numbering RELEASE`, or `ieb_numbering=` in Python"
_SUBGRAPH_NODE_TYPES = ("TensorIterator", "Loop", "If", "Composite", "LoRA")
_COMMON_SUFFIX_LENGTH = 200
"""A long node name is truncated differently in each of its files, but all keep this many trailing characters."""


class _IebFile(NamedTuple):
    path: Path
    name: IebFileName
    header: ieb_file.IebHeader


def _filter_compatible_precision_numberings(files: list[_IebFile], numberings: str) -> str:
    """Return the letters in `numberings` that are compatible with all `files`."""
    return "".join(numbering for numbering in numberings if all(numbering in file.header.precisions for file in files))


def _resolve_ieb_precision_numberings(files: list[_IebFile], allowed_numberings: str) -> str:
    """Return the numberings compatible with all `files`. Raises DumpError if there are none or they disagree on a
    dtype.
    """
    numberings = allowed_numberings
    for file in files:
        if not (remaining_numberings := _filter_compatible_precision_numberings([file], numberings)):
            raise DumpError(
                f"{file.path} fits only the precision numbering {' or '.join(file.header.precisions)}, and the files "
                f"before it only {' or '.join(numberings)}. Specify the release that wrote them: "
                f"{_NUMBERING_OPTION_HINT}."
            )
        numberings = remaining_numberings
    for file in files:
        if len({file.header.precisions[numbering] for numbering in numberings}) > 1:
            interpretations = (
                f"{file.header.precisions[candidate]} in {candidate} ({RELEASES_BY_NUMBERING[candidate]})"
                for candidate in numberings
            )
            raise DumpError(
                f"the precision numbering of {file.path.parent} is ambiguous: {file.path.name} holds "
                f"{', or '.join(interpretations)}. Specify the release that wrote it, or the letter: "
                f"{_NUMBERING_OPTION_HINT}."
            )
    return numberings


def _make_tensor_source(file: _IebFile, numbering: str, import_options: ImportOptions) -> TensorSource:
    header, precision = file.header, file.header.precisions[numbering]
    if not ieb_file.has_readable_elements(header, precision):
        return TensorSource(note=format_unreadable_tensor_note(f"{precision} of the shape {list(header.shape)}"))
    apply_scales = header.has_scales and not import_options.device_layout
    note = f"{precision} times its scales" if apply_scales else "without its scales" if header.has_scales else None
    note = note or (f"stored as {precision}" if precision in ("i4", "u4") else None)
    return TensorSource(partial(ieb_file.read_ieb_elements, file.path, header, precision, apply_scales), note=note)


def _read_ieb_directory_tensor_sources(
    directory: Path, names: list[str], import_options: ImportOptions, notes: list[str]
) -> list[tuple[_IebFile, TensorSource]]:
    """Read the headers of the files `names`, resolve their precision numbering, and return each with its tensor
    source.
    """
    allowed_numberings = (
        parse_ieb_numbering_option(import_options.ieb_numbering)
        if import_options.ieb_numbering
        else "".join(NUMBERINGS)
    )
    files = []
    for position_index, name in enumerate(sorted(names, key=make_natural_sort_key)):
        with suppress_damaged_file_error(import_options, notes):
            parsed_name = parse_ieb_file_name(name) or IebFileName(position_index, None, name[: -len(".ieb")], "out")
            file = _IebFile(directory / name, parsed_name, ieb_file.read_ieb_header(directory / name))
            if parsed_name.side != "result" and not _filter_compatible_precision_numberings([file], allowed_numberings):
                compatible_numberings = ", ".join(
                    f"{numbering} ({RELEASES_BY_NUMBERING[numbering]})" for numbering in file.header.precisions
                )
                raise DumpError(
                    f"{file.path} does not fit the numbering of {import_options.ieb_numbering}, only "
                    f"{compatible_numberings}"
                )
            files.append(file)
    node_files, result_files = (
        [file for file in files if (file.name.side == "result") == is_result] for is_result in (False, True)
    )
    # dump_check.py has its own precision table, which has sometimes lagged behind the plugin's.
    if numberings := _filter_compatible_precision_numberings(
        result_files, _filter_compatible_precision_numberings(node_files, allowed_numberings)
    ):
        numbering = _resolve_ieb_precision_numberings(files, numberings)[0]
        return [(file, _make_tensor_source(file, numbering, import_options)) for file in files]
    groups = (
        (node_files, _resolve_ieb_precision_numberings(node_files, allowed_numberings)[0]),
        (result_files, _resolve_ieb_precision_numberings(result_files, "".join(NUMBERINGS))[0]),
    )
    return [
        (file, _make_tensor_source(file, numbering, import_options)) for group, numbering in groups for file in group
    ]


def _format_node_label(name: IebFileName) -> str:
    return f"{name.type}_{name.node}" if name.type else name.node


def _fill_missing_ports_with_placeholders(sources_by_port: dict[int, TensorSource]) -> list[TensorSource]:
    """Return the tensor sources in port order, with a placeholder for each port that was not dumped."""
    return [sources_by_port.get(port) or TensorSource() for port in range(max(sources_by_port, default=-1) + 1)]


def _build_operator(node_tensors: list[tuple[IebFileName, TensorSource]], names_have_types: bool) -> DumpedOperator:
    longest_name = max((name for name, _ in node_tensors), key=lambda name: (not name.is_truncated, len(name.node)))
    iteration = next((name.iteration for name, _ in node_tensors if name.iteration is not None), None)
    node_type, node_name = (
        (longest_name.type, longest_name.node) if names_have_types else (None, _format_node_label(longest_name))
    )
    node_name = node_name[-_COMMON_SUFFIX_LENGTH:] if longest_name.is_truncated else node_name
    sources_by_side: dict[str, dict[int, TensorSource]] = {"in": {}, "out": {}, "blb": {}}
    for name, tensor_source in node_tensors:
        sources_by_side[name.side][name.port] = tensor_source
        if name.side == "out":
            tensor_source.name = (
                f"{node_name}{f'.{name.port}' if name.port else ''}{'' if iteration is None else f'[{iteration}]'}"
            )
        elif name.side == "blb":
            tensor_source.name, tensor_source.role, tensor_source.key = (
                f"{node_name}.blb{name.port}",
                "parameter",
                (name.index, node_name, name.port),
            )
        elif node_type == "Output" and iteration is None:
            tensor_source.name, tensor_source.role = node_name, "output"
    node = GraphNodeRow(node_name, graph=None if iteration is None else "body", iteration=iteration)
    inputs = [*_fill_missing_ports_with_placeholders(sources_by_side["in"]), *sources_by_side["blb"].values()]
    outputs, type_name = (
        _fill_missing_ports_with_placeholders(sources_by_side["out"]),
        f"openvino.{node_type or 'Unknown'}",
    )
    return DumpedOperator(type_name, inputs, outputs, node, kind="load" if node_type in ("Input", "Const") else None)


def _generate_operators_from_ieb_files(files: list[tuple[_IebFile, TensorSource]]) -> Iterator[DumpItem]:
    """Yield the operators in execution order, followed by the model outputs."""
    nodes: dict[tuple[int, str], dict[int | None, list[tuple[IebFileName, TensorSource]]]] = {}
    results = []
    for (_, name, _), tensor_source in files:
        if name.side == "result":
            tensor_source.name, tensor_source.role = name.node.partition("~")[0], "output"
            results.append(tensor_source)
        else:
            tensors_by_iteration = nodes.setdefault((name.index, _format_node_label(name)[-_COMMON_SUFFIX_LENGTH:]), {})
            tensors_by_iteration.setdefault(name.iteration, []).append((name, tensor_source))
    untyped_names = (parse_ieb_file_name(file.path.name) for file, _ in files if not file.name.type)
    names_have_types = all(name is None or name.is_truncated or name.side == "result" for name in untyped_names)
    top_level_operators, nested_operators = [], []
    for (index, _), tensors_by_iteration in sorted(nodes.items()):
        # A node's internal tensors are written once for all of its iterations.
        is_nested = len(tensors_by_iteration) > 1 and all(
            name.side == "blb" for name, _ in tensors_by_iteration.get(None, [])
        )
        internal_tensors = tensors_by_iteration.pop(None, []) if is_nested else []
        for iteration, node_tensors in tensors_by_iteration.items():
            if iteration is None:
                top_level_operators.append(_build_operator(node_tensors, names_have_types))
            else:
                nested_operators.append(
                    ((iteration, index), _build_operator(node_tensors + internal_tensors, names_have_types))
                )
    # File names do not identify the parent of a subgraph, so all subgraphs go before the first node that can have one.
    insertion_index = next(
        (
            insertion_index
            for insertion_index, operator in enumerate(top_level_operators)
            if operator.type.partition(".")[2] in _SUBGRAPH_NODE_TYPES
        ),
        len(top_level_operators),
    )
    top_level_operators[insertion_index:insertion_index] = [
        operator for _, operator in sorted(nested_operators, key=lambda pair: pair[0])
    ]
    yield from top_level_operators
    yield from results


def _has_execution_index_gaps(files: list[tuple[_IebFile, TensorSource]]) -> bool:
    """Return whether the execution indices have gaps, which filtered or in-place nodes leave."""
    indices = {file.name.index for file, _ in files if file.name.side == "out" and file.name.iteration is None}
    return not indices or len(indices) <= max(indices) - min(min(indices), 1)


def read_dump(path: Path, listing: DirectoryListing, import_options: ImportOptions) -> ParsedDump | None:
    """Return the .ieb files in `listing` as a dump, or None if there are none."""
    steps: dict[RankAndStep, list[tuple[_IebFile, TensorSource]]] = {}
    step_directories: dict[RankAndStep, Path] = {}
    notes: list[str] = []
    for directory, names in listing.items():
        if ieb_names := [name for name in names if name.lower().endswith(".ieb")]:
            position, _ = parse_rank_and_step(directory, path)
            if step_directories.setdefault(position, directory) != directory:
                raise DumpError(
                    f"{path} contains several dumps, such as {step_directories[position]} and {directory}. Specify one."
                )
            steps[position] = _read_ieb_directory_tensor_sources(directory, ieb_names, import_options, notes)
    if not steps:
        return None
    files = [file for step_files in steps.values() for file, _ in step_files]
    if any(file.name.iteration is not None for file in files):
        notes.append("For a nested graph, OpenVINO keeps only the iterations of its last run.")
    return ParsedDump(
        "OpenVINO blob dump",
        "openvino",
        group_steps_by_rank(steps, _generate_operators_from_ieb_files),
        len(files),
        is_partial=any(map(_has_execution_index_gaps, steps.values())),
        significant_digits=ieb_file.TEXT_DIGITS if any(file.header.is_text for file in files) else None,
        notes=notes,
    )
