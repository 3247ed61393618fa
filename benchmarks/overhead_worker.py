"""Time one recorder on one workload, in this process: TOOL MODE WORKLOAD [DEVICE]. Prints one JSON line."""

import contextlib
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from workloads import WORKLOADS

STEP_COUNT = 4
UNSELECTED_SECONDS = 30


def measure_seconds(action):
    start = time.perf_counter()
    action()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def instrument_with_opscope(stack, model, step, directory, tensors):
    import opscope

    stack.enter_context(opscope.record(directory / "run", tensors=tensors))
    return step


def instrument_with_msprobe(stack, model, step, directory, tensors):
    from msprobe.pytorch import PrecisionDebugger

    debugger = PrecisionDebugger(dump_path=str(directory), level="L1", task="tensor" if tensors else "statistics")

    def run_dumped_step():
        debugger.start(model=model)
        step()
        debugger.stop()
        debugger.step()

    return run_dumped_step


def instrument_with_debugmode(stack, model, step, directory, tensors):
    """DebugMode writes no files, so its log is saved after each step."""
    from torch.utils._debug_mode import DebugMode

    def run_logged_step():
        file = directory / str(time.monotonic_ns())
        with DebugMode() as log, (DebugMode.record_outputs if tensors else DebugMode.log_tensor_hashes)():
            step()
        if tensors:
            torch.save([entry.record["output"] for entry in log.logs if entry.record], file)
        else:
            file.write_text(log.debug_string())

    return run_logged_step


TOOLS = {"opscope": instrument_with_opscope, "msprobe": instrument_with_msprobe, "debugmode": instrument_with_debugmode}


def measure_recorded_steps(tool, tensors, model, step, directory):
    baseline_seconds = statistics.median(measure_seconds(step) for _ in range(STEP_COUNT + 1))
    stack = contextlib.ExitStack()
    recorded_step = TOOLS[tool](stack, model, step, directory, tensors)
    step_seconds = (
        statistics.median(measure_seconds(recorded_step) for _ in range(STEP_COUNT))
        + measure_seconds(stack.close) / STEP_COUNT
    )
    byte_count = sum(file.stat().st_size for file in directory.rglob("*") if file.is_file())
    return {
        "slowdown": step_seconds / baseline_seconds,
        "plain_seconds": baseline_seconds,
        "megabytes": byte_count / STEP_COUNT / 1e6,
    }


def measure_interleaved_steps(step, directory, **options):
    """Alternate unrecorded and recorded steps, so that drift in the machine's speed affects both equally."""
    import opscope

    ratios, deadline = [], time.monotonic() + UNSELECTED_SECONDS
    while time.monotonic() < deadline or len(ratios) < 5:
        baseline_seconds = statistics.median(measure_seconds(step) for _ in range(3))
        with opscope.record(directory / str(len(ratios)), **options):
            step()  # Warm up: in its first step, light mode also scans the initial weights.
            ratios.append(statistics.median(measure_seconds(step) for _ in range(3)) / baseline_seconds)
    return {"slowdown": statistics.median(ratios)}


def main(tool, mode, workload, device="cpu"):
    torch.manual_seed(0)
    model, step = WORKLOADS[workload](device=device)
    step(), step()
    with tempfile.TemporaryDirectory() as name:
        if mode in ("unselected", "light"):
            return measure_interleaved_steps(
                step, Path(name), **({"light": True} if mode == "light" else {"steps": "1000000"})
            )
        return measure_recorded_steps(tool, mode == "tensors", model, step, Path(name))


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
