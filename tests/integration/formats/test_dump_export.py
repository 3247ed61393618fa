"""Tests of `opscope export`, which writes a run in the dump formats of other tools."""

import csv
import hashlib
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from support.run_helpers import (
    MINDSPORE_PYTHON,
    SAMPLES_DIRECTORY,
    build_small_net,
    get_tensor_bits,
    needs_mindspore,
    needs_samples,
    parse_strict_json,
    run_cli,
    train_steps,
)
from torch import nn

import opscope
from opscope.formats.exporter.operator_aliases import AliasGenerator
from opscope.formats.mindspore.dump_names import TensorFileName, escape_for_file_name, parse_tensor_file_name
from opscope.store.schema import GraphNodeRow

IMPORTABLE_FORMATS = ("mindspore", "ieb", "ieb-text", "npy", "safetensors")


def save_model(path, nodes, inputs, outputs, weights=()):
    graph = helper.make_graph(nodes, "g", inputs, [onnx.ValueInfoProto(name=name) for name in outputs], list(weights))
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), path)
    return path


@pytest.fixture(scope="module")
def training_run(tmp_path_factory):
    net = build_small_net()
    with opscope.record(tmp_path_factory.mktemp("trained") / "run", tensors=True) as recording:
        train_steps(net, 2)
    return recording.path, net


@pytest.fixture(scope="module", params=["pytorch", "onnxruntime"])
def mixed_dtype_run(request, tmp_path_factory):
    """A run of two steps with bfloat16, scalar, empty, integer, boolean and non-finite tensors."""
    directory = tmp_path_factory.mktemp(request.param)
    batches = [np.random.default_rng(seed).normal(size=(3, 5)).astype("float32") for seed in range(2)]
    if request.param == "pytorch":
        with opscope.record(directory / "run", tensors=True) as recording:
            for x in map(torch.from_numpy, batches):
                x.bfloat16().float().sum(), x[:0].exp(), x.argmax(1), x > 0, x.log(), x.t().double()
                recording.step()
        return opscope.open_run(directory / "run")
    node_specs = {
        "half": ("Cast", ["x"], {"to": TensorProto.BFLOAT16}),
        "total": ("ReduceSum", ["x"], {"keepdims": 0}),
        "none": ("Slice", ["x", "zero", "zero"], {}),
        "best": ("ArgMax", ["x"], {}),
        "flag": ("IsNaN", ["x"], {}),
        "log": ("Log", ["x"], {}),
    }
    nodes = [
        helper.make_node(op_type, input_names, [name], f"/part/{name}", **attributes)
        for name, (op_type, input_names, attributes) in node_specs.items()
    ]
    nodes.append(helper.make_node("Cast", ["half"], ["whole"], "/part/whole", to=TensorProto.DOUBLE))
    x, zero = helper.make_tensor_value_info("x", TensorProto.FLOAT, [3, 5]), np.zeros(1, "int64")
    model = save_model(
        directory / "m.onnx", nodes, [x], [*list(node_specs)[1:], "whole"], [numpy_helper.from_array(zero, "zero")]
    )
    options = {"on": "onnxruntime:opt=none", "inputs": [{"x": batch} for batch in batches], "tensors": True}
    return opscope.open_run(opscope.record_model(model, directory / "run", **options).path)


def list_operators(run):
    return [run.op(operator_id) for operator_id in run.ops["id"].to_pylist()]


def list_tensor_values(ops):
    """Return (step, array) for each tensor of `ops`, without the placeholder that an import gives an operator with no
    input.
    """
    return [
        (op.step, tensor.numpy()) for op in ops for tensor in (*op.inputs, *op.outputs) if tensor.note != "not dumped"
    ]


def read_csv_rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def list_files(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file())


@pytest.mark.parametrize("format", IMPORTABLE_FORMATS)
def test_export_and_import_round_trip(mixed_dtype_run, format, tmp_path):
    result = opscope.export(mixed_dtype_run, tmp_path / "out", format=format)
    ops, imported_ops = list_operators(mixed_dtype_run), list_operators(opscope.open_run(tmp_path / "out"))
    assert not result.left_out
    if format in ("npy", "safetensors"):
        imported_ops = [op for op in imported_ops if "parameter.zero" not in op.name]
        slots = [(op, "input", index) for op in ops for index in range(len(op.inputs))]
        slots += [(op, "output", index) for op in ops for index in range(len(op.outputs))]
        for imported, (op, side, index) in zip(imported_ops, sorted(slots, key=lambda slot: slot[0].id), strict=True):
            assert f"{op.id:06}.{op.type}" in imported.name and imported.name.endswith(f".{side}.{index}")
    else:
        for op, imported in zip(ops, imported_ops, strict=True):
            assert imported.type.rpartition(".")[2].replace("_", "") == op.type.rpartition(".")[2].replace("_", "")
            assert escape_for_file_name((op.name or "").strip("/")) in imported.name
    expected = list_tensor_values(ops)
    assert {"bfloat16", "bool", "int64", "float64"} <= {values.dtype.name for _, values in expected}
    assert {(), (0, 5)} <= {values.shape for _, values in expected}
    for (step, values), (imported_step, imported) in zip(expected, list_tensor_values(imported_ops), strict=True):
        dtype = "float32" if (format, values.dtype.name) == ("npy", "bfloat16") else values.dtype.name
        assert (imported_step, imported.dtype.name, imported.shape) == (step, dtype, values.shape)
        np.testing.assert_array_equal(imported.astype("float64"), values.astype("float64"))


def test_csv_preserves_every_element(mixed_dtype_run, tmp_path):
    opscope.export(mixed_dtype_run, tmp_path, format="csv", content="both")
    rows = read_csv_rows(tmp_path / "rank_0.csv")
    assert len([row for row in rows if row["op"]]) == len(list_tensor_values(list_operators(mixed_dtype_run)))
    for row in rows:
        tensor = mixed_dtype_run.tensor(int(row["tensor"]))
        cells = (tmp_path / row["elements"]).read_text().replace(",", " ").split()
        imported = np.array(cells, "float64").astype(tensor.numpy().dtype).reshape(json.loads(row["shape"]))
        np.testing.assert_array_equal(imported.astype("float64"), tensor.numpy().astype("float64"))
        assert int(row["nan"]) == np.isnan(imported.astype("float64")).sum()


def test_a_mindspore_dump_preserves_modules_phases_and_weights(training_run, tmp_path):
    path, net = training_run
    opscope.export(path, tmp_path, format="mindspore", steps=1, net_name="Small")
    run, imported = opscope.open_run(path), opscope.open_run(tmp_path)
    sql = "select phase, coalesce(module, '') as module from ops where step = 1 and phase != 'optimizer' order by id"
    assert imported.query(sql).to_pylist() == run.query(sql).to_pylist()
    rank_directory = tmp_path / "rank_0"
    order = (rank_directory / "execution_order/ms_execution_order_graph_0.csv").read_text().splitlines()
    assert order == ["NodeExecutionOrder-FullNameWithScope", *imported.ops["name"].to_pylist()]
    assert (rank_directory / "execution_order/ms_global_execution_order_graph_0.csv").read_text() == "1\n"
    assert (
        json.loads((rank_directory / ".dump_metadata/data_dump.json").read_text())["common_dump_settings"]["iteration"]
        == "1"
    )
    (weight,) = rank_directory.glob("Small/0/1/Parameter.2_0_weight.0.0.*.output.0.DefaultFormat.Float32.npy")
    np.testing.assert_array_equal(np.load(weight), net[2][0].weight.detach())
    assert set(dict(net.named_parameters())) <= set(imported.tensors["name"].to_pylist())
    arguments = json.loads((rank_directory / "Small/0/1/pow.Default_pow-op0.json").read_text())
    assert arguments == {"exponent": "2"}


def test_two_models_may_share_the_names_of_their_weights(out, tmp_path):
    frozen, trainable = nn.Linear(2, 2, bias=False).requires_grad_(False), nn.Linear(2, 2, bias=False)
    optimizer = torch.optim.SGD(trainable.parameters(), lr=1)
    with opscope.record(out, tensors=True):
        for _ in range(3):
            trainable(frozen(torch.ones(2))).sum().backward()
            optimizer.step()
    opscope.export(out, tmp_path / "npy", format="npy", steps=2, type="Parameter")
    exported_weights = [np.load(file).tolist() for file in tmp_path.glob("npy/step_2/rank_0/*")]
    assert sorted(exported_weights) == sorted([frozen.weight.tolist(), trainable.weight.tolist()])


def test_statistics_match_mindspore_definitions(out, tmp_path):
    cases = {"plain": [4, -3, 0], "nan": [1, np.nan, -2], "inf": [np.inf, -1, 0], "both": [np.inf, -np.inf, 1]}
    arrays = [np.array(values, "float32") for values in (*cases.values(), range(50_000))]
    with opscope.record(out, tensors=True):
        for array in arrays:
            torch.from_numpy(array).clone()
    opscope.export(out, tmp_path / "tree", format="mindspore", type="clone", io="outputs")
    file = tmp_path / "tree/rank_0/Net/0/0/statistic.csv"
    assert ',output,0,12,float32,"[3]",4,-3,0.333333,3,1,1,0,0,0,1,5,' in file.read_text().splitlines()[1]
    for array, row in zip(arrays, read_csv_rows(file), strict=True):
        float64_values = array.astype("float64")
        with np.errstate(invalid="ignore"):
            expected = {
                "Max Value": float64_values.max(),
                "Min Value": float64_values.min(),
                "Avg Value": float64_values.mean(),
            }
        expected |= {"L2Norm Value": np.linalg.norm(float64_values), "Zero Count": (float64_values == 0).sum()}
        expected |= {
            "Negative Zero Count": (float64_values < 0).sum(),
            "Positive Zero Count": (float64_values > 0).sum(),
        }
        expected |= {
            "NaN Count": np.isnan(float64_values).sum(),
            "Negative Inf Count": np.isneginf(float64_values).sum(),
        }
        assert {key: float(row[key]) for key in expected} == pytest.approx(expected, 1e-5, nan_ok=True)
        assert row["MD5"] == hashlib.md5(array).hexdigest() and row[None] == [""]
        parts = [hashlib.sha1(part).hexdigest() for part in np.split(array, range(20480, array.size, 20480))]
        assert row["SHA1"] == (parts[0] if array.size == 3 else hashlib.sha1("".join(parts).encode()).hexdigest())


def test_a_run_without_tensors_exports_only_statistics(out, tmp_path):
    with opscope.record(out):
        train_steps(build_small_net(), 1)
    for format in IMPORTABLE_FORMATS[1:]:
        with pytest.raises(opscope.RunError, match="Record with --tensors"):
            opscope.export(out, tmp_path / "tree", format=format)
    assert not (tmp_path / "tree").exists()
    opscope.export(out, tmp_path / "tree", format="mindspore")
    assert not list(tmp_path.rglob("*.npy"))
    maxima_sql = "select t.max from ops o join tensors t on t.op = o.id where type like '%addmm' order by o.id"
    recorded_maxima, exported_maxima = (
        opscope.open_run(path).query(maxima_sql)["max"].to_pylist() for path in (out, tmp_path / "tree")
    )
    assert len(recorded_maxima) == 3 and exported_maxima == pytest.approx(recorded_maxima, 1e-5)


def test_unsupported_tensors_are_converted_or_reported(out, tmp_path):
    tensors = [torch.randn(3).to(torch.float8_e4m3fnuz), torch.randn(2, dtype=torch.complex128), torch.rand([2] * 8)]
    with opscope.record(out, tensors=True, max_tensor="2kB"):
        for tensor in (*tensors, torch.from_numpy(np.ones(1000))):
            tensor.clone()
    options = {"type": "clone", "io": "outputs"}
    result = opscope.export(out, tmp_path / "ieb", format="ieb", **options)
    assert len(result.converted) == 3 and list(result.left_out) == ["only its statistics were kept"]
    assert "aten.clone" in "".join(result.lines())
    expected = [tensors[0].float(), torch.view_as_real(tensors[1]), tensors[2].flatten(0, 1)]
    for (_, imported), values in zip(
        list_tensor_values(list_operators(opscope.open_run(tmp_path / "ieb"))), expected, strict=True
    ):
        np.testing.assert_array_equal(imported, values)


def test_the_safetensors_library_reads_the_export(out, tmp_path):
    tensors = [torch.rand(3) > 0.5, torch.randn(3).bfloat16(), torch.randn(()), torch.randn(0, 2), torch.arange(3)]
    with opscope.record(out, tensors=True):
        for tensor in tensors:
            tensor.clone()
    opscope.export(out, tmp_path / "st", format="safetensors", io="outputs")
    loaded = safetensors.torch.load_file(tmp_path / "st/step_0/rank_0/tensors-0.safetensors")
    assert [get_tensor_bits(loaded[name]) for name in sorted(loaded)] == list(map(get_tensor_bits, tensors))


def test_export_in_a_device_layout_round_trips(out, tmp_path):
    x = torch.randn(2, 35, 3, 5)
    with opscope.record(out, tensors=True):
        x.relu().sum()
    opscope.export(out, tmp_path / "tree", format="mindspore", layout="NC1HWC0", io="outputs")
    (file,) = tmp_path.rglob("*.NC1HWC0.Float32.npy")
    assert np.load(file).shape == (2, 3, 3, 5, 16) and np.load(file)[1, 1, 1, 3, 4] == x.relu()[1, 20, 1, 3]
    np.testing.assert_array_equal(list_operators(opscope.open_run(tmp_path / "tree"))[0].outputs[0], x.relu())


@pytest.mark.parametrize("format", [*IMPORTABLE_FORMATS, "csv"])
def test_node_names_cannot_traverse_paths_collide_or_inject_formulas(format, out, tmp_path):
    names = ["../../up", "/abs", "=cmd|'x'!A1", "a.b", "a_b", "A_B", 'q",\n\x1b', "é" * 200 + "1", "é" * 200 + "2"]
    nodes = [helper.make_node("Sin", [f"v{index}"], [f"v{index + 1}"], name) for index, name in enumerate(names)]
    x = helper.make_tensor_value_info("v0", TensorProto.FLOAT, [2])
    model = save_model(tmp_path / "m.onnx", nodes, [x], [f"v{len(names)}"])
    opscope.record_model(model, out, on="reference", tensors=True)
    files_before, directory = list_files(tmp_path), tmp_path / "a/b/out"
    result = opscope.export(out, directory, format=format, io="outputs", content="both")
    assert result.tensors == len(names)
    assert [name for name in list_files(tmp_path) if not name.startswith("a/b/out/")] == files_before
    assert len({name.casefold() for name in list_files(directory)}) == len(list_files(directory))
    cells = [cell for file in directory.rglob("*.csv") for row in csv.reader(file.open(newline="")) for cell in row]
    assert not [cell for cell in cells if cell.startswith("=")]
    if format != "csv":
        imported = [op.outputs[0].numpy().tolist() for op in list_operators(opscope.open_run(directory))]
        assert imported == [op.outputs[0].numpy().tolist() for op in list_operators(opscope.open_run(out))]


@given(st.lists(st.tuples(st.text(max_size=6), st.none() | st.text(max_size=6), st.text(max_size=6)), max_size=6))
def test_any_name_maps_to_a_unique_file_name(given):
    namer = AliasGenerator({})
    aliases = [
        namer.assign_operator_export_alias(0, kind, GraphNodeRow(name), None, module, "forward")
        for kind, name, module in given * 2
    ]
    files = [
        TensorFileName(alias.type, escape_for_file_name(alias.full_name), 0, 0, 1, "input", 0) for alias in aliases
    ]
    assert len(set(files)) == len(files)
    assert all(parse_tensor_file_name(str(file)) == file and not set(str(file)) & set("/\0\n,") for file in files)


def test_overwrite_deletes_only_exported_files(training_run, tmp_path):
    run, directory = training_run[0], tmp_path / "out"
    opscope.export(run, directory, format="npy")
    with pytest.raises(opscope.UsageError, match="--overwrite"):
        opscope.export(run, directory, format="npy")
    (directory / "notes.txt").write_text("mine")
    (tmp_path / "outside.txt").write_text("mine")
    with (directory / ".opscope-export-0").open("a") as manifest:
        manifest.write(f"../outside.txt\n{tmp_path}/outside.txt\n")
    opscope.export(run, directory, format="csv", overwrite=True)
    assert list_files(tmp_path) == ["out/.opscope-export-0", "out/notes.txt", "out/rank_0.csv", "outside.txt"]
    (directory / "#0_Mine_x_out0.ieb").write_text("mine")
    with pytest.raises(opscope.UsageError, match="would be mixed"):
        opscope.export(run, directory, format="ieb", overwrite=True)
    assert (directory / "rank_0.csv").exists()
    with pytest.raises(opscope.UsageError, match="is not a directory"):
        opscope.export(run, directory / "notes.txt", format="npy")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "pickle"}, "choose from mindspore"),
        ({"type": "adm"}, "Nearest: aten.addmm"),
        ({"steps": 7}, "the last step was 1"),
        ({"rank": 3}, "has no rank 3"),
        ({"layout": "NC9"}, "layout cannot be"),
        ({"statistics": "max,avrg"}, "Nearest: avg"),
        ({"net_name": "../x"}, "net_name cannot be"),
        ({"format": "npy", "layout": "NHWC"}, "for the format mindspore"),
        ({"modul": "x"}, "Nearest: module"),
    ],
)
def test_invalid_export_options_are_rejected(training_run, tmp_path, options, message):
    with pytest.raises(opscope.OpscopeError, match=message):
        opscope.export(training_run[0], tmp_path / "out", **{"format": "mindspore"} | options)
    assert not (tmp_path / "out").exists()


def test_the_export_command_applies_filters(training_run, tmp_path):
    filters = "--steps", 1, "--module", r"^2\.0", "--type", "addmm", "--io", "outputs", "--rank", 0
    completed = run_cli("export", training_run[0], "-o", tmp_path, "--format", "npy", *filters, "--json")
    assert (completed.returncode, parse_strict_json(completed.stdout)["tensors"]) == (0, 1)
    (file,) = tmp_path.glob("step_1/rank_0/*.aten.addmm.2.0.output.0.npy")
    assert np.load(file).shape == (6, 8)


@needs_samples
@pytest.mark.parametrize("sample", ["v2.10_convnet", "v2.10_control_flow", "v2.10_long_names", "v2.10_dtypes"])
def test_a_real_dump_keeps_its_names_and_values(sample, tmp_path):
    def read_outputs(root):
        entries = []
        for file in root.rglob("*.output.0.*.npy"):
            name = parse_tensor_file_name(file.name)
            if name.type != "Parameter" and name.dtype.lower() != "bfloat16":
                entries.append((file.parts[-3:-1], name.type, name.name, name.dtype, np.load(file).tobytes()))
        return set(entries)

    opscope.export(SAMPLES_DIRECTORY / sample, tmp_path, format="mindspore")
    assert read_outputs(SAMPLES_DIRECTORY / sample) <= read_outputs(tmp_path)
    exported_run, sample_run = opscope.open_run(tmp_path), opscope.open_run(SAMPLES_DIRECTORY / sample)
    assert exported_run.ops["name"].to_pylist() == sample_run.ops["name"].to_pylist()


@needs_mindspore
@pytest.mark.parametrize("content", ["both", "statistics"])
def test_msprobe_compares_two_exports(content, tmp_path):
    for side, slope in (("good", 0.1), ("bad", 5.0)):
        torch.manual_seed(0)
        net, x = nn.Sequential(), torch.randn(6, 4)
        net.add_module("fc", nn.Linear(4, 8))
        net.add_module("act", nn.LeakyReLU(slope))
        with opscope.record(tmp_path / f"{side}.run", tensors=True), torch.no_grad():
            x.bfloat16(), x.sum(), x[:0].exp(), net(x)
        opscope.export(tmp_path / f"{side}.run", tmp_path / side, format="mindspore", content=content)
    command = [
        MINDSPORE_PYTHON.with_name("msprobe"),
        "compare",
        "-tp",
        "bad",
        "-gp",
        "good",
        "-o",
        "result",
        "--rank",
        "0",
    ]
    env = os.environ | {"HOME": str(tmp_path)}
    completed = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stdout + completed.stderr
    rows = read_csv_rows(next(Path(tmp_path, "result").glob("compare_result_0_0*.csv")))
    exported_rows = read_csv_rows(tmp_path / "bad/rank_0/Net/0/0/statistic.csv")
    assert len(rows) == len([row for row in exported_rows if row["Count"] != "0" or content == "statistics"])
    (differing_row,) = [row for row in rows if row["NPU min"] != row["Bench min"]]
    assert "leaky_relu-op0" in differing_row["NPU Name"] and "output" in differing_row["NPU Name"]
