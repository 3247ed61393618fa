"""Tests of importing the dumps that the real msprobe writes for PyTorch and MindSpore."""

import io
import json
import shutil
import subprocess
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.dump_fuzzer import are_arrays_identical, assert_fails_safely, draw_corrupted_bytes, read_all_arrays
from support.run_helpers import (
    MINDSPORE_PYTHON,
    find_operators,
    get_tensor_bits,
    needs_mindspore,
    query_column,
    query_rows,
    run_cli,
    write_script,
)

import opscope
from opscope.errors import DumpError
from opscope.formats.msprobe import dump_reader
from opscope.formats.msprobe.entry_locations import parse_msprobe_entry_name
from opscope.formats.msprobe.pt_file import load_pt

PYTORCH_SCRIPT = """
    import sys, numpy, torch
    from torch import nn
    from msprobe.pytorch import PrecisionDebugger

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Sequential(nn.Linear(4, 3), nn.Tanh()), nn.Linear(3, 2)

        def forward(self, x, shift):
            y = self.head(self.body(x)).bfloat16() * 2
            return -torch.log(y.sum(dim=1) + shift).mean()

    task, level, out = sys.argv[1:]
    torch.manual_seed(0)
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    debugger = PrecisionDebugger(task=task, level=level, dump_path=out)
    for shift in (100, -100):
        x, weight = torch.randn(5, 4), net.head.weight.detach().numpy().copy()
        optimizer.zero_grad()
        debugger.start(model=net)
        net(x, shift).backward()
        optimizer.step()
        debugger.stop()
        debugger.step()
        numpy.savez(f"{out}-{shift}.npz", x=x.numpy(), weight=weight, gradient=net.head.weight.grad.numpy())
"""
MINDSPORE_SCRIPT = """
    import json, sys, numpy, mindspore
    from mindspore import mint, nn, ops
    # msprobe takes each tensor's norm with a kernel that the CPU lacks.
    mint.norm = lambda x: mindspore.Tensor(numpy.linalg.norm(x.asnumpy()))
    from msprobe.mindspore import PrecisionDebugger

    class Net(nn.Cell):
        def __init__(self):
            super().__init__()
            self.fc = nn.Dense(4, 3, weight_init="ones", bias_init="zeros")

        def construct(self, x):
            return ops.log(self.fc(x)).sum()

    task, level, out = sys.argv[1:]
    with open("config.json", "w") as file:
        json.dump({"task": task, "level": level, "dump_path": out, task: {"data_mode": ["all"]}}, file)
    debugger, net = PrecisionDebugger(config_path="config.json"), Net()
    x = mindspore.Tensor(numpy.arange(-5, 3, dtype="float32").reshape(2, 4))
    debugger.start(model=net)
    mindspore.value_and_grad(net, None, net.trainable_params())(x)
    debugger.stop()
    debugger.step()
"""


def write_msprobe_dump(factory, source, task, level):
    directory = factory.mktemp("msprobe")
    command = [MINDSPORE_PYTHON, write_script(directory, source), task, level, directory / "dump"]
    completed = subprocess.run(command, capture_output=True, text=True, cwd=directory)
    assert completed.returncode == 0, completed.stderr
    return directory / "dump"


@pytest.fixture(scope="module")
def mixed_level_dump(tmp_path_factory):
    return write_msprobe_dump(tmp_path_factory, PYTORCH_SCRIPT, "tensor", "mix")


def load_named_tensor(run, role, name, step=0):
    [value] = query_column(run, f"select value from marks where role = '{role}' and name = '{name}' and step = {step}")
    return run.tensor(value).numpy()


@needs_mindspore
def test_tensors_of_apis_and_modules(mixed_level_dump):
    run, expected = opscope.open_run(mixed_level_dump), np.load(f"{mixed_level_dump}-100.npz")
    first, head = find_operators(run, "msprobe.linear")[:2]
    assert (first.module, head.module, head.line) == ("body.0", "head", 12) and head.file.endswith("program.py")
    assert are_arrays_identical(first.inputs[0].numpy(), expected["x"]) and are_arrays_identical(
        head.inputs[1].numpy(), expected["weight"]
    )
    assert head.inputs[0].id == find_operators(run, "msprobe.tanh")[0].outputs[0].id
    assert are_arrays_identical(load_named_tensor(run, "parameter", "head.weight"), expected["weight"])
    assert are_arrays_identical(load_named_tensor(run, "gradient", "head.weight"), expected["gradient"])
    assert find_operators(run, "msprobe.mul")[0].outputs[0].dtype == "bfloat16"
    assert find_operators(run, "msprobe.sum")[0].arguments["dim"] == 1
    backward = find_operators(run, "msprobe.linear_backward")[0]
    assert (backward.module, backward.phase, backward.line) == ("head", "backward", 12)
    origin = opscope.find_nan(run).origin
    assert (origin.type, origin.step, origin.line) == ("msprobe.log", 1, 13)


@needs_mindspore
def test_statistics_of_apis(tmp_path_factory, mixed_level_dump):
    directory = write_msprobe_dump(tmp_path_factory, PYTORCH_SCRIPT, "statistics", "L1")
    run, x = opscope.open_run(directory), np.load(f"{directory}-100.npz")["x"]
    [row] = query_rows(run, f"select * from tensors where id = {run.op(0).inputs[0].id}")
    np.testing.assert_allclose(
        [row[key] for key in ("max", "mean", "l2")], [x.max(), x.mean(), np.linalg.norm(x)], 1e-5
    )
    assert query_column(run, "select distinct type from ops where phase = 'optimizer'") == ["msprobe.add_"]
    assert opscope.find_nan(run).origin.type == "msprobe.log"
    assert opscope.compare(mixed_level_dump, run).verdict != "diverged"


@needs_mindspore
def test_level_l0_has_only_modules(tmp_path_factory):
    ops = query_rows(
        write_msprobe_dump(tmp_path_factory, PYTORCH_SCRIPT, "tensor", "L0"),
        "select * from ops where step = 0 order by id",
    )
    forward = [(op["type"], op["module"], len(op["inputs"])) for op in ops if op["phase"] == "forward"]
    assert forward == [("msprobe.linear", "body.0", 3), ("msprobe.tanh", "body.1", 1), ("msprobe.linear", "head", 3)]


@needs_mindspore
def test_a_dump_of_a_mindspore_program(tmp_path_factory):
    run = opscope.open_run(write_msprobe_dump(tmp_path_factory, MINDSPORE_SCRIPT, "tensor", "mix"))
    assert are_arrays_identical(load_named_tensor(run, "parameter", "fc.weight"), np.ones((3, 4), np.float32))
    log = find_operators(run, "msprobe.log")[0]
    assert log.inputs[0].numpy().tolist() == [[-14] * 3, [2] * 3] and log.line == 14
    assert opscope.find_nan(run).origin.type == "msprobe.log"


@needs_mindspore
def test_a_moved_dump_imports_without_torch_and_rejects_path_traversal(mixed_level_dump, tmp_path, out):
    moved = shutil.copytree(mixed_level_dump, tmp_path / "moved")
    completed = run_cli("import", moved, "-o", out, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert completed.returncode == 0 and "| torch\n" not in completed.stderr
    [file] = moved.glob("step0/*/dump.json")
    file.write_text(file.read_text().replace('"data_name": "', '"data_name": "../../', 1))
    with pytest.raises(DumpError, match="is not the name of a file in dump_tensor_data"):
        opscope.open_run(moved)


def test_entry_names_are_parsed():
    canonical_names = {"Tensor.__itruediv__.3.forward": "div_", "Tensor.__invert__.0.forward": "invert"}
    canonical_names |= {"Primitive.math_ops.Log.0.backward": "log", "Cell.a.b.Dense.forward.1": "dense"}
    assert {name: parse_msprobe_entry_name(name).canonical_name for name in canonical_names} == canonical_names
    assert parse_msprobe_entry_name("Module.Net.backward.2") == ("net", "backward", "", "Module.Net.forward.2")


def serialize_with_torch(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


BASE_TENSOR = torch.arange(24.0).reshape(2, 3, 4)
COMPLEX_TENSOR = torch.complex(BASE_TENSOR, BASE_TENSOR + 1)
TORCH_DTYPES = [torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.uint16, torch.int64, torch.float16]
VIEWS = [
    BASE_TENSOR.permute(2, 0, 1),
    BASE_TENSOR[1:, ::2, 1],
    BASE_TENSOR[1, 1, 1],
    BASE_TENSOR[:0],
    BASE_TENSOR[0, 0].expand(3, 4),
    COMPLEX_TENSOR.conj(),
]


@pytest.mark.parametrize(
    "tensor", [*VIEWS, COMPLEX_TENSOR.conj().imag, torch.nn.Parameter(BASE_TENSOR), *map(BASE_TENSOR.to, TORCH_DTYPES)]
)
def test_pt_files_load_with_exact_bytes(tmp_path, tensor):
    (tmp_path / "a.pt").write_bytes(serialize_with_torch(tensor))
    values = load_pt(tmp_path / "a.pt")
    assert (getattr(torch, values.dtype.name), values.shape, values.tobytes()) == get_tensor_bits(tensor)


@pytest.mark.parametrize(
    "value", [BASE_TENSOR.to_sparse(), [BASE_TENSOR, BASE_TENSOR], BASE_TENSOR[0, 0, 0].expand(1 << 40), print]
)
def test_unsupported_pickles_are_rejected(tmp_path, value):
    (tmp_path / "a.pt").write_bytes(serialize_with_torch(value))
    with pytest.raises(DumpError, match=r"a\.pt"):
        load_pt(tmp_path / "a.pt")


@given(st.data())
def test_fuzzed_pt(tmp_path_factory, data):
    file, original_bytes = tmp_path_factory.getbasetemp() / "a.pt", serialize_with_torch(BASE_TENSOR)
    file.write_bytes(data.draw(draw_corrupted_bytes(original_bytes)))
    with assert_fails_safely():
        assert are_arrays_identical(load_pt(file), BASE_TENSOR.numpy())
    with zipfile.ZipFile(io.BytesIO(original_bytes)) as source, zipfile.ZipFile(file, "w") as copy:
        for name in source.namelist():
            copy.writestr(
                name, data.draw(draw_corrupted_bytes(source.read(name))) if name.endswith(".pkl") else source.read(name)
            )
    with assert_fails_safely():
        assert np.isin(load_pt(file), BASE_TENSOR.numpy()).all()


KEYS = st.sampled_from(["input_args", "input_kwargs", "input", "output", "parameters", "type", "value", "Max", "dtype"])
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["torch.float32", "nan", "a.pt"])
TENSORS = st.fixed_dictionaries(
    {"dtype": st.just("Float32"), "shape": LEAVES | st.lists(st.integers(), max_size=3)},
    optional=dict.fromkeys(["Max", "Mean", "Norm", "data_name"], LEAVES),
)


def make_container_strategy(inner):
    return st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3)


JSON_VALUES = st.recursive(LEAVES | TENSORS, make_container_strategy, max_leaves=6)
NAMES = st.sampled_from(
    ["Torch.a.0.forward", "Torch.a.0.backward", "Cell.b.B.forward.0", "Cell.b.B.parameters_grad", "?"]
)


@given(
    *[
        st.dictionaries(NAMES, values, max_size=3)
        for values in (st.dictionaries(KEYS, JSON_VALUES, max_size=3), NAMES | JSON_VALUES, JSON_VALUES)
    ]
)
def test_fuzzed_json(tmp_path_factory, data, construct, stack):
    (directory := tmp_path_factory.getbasetemp() / "json").mkdir(exist_ok=True)
    for name, content in (("dump", {"data": data}), ("construct", construct), ("stack", stack)):
        (directory / f"{name}.json").write_text(json.dumps(content))
    with assert_fails_safely():
        assert read_all_arrays(dump_reader, directory) == []
