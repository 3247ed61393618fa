"""Measure the overhead of recording, against msprobe and DebugMode. Exits 1 if a target is missed."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

WORKLOADS = ("resnet50_infer", "gpt2_train", "tiny_llama_train")
MAX_ADDED_TIME_RATIO = {"statistics": 1 / 4, "tensors": 1 / 3}
MAX_SIZE_RATIO = 1 / 2
MAX_UNSELECTED_SLOWDOWN, MAX_LIGHT_MODE_SLOWDOWN = 1.02, 1.05


def measure_overhead(python, tool, mode, workload, repeats, device="cpu"):
    command = [python, Path(__file__).with_name("overhead_worker.py"), tool, mode, workload, device]
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}
    outputs = (
        subprocess.run(command, capture_output=True, text=True, check=True, env=environment) for _ in range(repeats)
    )
    results = [json.loads(output.stdout.splitlines()[-1]) for output in outputs]
    return {key: statistics.median(result[key] for result in results) for key in results[0]}


def check_target(title, value, target, detail=""):
    """Print `value` and `target`, and return whether `value` is at most `target`."""
    verdict = "met" if value <= target else "MISSED"
    print(f"{title:32} {value:8.2f}  target {target:8.2f}  {verdict:6}  {detail}", flush=True)
    return value <= target


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="a Python that has torch, transformers and mindstudio-probe")
    parser.add_argument("--repeats", type=int, default=3, help="processes for each of opscope's figures")
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    arguments = parser.parse_args()
    targets_met, pythons = [], {"msprobe": arguments.peers, "debugmode": sys.executable}
    for workload in arguments.workloads:
        for mode, ratio in MAX_ADDED_TIME_RATIO.items():
            opscope_result = measure_overhead(sys.executable, "opscope", mode, workload, arguments.repeats)
            peers = {tool: measure_overhead(python, tool, mode, workload, 1) for tool, python in pythons.items()}
            target = 1 + ratio * (min(peer["slowdown"] for peer in peers.values()) - 1)
            detail = "  ".join(f"{tool} {peer['slowdown']:.2f}" for tool, peer in peers.items())
            targets_met.append(check_target(f"{workload} {mode}", opscope_result["slowdown"], target, detail))
        msprobe_megabytes = peers["msprobe"]["megabytes"]
        targets_met.append(
            check_target(
                f"{workload} MB a step",
                opscope_result["megabytes"],
                MAX_SIZE_RATIO * msprobe_megabytes,
                f"msprobe {msprobe_megabytes:.0f}",
            )
        )
        unselected_result = measure_overhead(sys.executable, "opscope", "unselected", workload, 1)
        targets_met.append(
            check_target(f"{workload} unselected", unselected_result["slowdown"], MAX_UNSELECTED_SLOWDOWN)
        )
        if workload == "gpt2_train":
            light_result = measure_overhead(sys.executable, "opscope", "light", workload, arguments.repeats)
            targets_met.append(check_target(f"{workload} light", light_result["slowdown"], MAX_LIGHT_MODE_SLOWDOWN))
    return 0 if all(targets_met) else 1


if __name__ == "__main__":
    sys.exit(main())
