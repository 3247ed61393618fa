"""Time the whole `opscope compare` command against `msprobe compare`. Exits 1 if a target is missed."""

import argparse
import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

from command_timer import measure_subprocess

MIN_SPEEDUP = 10
SUSPECT_VARIANTS = ("same", "fault", "bfloat16")


def build_resnet50(variant):
    import torch
    import transformers

    torch.manual_seed(0)
    model, images = transformers.ResNetModel(transformers.ResNetConfig()).eval(), torch.randn(1, 3, 224, 224)
    if variant == "fault":
        model.encoder.stages[1].layers[0].layer[0].normalization.eps = 0.1
    dtype = torch.bfloat16 if variant == "bfloat16" else torch.float32
    return model.to(dtype), images.to(dtype)


def record_resnet(tool, directory, variant):
    import torch

    model, images = build_resnet50(variant)
    with contextlib.ExitStack() as stack, torch.no_grad():
        if tool == "opscope":
            import opscope

            stack.enter_context(opscope.record(directory, tensors=True))
        else:
            from msprobe.pytorch import PrecisionDebugger

            debugger = PrecisionDebugger(dump_path=directory, level="L1", task="tensor")
            debugger.start(model=model)
            stack.callback(debugger.stop)
        model(images)


def record_long_run(directory, operator_count, dtype):
    import torch
    from workloads import tiny_llama_train

    import opscope

    torch.manual_seed(0)
    model, step = tiny_llama_train()
    model.to(getattr(torch, dtype))
    with opscope.record(directory) as recording:
        while recording.operators < operator_count:
            step()


def benchmark_against_msprobe(directory, peer_python):
    for tool, python in (("opscope", sys.executable), ("msprobe", peer_python)):
        for variant in ("reference", *SUSPECT_VARIANTS):
            command = [python, __file__, "--record", tool, directory / tool / variant, variant]
            subprocess.run(command, check=True, capture_output=True)
    for variant in SUSPECT_VARIANTS:
        opscope_runs = [directory / "opscope" / name for name in ("reference", variant)]
        seconds, _, verdict = measure_subprocess([sys.executable, "-m", "opscope", "compare", *opscope_runs], repeats=5)
        golden, target = (next((directory / "msprobe" / name).rglob("dump.json")) for name in ("reference", variant))
        msprobe_seconds = measure_subprocess(
            [Path(peer_python).with_name("msprobe"), "compare", "-tp", target, "-gp", golden, "-o", directory / "out"],
            3,
        )[0]
        is_met = msprobe_seconds / seconds >= MIN_SPEEDUP
        figures = f"{seconds:5.2f} s  msprobe {msprobe_seconds:5.1f} s  {msprobe_seconds / seconds:4.1f} times"
        print(f"ResNet-50 {variant:9} {figures}  {'met' if is_met else 'MISSED'}  {verdict}", flush=True)
        yield is_met


def benchmark_long_runs(directory):
    for operator_count in (100_000, 1_000_000):
        for dtype in ("float32", "bfloat16"):
            subprocess.run(
                [
                    sys.executable,
                    __file__,
                    "--long",
                    directory / f"{dtype}-{operator_count}",
                    str(operator_count),
                    dtype,
                ],
                check=True,
            )
        for dtype in ("float32", "bfloat16"):
            runs = [directory / f"{run_dtype}-{operator_count}" for run_dtype in ("float32", dtype)]
            seconds, megabytes, verdict = measure_subprocess([sys.executable, "-m", "opscope", "compare", *runs])
            print(
                f"{operator_count:9,} operators {dtype:9} {seconds:6.1f} s {megabytes:6.0f} MB  {verdict}", flush=True
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", help="a Python that has torch, transformers and mindstudio-probe")
    parser.add_argument("--record", nargs=3, help=argparse.SUPPRESS)
    parser.add_argument("--long", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.record:
        return record_resnet(*arguments.record)
    if arguments.long:
        return record_long_run(arguments.long[0], int(arguments.long[1]), arguments.long[2])
    with tempfile.TemporaryDirectory() as temporary_directory:
        targets_met = (
            list(benchmark_against_msprobe(Path(temporary_directory), arguments.peers)) if arguments.peers else []
        )
        benchmark_long_runs(Path(temporary_directory))
    return 0 if all(targets_met) else 1


if __name__ == "__main__":
    sys.exit(main())
