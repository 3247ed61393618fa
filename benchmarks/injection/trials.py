"""Record a fault or a variation, and compare the runs both with and without their tensors."""

from typing import NamedTuple

import torch

import opscope
from injection.faults import FAULTS
from injection.models import MODELS
from injection.training_job import TrainingJob
from injection.variations import VARIATIONS

BFLOAT16_EPSILON = 2.0**-7
CPU_DEVICES = ("cpu", "cpu")


class InjectionTrial(NamedTuple):
    name: str
    precision: str
    method: str
    is_correct: bool
    result: opscope.CompareResult


def compare_with_both_methods(reference, suspect):
    """Yield the method name and the result of a comparison by tensors, and then of one by statistics only."""
    runs = [opscope.open_run(directory) for directory in (reference, suspect)]
    yield "tensors", opscope.compare(*runs)
    for run in runs:  # Without this option, the run is equivalent to one recorded without tensors.
        del run.metadata["options"]["tensors"]
    yield "statistics", opscope.compare(*runs)


def run_fault_trials(directory, model, fault, seed, devices=CPU_DEVICES):
    """Yield the trials of `fault`, or none if it does not apply to `model`. bfloat16 is tested only if the error
    exceeds its epsilon.
    """
    reference, name = directory / f"{model}-{seed}", f"{model} {fault} {seed}"
    if not reference.exists():
        TrainingJob(MODELS[model], seed, devices[0]).record_run(reference, tensors=True)
    fault_error = 1.0
    for dtype in (torch.float32, torch.bfloat16):
        job = TrainingJob(MODELS[model], seed, devices[1])
        job.dtype = dtype
        job.random.seed(name)
        try:
            is_culprit = FAULTS[fault](job)
            job.record_run(directory / "suspect", tensors=True)
        except IndexError:
            return
        for method, result in compare_with_both_methods(reference, directory / "suspect"):
            is_correct = bool(result.culprit and is_culprit(result.culprit))
            if is_correct and (dtype, method) == (torch.float32, "tensors"):
                fault_error = result.culprits[0].error
            yield InjectionTrial(name, str(dtype).removeprefix("torch."), method, is_correct, result)
        if fault_error <= BFLOAT16_EPSILON:
            return


def run_healthy_trials(directory, model, variation, seed, devices=CPU_DEVICES):
    jobs = [TrainingJob(MODELS[model], seed, device) for device in devices]
    try:
        VARIATIONS[variation](*jobs)
    except IndexError:
        return
    runs = [
        job.record_run(directory / side, tensors=True) for job, side in zip(jobs, ("reference", "suspect"), strict=True)
    ]
    for method, result in compare_with_both_methods(*runs):
        yield InjectionTrial(f"{model} {variation} {seed}", "healthy", method, result.verdict != "diverged", result)
