"""Measure how many operators of pretrained models replay bit for bit. Exits 1 if the target is missed."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from injection import onnx_faults

import opscope

MIN_IDENTICAL_RATIO = 0.99


def load_gpt2():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return model, {"input_ids": torch.randint(50_000, (2, 64))}


def load_resnet():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return model, {"pixel_values": torch.randn(2, 3, 224, 224)}


def record_training(model, batch, output_directory):
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5)
    labels = batch.get("input_ids", torch.tensor([3, 7]))
    with opscope.record(output_directory, tensors=True):
        model(**batch, labels=labels).loss.backward()
        optimizer.step()


def record_deployment(model, batch, output_directory):
    model.config.use_cache = False
    inputs = onnx_faults.record_and_export(model.eval(), batch, output_directory.parent, dynamo=True)
    opscope.record_model(
        output_directory.parent / "model.onnx", output_directory, on="onnxruntime", inputs=inputs, tensors=True
    )


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    is_met = True
    for build in (load_gpt2, load_resnet):
        for record in (record_training, record_deployment):
            with tempfile.TemporaryDirectory() as directory:
                torch.manual_seed(0)
                record(*build(), Path(directory, "run"))
                start = time.perf_counter()
                result = opscope.replay(Path(directory, "run"))
            identical_count, seconds = result.counts["identical"], time.perf_counter() - start
            print(
                f"{build.__name__.removeprefix('load_')} {record.__name__.removeprefix('record_')}: "
                f"{identical_count:,} of {result.total:,} in {seconds:.1f} s"
            )
            for group in result.groups:
                print(f"    {group.count} {group.type}: {group.reason}")
            is_met &= identical_count >= MIN_IDENTICAL_RATIO * result.total
    return not is_met


if __name__ == "__main__":
    sys.exit(main())
