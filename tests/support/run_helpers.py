"""Helpers that record, query and check runs, and the skip markers that several test modules share."""

import contextlib
import inspect
import json
import os
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import opscope
from opscope.analysis.recording_completeness import describe_incomplete_recording

REPOSITORY_ROOT = Path(__file__).parents[2]
DATA_DIRECTORY = REPOSITORY_ROOT / "tests" / "data"
CASES_DIRECTORY = DATA_DIRECTORY / "cases"
PROGRAMS_DIRECTORY = DATA_DIRECTORY / "programs"
SAMPLES_DIRECTORY = REPOSITORY_ROOT.parent / "shared" / "samples" / "mindspore"
MINDSPORE_PYTHON = REPOSITORY_ROOT / ".venv-mindspore" / "bin" / "python"

needs_samples = pytest.mark.skipif(
    not SAMPLES_DIRECTORY.is_dir(), reason="the real MindSpore dumps are not beside the project"
)
IS_FULL_SUITE = bool(os.environ.get("OPSCOPE_TEST_ALL"))
"""Whether to run every case. Otherwise the slowest families of tests are sampled."""
full_suite_only = pytest.mark.skipif(not IS_FULL_SUITE, reason="a slow variant of another test; set OPSCOPE_TEST_ALL=1")
needs_mindspore = pytest.mark.skipif(
    not (REPOSITORY_ROOT / ".venv-mindspore" / "installed").exists(),
    reason="MindSpore needs Python 3.12; run `make .venv-mindspore/installed`",
)


def sample_cases(cases, stride, start=0):
    return list(cases) if IS_FULL_SUITE else list(cases)[start::stride]


def run_cli(*arguments, env=None, python=sys.executable, **options):
    command = [python, "-m", "opscope", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), **options)


def parse_strict_json(text):
    def reject_constant(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=reject_constant)


def write_script(directory, source, name="program.py"):
    path = directory / name
    path.write_text(textwrap.dedent(source))
    return path


@contextlib.contextmanager
def record_strictly(output_directory, **options):
    """Record as `opscope.record` does, and fail if the recorder left anything unrecorded."""
    with opscope.record(output_directory, **options) as recording:
        yield recording
    assert not [note for note in opscope.open_run(output_directory).notes if "unrecorded" in note]


def query_rows(output_directory, sql):
    return opscope.open_run(output_directory).query(sql).to_pylist()


def query_column(output_directory, sql):
    return opscope.open_run(output_directory).query(sql).column(0).to_pylist()


def find_operators(output_directory, type):
    run = opscope.open_run(output_directory)
    return [run.op(row["id"]) for row in run.ops.select(["id", "type"]).to_pylist() if row["type"] == type]


def list_coverage_gaps(output_directory):
    return describe_incomplete_recording(opscope.open_run(output_directory))


def get_current_line():
    return inspect.currentframe().f_back.f_lineno


def get_tensor_bits(tensor):
    """Return the dtype, shape and bytes of `tensor`, for a bitwise comparison."""
    tensor = tensor.detach()
    tensor = (tensor if tensor.layout == torch.strided else tensor.to_dense()).resolve_conj().resolve_neg()
    flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).view(-1)
    return tensor.dtype, tuple(tensor.shape), flat.view(torch.uint8).numpy().tobytes()


def build_small_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Sequential(nn.Linear(8, 8), nn.Tanh()), nn.Linear(8, 2))


def train_steps(net, steps, optimizer=None, nan_step=None):
    optimizer = optimizer or torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
    for step in range(steps):
        x = torch.randn(6, 4)
        loss = net(x.log() if step == nan_step else x).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()


@contextlib.contextmanager
def inject_kernel_fault(name, corrupt, overload="default"):
    """Replace an ATen CPU kernel with one that applies `corrupt` to its result, unless the result is float64."""
    op = getattr(getattr(torch.ops.aten, name), overload)
    original_kernel = torch.library.get_kernel(op, "CPU")

    def run_faulty_kernel(keys, *args, **kwargs):
        result = original_kernel.call_boxed(keys, *args, **kwargs)
        if result.dtype != torch.float64:
            corrupt(result)
        return result

    with warnings.catch_warnings(), torch.library._scoped_library("aten", "IMPL") as library:
        warnings.simplefilter("ignore")
        library.impl(op, run_faulty_kernel, "CPU", with_keyset=True)
        yield
