"""Time `opscope compare MODEL --on A --on B` against Polygraphy's save and compare. Exits 1 if a target is missed."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from command_timer import measure_subprocess

MIN_SPEEDUP, MAX_MEMORY_RATIO = 3, 1 / 3
MODELS = ("microsoft/resnet-50", "distilbert/distilbert-base-uncased")
BASELINE_SCRIPT = (
    "import sys, numpy, onnxruntime; onnxruntime.InferenceSession(sys.argv[1]).run(None, dict(numpy.load(sys.argv[2])))"
)
INPUTS_TO_JSON_SCRIPT = """import sys, numpy
from polygraphy.json import save_json
save_json([dict(numpy.load(sys.argv[1]))], sys.argv[2])"""


def export_model(name, directory):
    import numpy as np
    import torch
    import transformers
    from injection import onnx_faults

    if "resnet" in name:
        model_class, batch = transformers.AutoModelForImageClassification, {"pixel_values": torch.randn(1, 3, 224, 224)}
    else:
        model_class = transformers.AutoModelForMaskedLM
        batch = {
            "input_ids": torch.randint(1000, 9000, (1, 128)),
            "attention_mask": torch.ones(1, 128, dtype=torch.long),
        }
    np.savez(
        directory / "inputs.npz",
        **onnx_faults.record_and_export(model_class.from_pretrained(name), batch, directory, dynamo=False),
    )


def benchmark_against_polygraphy(name, directory, peer_python):
    subprocess.run([sys.executable, __file__, "--export", name, directory], check=True, capture_output=True)
    model, inputs, json_inputs, saved_outputs = (
        directory / item for item in ("model.onnx", "inputs.npz", "inputs.json", "outputs.json")
    )
    subprocess.run([peer_python, "-c", INPUTS_TO_JSON_SCRIPT, inputs, json_inputs], check=True, capture_output=True)
    baseline_memory = measure_subprocess([sys.executable, "-c", BASELINE_SCRIPT, model, inputs])[1]
    polygraphy_command = [
        Path(peer_python).with_name("polygraphy"),
        "run",
        model,
        "--onnxrt",
        "--onnx-outputs",
        "mark",
        "all",
        "--load-inputs",
        json_inputs,
    ]
    steps = [
        measure_subprocess([*polygraphy_command, option, saved_outputs])
        for option in ("--save-outputs", "--load-outputs")
    ]
    polygraphy_seconds, polygraphy_memory = (
        sum(step[0] for step in steps),
        max(step[1] for step in steps) - baseline_memory,
    )
    target_flags = ["--on", "onnxruntime:opt=none", "--on", "onnxruntime"]
    seconds, memory, verdict = measure_subprocess(
        [sys.executable, "-m", "opscope", "compare", model, "--inputs", inputs, *target_flags], 3
    )
    targets_met = [
        polygraphy_seconds / seconds >= MIN_SPEEDUP,
        memory - baseline_memory <= MAX_MEMORY_RATIO * polygraphy_memory,
    ]
    labels = ["met" if item else "MISSED" for item in targets_met]
    print(f"{name}: {verdict}")
    print(f"  {seconds:6.1f} s   Polygraphy {polygraphy_seconds:6.1f} s   {labels[0]}")
    print(
        f"  {memory - baseline_memory:6.0f} MB  Polygraphy {polygraphy_memory:6.0f} MB  {labels[1]}  above a plain "
        f"{baseline_memory:.0f} MB"
    )
    return all(targets_met)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", help="a Python that has polygraphy, onnx and onnxruntime")
    parser.add_argument("--export", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}
    if arguments.export:
        return export_model(arguments.export[0], Path(arguments.export[1]))
    targets_met = []
    for name in MODELS:
        with tempfile.TemporaryDirectory() as directory:
            targets_met.append(benchmark_against_polygraphy(name, Path(directory), arguments.peers))
    return 0 if all(targets_met) else 1


if __name__ == "__main__":
    sys.exit(main())
