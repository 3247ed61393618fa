"""Match each dumped operator to a kernel of the graph. From MindSpore 2.10, their `-opN` suffixes may differ."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable

from opscope.errors import DumpError
from opscope.formats.arrays.npy_file import load_npy
from opscope.formats.device_layout_conversion import ROW_MAJOR_LAYOUTS
from opscope.formats.mindspore.dump_names import escape_for_file_name, strip_op_suffix
from opscope.formats.mindspore.dumped_tensor_listing import DumpedKernelLaunch, DumpedTensor
from opscope.formats.mindspore.graph_file_parser import (
    KernelInputSource,
    MindSporeGraphKernel,
    MindSporeKernelGraph,
    OptionalShape,
)
from opscope.formats.mindspore.parameter_roles import get_overwritten_input_slots

_MAX_CANDIDATES = 256
_SAMPLE_ELEMENTS = 4096


def _sample_dumped_tensor_elements(dumped_tensor: DumpedTensor) -> tuple[int, object] | None:
    """Return the element count of `dumped_tensor`, and a sample of its content that distinguishes it from other
    tensors.
    """
    if dumped_tensor.file is None:
        return dumped_tensor.statistics and (
            math.prod(dumped_tensor.statistics.shape),
            repr(dumped_tensor.statistics.measures),
        )
    try:
        values = load_npy(dumped_tensor.file).reshape(-1)
    except DumpError:
        return None  # The error is reported when the tensor is loaded.
    return values.size, values[:: values.size // _SAMPLE_ELEMENTS + 1].tobytes()


def _has_element_count_mismatch(shape: OptionalShape, dumped_tensor: DumpedTensor) -> bool:
    """Return whether the element count of `dumped_tensor` contradicts `shape`.

    Device layouts are skipped because they are padded, and empty shapes because the graph file omits the axes of some
    results.
    """
    sample = (
        _sample_dumped_tensor_elements(dumped_tensor)
        if shape and dumped_tensor.name.format in ROW_MAJOR_LAYOUTS
        else None
    )
    return bool(sample and sample[0] != math.prod(shape or ()))


def _escape_name_and_strip_op_suffix(name: str) -> str:
    """Return the escaped `name` without its `-opN` suffix."""
    return strip_op_suffix(escape_for_file_name(name))


class GraphKernelMatcher:
    """Matches dumped launches to the kernels of one graph. A match applies to every later execution of the graph."""

    def __init__(self, graph: MindSporeKernelGraph) -> None:
        self._unmatched_kernels: dict[str, dict[str, MindSporeGraphKernel]] = defaultdict(dict)
        self._kernels_by_short_name = {kernel.name.rpartition("/")[2]: kernel for kernel in graph.kernels}
        for kernel in graph.kernels:
            name = escape_for_file_name(kernel.name)
            self._unmatched_kernels[strip_op_suffix(name)][name] = kernel
        self._matched_kernels: dict[str, MindSporeGraphKernel | None] = {}
        self._latest_launches: dict[str, DumpedKernelLaunch] = {}
        self._input_only_tensors: dict[tuple[str, int], DumpedTensor] = {}
        """Weights, and kernel outputs that were dumped only as inputs."""
        self._dumped_groups: set[str] = set()

    def register_dumped_kernel_groups(self, launches: Iterable[DumpedKernelLaunch]) -> None:
        """Record which groups of kernels the dump contains, before `launches` are matched."""
        self._dumped_groups.update(_escape_name_and_strip_op_suffix(launch.name) for launch in launches)

    def match_launch_to_graph_kernel(self, launch: DumpedKernelLaunch) -> MindSporeGraphKernel | None:
        """Return the graph kernel that `launch` executed, or None if there is none."""
        name = escape_for_file_name(launch.name)
        if name not in self._matched_kernels:
            # Old releases omit the scope, and number their operators globally across graphs.
            self._matched_kernels[name] = (
                self._pop_best_matching_graph_kernel(name, launch)
                if strip_op_suffix(name) in self._unmatched_kernels
                else self._kernels_by_short_name.get(launch.name)
            )
        if kernel := self._matched_kernels[name]:
            self._latest_launches[kernel.name] = launch
            # If only inputs were dumped, they supply the outputs of their producers.
            for slot, source in enumerate(kernel.inputs or ()):
                if source.kind == "output" and source.name in self._latest_launches and slot in launch.inputs:
                    self._latest_launches[source.name].outputs.setdefault(source.slot, launch.inputs[slot])
                elif source.kind in ("output", "parameter") and slot in launch.inputs:
                    self._input_only_tensors[source.name, source.slot] = launch.inputs[slot]
        return kernel

    def _pop_best_matching_graph_kernel(self, name: str, launch: DumpedKernelLaunch) -> MindSporeGraphKernel | None:
        """Remove and return the unmatched kernel of the same group that has the fewest mismatches with `launch`."""
        unmatched_kernels = self._unmatched_kernels[strip_op_suffix(name)]
        other_names = itertools.islice(
            (kernel_name for kernel_name in unmatched_kernels if kernel_name != name), _MAX_CANDIDATES
        )
        best_name, fewest_mismatches = None, None
        for candidate in itertools.chain([name] * (name in unmatched_kernels), other_names):
            mismatches = (
                self._count_kernel_launch_mismatches(unmatched_kernels[candidate], launch)
                if len(unmatched_kernels) > 1
                else ()
            )
            if fewest_mismatches is None or mismatches < fewest_mismatches:
                best_name, fewest_mismatches = candidate, mismatches
            if not any(mismatches):
                break
        return unmatched_kernels.pop(best_name) if best_name else None

    def _count_kernel_launch_mismatches(
        self, kernel: MindSporeGraphKernel, launch: DumpedKernelLaunch
    ) -> tuple[int, ...]:
        """Return the counts of size mismatches, producers that have not run yet, and content mismatches, in order of
        severity.

        Producers that a filtered dump does not contain are not counted.
        """
        sources = kernel.inputs or []
        input_pairs = [(source, launch.inputs[slot]) for slot, source in enumerate(sources) if slot in launch.inputs]
        output_pairs = [
            (shape, launch.outputs[slot]) for slot, shape in enumerate(kernel.output_shapes) if slot in launch.outputs
        ]
        size_mismatches = sum(
            _has_element_count_mismatch(*pair)
            for pair in (*output_pairs, *((source.shape, dumped_tensor) for source, dumped_tensor in input_pairs))
        )
        pending_producers = sum(
            source.kind == "output"
            and source.name not in self._latest_launches
            and _escape_name_and_strip_op_suffix(source.name) in self._dumped_groups
            for source in sources
        )
        if size_mismatches or pending_producers:
            return size_mismatches, pending_producers, 0
        overwritten_inputs = [launch.inputs.get(slot) for slot in get_overwritten_input_slots(launch.type)]
        return (
            0,
            0,
            sum(
                self._has_content_mismatch(source, dumped_tensor)
                for source, dumped_tensor in input_pairs
                if dumped_tensor not in overwritten_inputs
            ),
        )

    def _has_content_mismatch(self, source: KernelInputSource, dumped_tensor: DumpedTensor) -> bool:
        producer = self._latest_launches.get(source.name) if source.kind == "output" else None
        expected_tensor = (
            producer.outputs.get(source.slot) if producer else self._input_only_tensors.get((source.name, source.slot))
        )
        return expected_tensor is not None and _sample_dumped_tensor_elements(
            expected_tensor
        ) != _sample_dumped_tensor_elements(dumped_tensor)
