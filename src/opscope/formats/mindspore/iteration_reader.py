"""Read one iteration of one rank as operators and parameters, in the order in which they were dumped."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from opscope.formats.dump_reader_options_and_result import ImportOptions, UnobservedWorkNote
from opscope.formats.importer.directory_listing import DirectoryListing, list_files
from opscope.formats.mindspore.ascend_dump_directory_reader import AscendDirectory, AscendTaskKey
from opscope.formats.mindspore.dump_names import (
    PARAMETER_TYPE,
    escape_for_file_name,
    parse_module_and_phase,
    strip_op_suffix,
)
from opscope.formats.mindspore.dumped_tensor_listing import (
    DumpedKernelLaunch,
    DumpedTensor,
    group_tensors_by_kernel_launch,
    list_dumped_tensors,
    read_json_object,
)
from opscope.formats.mindspore.graph_file_parser import (
    KernelInputSource,
    MindSporeGraphKernel,
    MindSporeKernelGraph,
    read_mindspore_kernel_graph,
)
from opscope.formats.mindspore.kernel_matcher import GraphKernelMatcher
from opscope.formats.mindspore.parameter_roles import get_overwritten_input_slots, infer_parameter_role
from opscope.recording.dump_item_types import DumpedOperator, DumpItem, TensorSource
from opscope.store.schema import CallSite, GraphNodeRow

CONSTANTS_DIRECTORY = "constants"
_UNKNOWN_SOURCE = KernelInputSource("passed")
_PHASES_LATEST_FIRST = ("optimizer", "backward", "forward")


class _LoadedKernelGraph:
    """The state of one graph that persists across iterations."""

    def __init__(self, rank_directory: Path, directory: Path) -> None:
        is_in_tree = directory.name.isdecimal()
        self.graph_id = directory.name if is_in_tree else None
        self.net_name = directory.parent.name if is_in_tree else None
        graph = read_mindspore_kernel_graph(rank_directory, directory.name) if is_in_tree else MindSporeKernelGraph()
        self.kernel_matcher, self.parameters = GraphKernelMatcher(graph), graph.parameters
        self.unescaped_names = {escape_for_file_name(name): name for name in graph.parameters}
        constant_files = list_files(directory / CONSTANTS_DIRECTORY).items() if is_in_tree else ()
        self.constants = {
            tensor.name.name: tensor
            for constants_directory, names in constant_files
            for tensor in list_dumped_tensors(constants_directory, names)
        }


class _LaunchEntry(NamedTuple):
    launch: DumpedKernelLaunch
    graph: _LoadedKernelGraph
    arguments_file: Path | None


class RankDumpReader:
    """Reads the iterations of one rank, caching its graphs between iterations."""

    def __init__(self, directory: Path, import_options: ImportOptions, notes: list[str] | None = None) -> None:
        self._directory, self._import_options, self._notes = directory, import_options, [] if notes is None else notes
        self._graphs: dict[Path, _LoadedKernelGraph] = {}

    def read_dump_items_of_iteration(self, files: DirectoryListing) -> Iterator[DumpItem]:
        """Yield the items of one iteration. `files` lists the iteration's directory in each graph that ran."""
        builder = _IterationItemBuilder(self._import_options)
        entries: list[_LaunchEntry] = []
        ascend_operators: list[tuple[DumpedOperator, AscendTaskKey]] = []
        for directory, names in files.items():
            if directory.parent not in self._graphs:
                graph = self._graphs[directory.parent] = _LoadedKernelGraph(self._directory, directory.parent)
                yield from (builder.make_constant_tensor_source(graph, name, None) for name in graph.constants)
            graph, json_names = self._graphs[directory.parent], {name for name in names if name.endswith(".json")}
            graph.kernel_matcher.register_dumped_kernel_groups(
                kernel_launches := list(group_tensors_by_kernel_launch(list_dumped_tensors(directory, names)))
            )
            for launch in kernel_launches:
                arguments_name = f"{launch.type}.{escape_for_file_name(launch.name)}.json"
                entries.append(
                    _LaunchEntry(launch, graph, directory / arguments_name if arguments_name in json_names else None)
                )
            ascend_files = AscendDirectory(directory, names, self._import_options, self._notes)
            builder.overflows |= ascend_files.read_overflow_statuses_by_task()
            ascend_operators += ascend_files.read_ascend_dumped_operators()
        entries.sort(key=lambda entry: entry.launch.timestamp_us)
        yield from (
            builder.add_module_phase_and_overflow_status(operator, task_key)
            for operator, task_key in sorted(ascend_operators, key=lambda pair: pair[0].time_ns)
        )
        yield from builder.generate_items(entries)
        self._notes += builder.build_device_overflow_notes()


class _IterationItemBuilder:
    """Converts the kernel launches of one iteration to operators and named tensors."""

    def __init__(self, import_options: ImportOptions) -> None:
        self._keep_device_layout = import_options.device_layout
        self.overflows: dict[AscendTaskKey, dict[str, Any]] = {}
        self._overflowed_names: dict[AscendTaskKey, str] = {}
        self._final_parameters: dict[str, DumpedTensor] = {}
        """The parameter values after the step."""
        self._overwritten_parameters: set[str] = set()
        self._launches_so_far: Counter[Hashable] = Counter()
        self._phases_by_key: dict[Hashable, str] = {}
        self._launch_counts: Counter[Hashable] = Counter()
        self._current_phase = "forward"

    def generate_items(self, entries: list[_LaunchEntry]) -> Iterator[DumpItem]:
        """Yield the graph inputs, then the operators, then the weights after the step."""
        parameters, kernels = [], []
        for launch, graph, arguments_file in entries:
            if launch.type != PARAMETER_TYPE:
                kernel = graph.kernel_matcher.match_launch_to_graph_kernel(launch) or MindSporeGraphKernel(launch.name)
                kernels.append((launch, kernel, graph, arguments_file))
                self._overwritten_parameters.update(
                    source.name for _, source in _find_overwritten_inputs(launch, kernel)
                )
            elif 0 in launch.outputs:
                name = graph.unescaped_names.get(launch.name, launch.name)
                self._final_parameters[name] = launch.outputs[0]
                parameters.append(
                    self._make_parameter_tensor_source(graph, KernelInputSource("parameter", name), launch.outputs[0])
                )
        self._launch_counts = Counter((graph.graph_id, kernel.name) for _, kernel, graph, _ in kernels)
        yield from (tensor_source for tensor_source in parameters if tensor_source.role == "value")
        yield from (self._build_operator(*kernel_entry) for kernel_entry in kernels)
        yield from (tensor_source for tensor_source in parameters if tensor_source.role != "value")

    def _make_tensor_source(
        self, dumped_tensor: DumpedTensor | None, source: KernelInputSource, key: Hashable = None
    ) -> TensorSource:
        tensor_source = (
            dumped_tensor.to_tensor_source(source.shape, self._keep_device_layout)
            if dumped_tensor
            else TensorSource(shape=source.shape)
        )
        tensor_source.key = key
        return tensor_source

    def _make_parameter_tensor_source(
        self, graph: _LoadedKernelGraph, source: KernelInputSource, dumped_tensor: DumpedTensor | None
    ) -> TensorSource:
        tensor_source = self._make_tensor_source(dumped_tensor, source, ("parameter", source.name))
        tensor_source.name, tensor_source.role = (
            source.name,
            infer_parameter_role(source.name, graph.parameters.get(source.name)),
        )
        return tensor_source

    def make_constant_tensor_source(
        self, graph: _LoadedKernelGraph, name: str, dumped_tensor: DumpedTensor | None
    ) -> TensorSource:
        tensor_source = self._make_tensor_source(
            dumped_tensor or graph.constants.get(name), _UNKNOWN_SOURCE, (graph.graph_id, name) if name else None
        )
        tensor_source.name, tensor_source.role = name if name in graph.constants else None, "constant"
        return tensor_source

    def _make_input_tensor_source(
        self, graph: _LoadedKernelGraph, source: KernelInputSource, dumped_tensor: DumpedTensor | None
    ) -> TensorSource:
        if source.kind == "parameter":
            unchanged_parameter = (
                None if source.name in self._overwritten_parameters else self._final_parameters.get(source.name)
            )
            return self._make_parameter_tensor_source(graph, source, dumped_tensor or unchanged_parameter)
        if source.kind == "constant":
            return self.make_constant_tensor_source(graph, source.name, dumped_tensor)
        return self._make_tensor_source(
            dumped_tensor, source, (graph.graph_id, source.name, source.slot) if source.name else None
        )

    def _build_operator(
        self,
        launch: DumpedKernelLaunch,
        kernel: MindSporeGraphKernel,
        graph: _LoadedKernelGraph,
        arguments_file: Path | None,
    ) -> DumpedOperator:
        sources = list(kernel.inputs or ())
        attributes = {
            f"input_{slot}": input_source.value
            for slot, input_source in enumerate(sources)
            if input_source.value is not None
        }
        while sources and sources[-1].value is not None and len(sources) - 1 not in launch.inputs:
            sources.pop()
        sources += [_UNKNOWN_SOURCE] * (max(launch.inputs, default=-1) + 1 - len(sources))
        inputs = [
            self._make_input_tensor_source(graph, source, launch.inputs.get(slot))
            for slot, source in enumerate(sources)
        ]
        outputs = [
            self._make_tensor_source(launch.outputs.get(slot), source, (graph.graph_id, kernel.name, slot))
            for slot in range(max(launch.outputs, default=-1) + 1)
            for source in [
                KernelInputSource(
                    "output", shape=kernel.output_shapes[slot] if slot < len(kernel.output_shapes) else None
                )
            ]
        ]
        for slot, source in _find_overwritten_inputs(launch, kernel):
            dumped_tensor = launch.inputs.get(slot) or self._final_parameters.get(source.name)
            outputs.append(self._make_input_tensor_source(graph, source, dumped_tensor))
            inputs[slot] = (
                self._make_parameter_tensor_source(graph, source, None)
                if source.name
                else TensorSource(role="constant")
            )
        attributes = kernel.attributes | attributes | (read_json_object(arguments_file) if arguments_file else {})
        self._launches_so_far[kernel_key := (graph.graph_id, kernel.name)] += 1
        # Use the `-opN` suffix of the file names.
        name = strip_op_suffix(kernel.name) + launch.name.removeprefix(strip_op_suffix(launch.name))
        node = GraphNodeRow(
            name,
            graph=graph.graph_id,
            iteration=self._launches_so_far[kernel_key] - 1 if self._launch_counts[kernel_key] > 1 else None,
        )
        site = CallSite(graph.net_name, None, *kernel.source_location or ())
        operator = DumpedOperator(
            f"mindspore.{launch.type}", inputs, outputs, node, site, "forward", attributes, launch.timestamp_us * 1000
        )
        return self.add_module_phase_and_overflow_status(
            operator, (launch.first_tensor_file_name.task_id, launch.first_tensor_file_name.stream_id)
        )

    def add_module_phase_and_overflow_status(self, operator: DumpedOperator, task_key: AscendTaskKey) -> DumpedOperator:
        """Return `operator` with its module, phase and overflow status. Without a scope, it has the latest phase of its
        inputs.
        """
        module, phase = parse_module_and_phase(operator.node.name or "", operator.type.rpartition(".")[2])
        if phase is None:
            input_phases = [
                self._phases_by_key[tensor_source.key]
                for tensor_source in operator.inputs
                if tensor_source.key in self._phases_by_key
            ]
            phase = min(input_phases, key=_PHASES_LATEST_FIRST.index, default=self._current_phase)
        self._current_phase = phase if phase != "optimizer" else self._current_phase
        self._phases_by_key.update(
            (tensor_source.key, phase) for tensor_source in operator.outputs if tensor_source.key
        )
        attributes = operator.attributes
        if task_key in self.overflows:
            attributes = {
                **attributes,
                "overflow": [f"{unit}: {status}" for unit, status in self.overflows[task_key].items()],
            }
            self._overflowed_names[task_key] = str(operator.node.name)
        return replace(operator, site=operator.site._replace(module=module), phase=phase, attributes=attributes)

    def build_device_overflow_notes(self) -> list[str]:
        """Return a note for each overflow record. A device may saturate instead of producing Inf, so no tensor may show
        it.
        """
        names = (
            self._overflowed_names.get(task_key, "task {} of stream {}".format(*task_key))
            for task_key in self.overflows
        )
        return [UnobservedWorkNote(f"The device reported an overflow in {name}.") for name in names]


def _find_overwritten_inputs(
    launch: DumpedKernelLaunch, kernel: MindSporeGraphKernel
) -> list[tuple[int, KernelInputSource]]:
    """Return the slot and source of each input that `launch` overwrites in place."""
    sources = kernel.inputs or []
    is_training = kernel.attributes.get("is_training", sources[5].value if len(sources) > 5 else None)
    if launch.type.startswith("BatchNorm") and not is_training:
        return []
    if kernel.inputs is None:
        return [(slot, _UNKNOWN_SOURCE) for slot in get_overwritten_input_slots(launch.type) if slot in launch.inputs]
    slots = (slot for slot in get_overwritten_input_slots(launch.type) if slot < len(sources))
    return [(slot, sources[slot]) for slot in slots if sources[slot].kind == "parameter"]
