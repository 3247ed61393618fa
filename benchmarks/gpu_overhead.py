"""Measure the overhead of recording on a CUDA device. Exits 1 if a target is missed."""

import argparse
import sys

import torch
import triton.testing
from recording_overhead import MAX_ADDED_TIME_RATIO, check_target, measure_overhead

from opscope.dtypes import DTYPES
from opscope.scan.device import kernel_launcher, partial_result_layout
from opscope.scan.device.tensor_traversal import plan_strided_tensor_traversal

MIN_COPY_BANDWIDTH_RATIO = 0.7
TENSOR_BYTES = 1 << 30


def measure_bandwidth(action, byte_count):
    """Return the bandwidth in GB/s of `action`, which transfers `byte_count` bytes."""
    return byte_count / triton.testing.do_bench(action, return_mode="median") / 1e6


def measure_scan_bandwidth(tensor):
    dtype = DTYPES[str(tensor.dtype).removeprefix("torch.")]
    layout = plan_strided_tensor_traversal(dtype.name, tensor.shape, tensor.stride())
    launch = kernel_launcher.create_scan_launcher(layout, tensor.data_ptr(), torch.version.hip is None)
    table, rows = (
        torch.from_numpy(partial_result_layout.build_hash_key_and_decode_table(dtype)).cuda(),
        tensor.new_empty(launch.output_bytes, dtype=torch.uint8),
    )
    launch_arguments = torch.cuda.current_stream().cuda_stream, tensor.data_ptr(), table.data_ptr(), rows.data_ptr()
    return measure_bandwidth(lambda: launch(*launch_arguments), tensor.nbytes)


def check_scan_bandwidth(dtype):
    """Return whether the scan reaches its target ratio of a copy's bandwidth, which counts bytes read plus bytes
    written.
    """
    tensor = torch.randn(TENSOR_BYTES // dtype.itemsize // 4096, 4096, dtype=dtype, device="cuda")
    target = torch.empty_like(tensor)
    copy_bandwidth = measure_bandwidth(lambda: target.copy_(tensor), 2 * tensor.nbytes)
    variants = {
        "adjacent": tensor,
        "heads": tensor.view(-1, 1024, 64, 64).transpose(1, 2),
        "masked": tensor.masked_fill(tensor > 0, -torch.inf),
    }
    ratios = {name: measure_scan_bandwidth(variant) / copy_bandwidth for name, variant in variants.items()}
    is_met = ratios["adjacent"] >= MIN_COPY_BANDWIDTH_RATIO
    details = "  ".join(f"{name} {ratio:.0%}" for name, ratio in ratios.items())
    print(
        f"{dtype}: of {copy_bandwidth:.0f} GB/s, {details}  target {MIN_COPY_BANDWIDTH_RATIO:.0%}  "
        f"{'met' if is_met else 'MISSED'}"
    )
    return is_met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", help="a Python that has torch, transformers and mindstudio-probe")
    parser.add_argument("--repeats", type=int, default=3, help="processes for each of opscope's figures")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    print(torch.cuda.get_device_name())
    targets_met = [check_scan_bandwidth(dtype) for dtype in (torch.float32, torch.bfloat16)]
    torch.cuda.empty_cache()
    pythons = {"debugmode": sys.executable} | ({"msprobe": arguments.peers} if arguments.peers else {})
    for mode, ratio in MAX_ADDED_TIME_RATIO.items():
        opscope_slowdown = measure_overhead(sys.executable, "opscope", mode, "gpt2_train", arguments.repeats, "cuda")[
            "slowdown"
        ]
        peers = {
            tool: measure_overhead(python, tool, mode, "gpt2_train", 1, "cuda")["slowdown"]
            for tool, python in pythons.items()
        }
        detail = "  ".join(f"{tool} {slowdown:.2f}" for tool, slowdown in peers.items())
        targets_met.append(
            check_target(f"gpt2_train {mode}", opscope_slowdown, 1 + ratio * (min(peers.values()) - 1), detail)
        )
    return 0 if all(targets_met) else 1


if __name__ == "__main__":
    sys.exit(main())
