"""Compile the Triton scan kernel for an H100, without a GPU. Prints one JSON line for each TYPE:RANK argument."""

import json
import re
import subprocess
import sys
import tempfile

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import create_function_from_signature

from opscope.scan.device import kernel_launcher
from opscope.scan.device.tensor_traversal import plan_strided_tensor_traversal
from opscope.store.stride_arithmetic import compute_row_major_strides

HOPPER_TARGET = GPUTarget("cuda", 90, 32)


def compile_kernel(dtype, rank):
    """Compile the kernel with the arguments of a real launch, bound by Triton's own binder."""
    layout = plan_strided_tensor_traversal(dtype, (16,) * rank, compute_row_major_strides((20,) * rank))
    launch = kernel_launcher.create_scan_launcher(layout, address=0, is_nvidia=True)
    kernel, launch_options = launch.kernel, launch.options
    backend = triton.compiler.make_backend(HOPPER_TARGET)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, *specialization = kernel._pack_args(
        backend, launch_options, *bind(0, 0, 0, *launch.arguments, **launch_options)
    )
    return triton.compile(triton.compiler.ASTSource(kernel, *specialization), HOPPER_TARGET, vars(options))


def inspect_kernel(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return {
        "target": re.search(r"\.target (\w+)", kernel.asm["ptx"])[1],
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "uses_float64": ".f64" in kernel.asm["ptx"],
        "flushes_subnormals": ".ftz" in kernel.asm["ptx"],
        "loads_runs": bool(re.search(r"ld\.global\.v\d", kernel.asm["ptx"])),
        "shuffles": kernel.asm["ptx"].count("shfl."),
    }


if __name__ == "__main__":
    for form in sys.argv[1:]:
        dtype, rank = form.split(":")
        print(json.dumps(inspect_kernel(compile_kernel(dtype, int(rank)))))
