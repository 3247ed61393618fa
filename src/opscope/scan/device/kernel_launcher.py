"""Launch configurations of the Triton kernels. Each is computed once per layout, since every tensor needs a launch."""

from typing import Any

import triton.language as tl

from opscope.scan import record_format
from opscope.scan.device import partial_result_layout, triton_kernel
from opscope.scan.device.tensor_traversal import TensorTraversal, TraversalAxis
from opscope.text.warnings_and_progress import warn_if_slow

VECTOR_LENGTH = 4
# Enough programs to fill a large GPU. Few rows are cheap to merge, and short sums limit float32 rounding error.
_TARGET_PROGRAM_COUNT, _MIN_BLOCKS_PER_PROGRAM, _MAX_BLOCKS_PER_PROGRAM = 2048, 16, 128
_MAX_REGISTERS = 128


class KernelLauncher:
    """A callable that launches `kernel`, given a raw stream handle and the kernel's address arguments.

    It is bound to the device that is current at its first call.
    """

    def __init__(
        self, kernel: Any, program_count: int, output_bytes: int, arguments: tuple[Any, ...], **options: int
    ) -> None:
        self.kernel, self.program_count, self.arguments, self.options = kernel, program_count, arguments, options
        self.output_bytes = output_bytes
        """The number of bytes that the kernel writes."""
        self._compiled_kernel: Any = None

    def __call__(self, stream: int, *addresses: int) -> None:
        if self._compiled_kernel:
            self._compiled_kernel(*addresses, *self.arguments, stream=stream)
            return
        # Triton's dispatch takes several times as long as the launch, so keep the compiled kernel. Triton's interpreter
        # returns None.
        with warn_if_slow("compiling a GPU kernel; this happens once for each type and number of axes"):
            compiled = self.kernel[(self.program_count,)](*addresses, *self.arguments, **self.options)
        self._compiled_kernel = compiled and compiled[self.program_count, 1, 1]


def _supports_vector_loads(traversal: TensorTraversal) -> bool:
    """Return whether the innermost axis is contiguous and every row starts at a multiple of `VECTOR_LENGTH`."""
    *outer_axes, innermost_axis = traversal.axes or [TraversalAxis(0, 1, 1)]
    offsets = (
        traversal.first_position,
        innermost_axis.size,
        *(extent for axis in outer_axes for extent in (axis.position_stride, axis.memory_stride)),
    )
    return innermost_axis.position_stride == innermost_axis.memory_stride == 1 and not any(
        offset % VECTOR_LENGTH for offset in offsets
    )


def create_scan_launcher(traversal: TensorTraversal, address: int, is_nvidia: bool) -> KernelLauncher | None:
    """Return a launcher that scans `traversal`, or None if it has too many axes.

    The launcher takes the addresses of the elements, the lookup table and the output rows. Only the alignment of
    `address` is used.
    """
    if len(traversal.axes) > triton_kernel.MAX_AXES:
        return None
    blocks_per_program = min(
        max(-(-len(traversal.block_indices) // _TARGET_PROGRAM_COUNT), _MIN_BLOCKS_PER_PROGRAM), _MAX_BLOCKS_PER_PROGRAM
    )
    program_count, float_bytes = (
        -(-len(traversal.block_indices) // blocks_per_program),
        partial_result_layout.get_accumulation_float_itemsize(traversal.component_dtype),
    )
    padding_axes = [TraversalAxis(1, 1, 0)] * (triton_kernel.MAX_AXES - len(traversal.axes))
    axis_arguments = [axis_field for axis in (*traversal.axes, *padding_axes) for axis_field in axis]
    element_type = tl.uint8 if traversal.component_dtype.itemsize == 1 else getattr(tl, traversal.component_dtype.name)
    index_type = tl.uint32 if max(traversal.position_span, traversal.memory_span) < 1 << 31 else tl.uint64
    vector_length = (
        VECTOR_LENGTH
        if address % (VECTOR_LENGTH * traversal.component_dtype.itemsize) == 0 and _supports_vector_loads(traversal)
        else 1
    )
    constexpr_arguments = (
        element_type,
        partial_result_layout.get_mask_threshold(traversal.component_dtype),
        len(traversal.axes),
        index_type,
        vector_length,
        getattr(tl, f"float{8 * float_bytes}"),
    )
    # The rare slow-path passes would use every register, which leaves fewer concurrent loads in the fast path.
    options = {"maxnreg": _MAX_REGISTERS} if is_nvidia and vector_length > 1 and float_bytes == 4 else {}
    arguments = (
        traversal.first_position,
        traversal.position_span,
        traversal.scalar_count,
        blocks_per_program,
        *axis_arguments,
        *constexpr_arguments,
    )
    output_bytes = program_count * partial_result_layout.ROW_LENGTH * float_bytes
    return KernelLauncher(
        triton_kernel.scan_chunk, program_count, output_bytes, arguments, num_warps=triton_kernel.WARP_COUNT, **options
    )


def create_copy_launcher(byte_count: int) -> KernelLauncher:
    """Return a launcher that copies `byte_count` bytes. It takes the source and destination addresses."""
    return KernelLauncher(
        triton_kernel.copy_bytes, -(-byte_count // record_format.BLOCK_LENGTH), byte_count, (byte_count,)
    )
