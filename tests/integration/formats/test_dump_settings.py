"""Tests of recording that is configured by a MindSpore dump config or by OpenVINO's `OV_CPU_BLOB_DUMP_*` variables."""

import contextlib
import json
import os
import re
import subprocess
import sys

import numpy as np
import openvino
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from integration.formats.test_dump_export import list_files, read_csv_rows, save_model
from onnx import TensorProto, helper, numpy_helper
from support.run_helpers import MINDSPORE_PYTHON, build_small_net, needs_mindspore, run_cli, train_steps, write_script

import opscope
from opscope.formats.mindspore import dump_config_translation as mindspore
from opscope.formats.mindspore.dump_names import parse_tensor_file_name
from opscope.formats.openvino import dump_environment_variables

OPENVINO_PREFIX = "OV_CPU_BLOB_DUMP_"


@pytest.fixture(autouse=True)
def use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def list_entry_names(directory):
    return sorted(path.name for path in directory.iterdir())


def make_dump_settings(directory, e2e=None, **common):
    defaults = {
        "dump_mode": 0,
        "path": str(directory / "dump"),
        "net_name": "Net",
        "iteration": "all",
        "input_output": 0,
    }
    return {
        "common_dump_settings": defaults | {"kernels": [], "support_device": [0]} | common,
        "e2e_dump_settings": {"enable": True, "trans_flag": True} | (e2e or {}),
    }


def write_dump_config(directory, e2e=None, **common):
    (directory / "dump.json").write_text(json.dumps(make_dump_settings(directory, e2e, **common)))
    return directory / "dump.json"


def record_with_dump_config(directory, steps=1, options=None, nan_step=None, **common):
    net = build_small_net()
    with opscope.record(config=write_dump_config(directory, **common), **options or {}):
        train_steps(net, steps, nan_step=nan_step)
    return [parse_tensor_file_name(file.name) for file in sorted(directory.glob("dump/rank_0/Net/0/*/*.npy"))]


@pytest.fixture
def model_path(tmp_path):
    weights = [numpy_helper.from_array(np.random.default_rng(0).normal(size=(4, 3, 3, 3)).astype("float32"), "w")]
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["c"], "/net/conv"),
        helper.make_node("MaxPool", ["c"], ["p"], "/net/pool", kernel_shape=[2, 2]),
        helper.make_node("Softmax", ["p"], ["y"], "/net/soft"),
    ]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 3, 6, 6])
    return save_model(tmp_path / "net.onnx", nodes, [x], ["y"], weights)


def test_a_failing_program_still_writes_its_dump(tmp_path):
    source = """
        import torch
        net = torch.nn.Linear(2, 2)
        for _ in range(4):
            net(torch.ones(2, 2))
        raise SystemExit(7)
    """
    file = write_dump_config(tmp_path, iteration="101 | 103-110", initial_iteration=100, input_output=2)
    completed = run_cli("record", write_script(tmp_path, source), env={"MINDSPORE_DUMP_CONFIG": str(file)})
    assert (
        completed.returncode == 7
        and "following MINDSPORE_DUMP_CONFIG" in completed.stderr
        and "dump.run" in completed.stderr
    )
    assert sorted(path.name for path in tmp_path.glob("dump/rank_0/Net/0/*")) == ["101", "103"]
    names = [parse_tensor_file_name(path.name) for path in tmp_path.glob("dump/rank_0/Net/0/103/*")]
    assert {name.side for name in names} == {"output"} and {"weight", "bias"} <= {name.name for name in names}
    assert (tmp_path / "dump/rank_0/.dump_metadata/data_dump.json").read_text().count("101 | 103-110") == 1
    assert set(opscope.open_run(tmp_path / "dump.run").ops["step"].to_pylist()) == {1, 3}


@pytest.mark.parametrize(
    ("kernels", "expected"),
    [
        (
            ["TANH"],
            {"Default_2-Cell_1-Cell_tanh-op0", "Gradients_Default_2-Cell_1-Cell_TanhBackward0_tanh_backward-op0"},
        ),
        (["Gradients/Default/3-Cell/AddmmBackward0/mm-op1"], {"Gradients_Default_3-Cell_AddmmBackward0_mm-op1"}),
        (
            [r"name-regex(Default/\d-Cell/addmm-op[[:digit:]])"],
            {"Default_0-Cell_addmm-op0", "Default_3-Cell_addmm-op0"},
        ),
        (["3.bias", "name-regex(addmm)", "Cell"], {"3_bias", "3_bias_momentum_buffer"}),
    ],
)
def test_the_kernels_setting_selects_operators(tmp_path, capsys, kernels, expected):
    names = record_with_dump_config(tmp_path, 2, dump_mode=1, kernels=kernels)
    assert {name.name for name in names} == expected
    assert len(opscope.open_run("dump.run").ops) == 2 * len([name for name in expected if "-op" in name])
    assert re.findall(r"'(.*)' in kernels matched nothing", capsys.readouterr().err) == kernels[1:]


@needs_mindspore
def test_the_files_match_those_that_mindspore_writes(tmp_path):
    source = """
        import mindspore, numpy
        from mindspore import nn
        mindspore.set_context(mode=mindspore.GRAPH_MODE)
        net = nn.SequentialCell(nn.Conv2d(1, 2, 3, weight_init="ones"), nn.ReLU(), nn.Tanh())
        for step in range(3):
            net(mindspore.Tensor(numpy.full((1, 1, 4, 4), step, "float32"))).asnumpy()
    """
    program, dump_contents = write_script(tmp_path, source), []
    for name, runner in (("theirs", []), ("ours", ["-m", "opscope", "record"])):
        file = write_dump_config(
            tmp_path, path=str(tmp_path / name), dump_mode=1, kernels=["conv", "weight"], iteration="1-2"
        )
        env = os.environ | {"MINDSPORE_DUMP_CONFIG": str(file)}
        subprocess.run([MINDSPORE_PYTHON, *runner, program], env=env, check=True, capture_output=True)
        files = {path.relative_to(tmp_path / name): np.load(path).tolist() for path in (tmp_path / name).rglob("*.npy")}
        dump_contents.append({re.sub(r"\d{16}", "", str(path)): values for path, values in files.items()})
    assert len(dump_contents[0]) == 8 and dump_contents[0] == dump_contents[1]


def test_saved_data_statistic_writes_no_tensors(tmp_path):
    assert not record_with_dump_config(
        tmp_path, saved_data="statistic", statistic_category=["l2norm", "NaN count", "max", "l2norm"]
    )
    rows = read_csv_rows(tmp_path / "dump/rank_0/Net/0/0/statistic.csv")
    assert list(rows[0])[10:] == ["L2Norm Value", "NaN Count", "Max Value", None]
    assert not opscope.open_run("dump.run").has_tensors


def test_sample_mode_and_save_kernel_args(tmp_path):
    x = torch.randn(5, 4)
    with opscope.record(
        config=write_dump_config(tmp_path, {"sample_mode": 1, "sample_num": 6, "save_kernel_args": True})
    ):
        x.sum(1, keepdim=True)
    input_values, output_values = (
        np.load(next(tmp_path.rglob(f"sum.*.{side}.0.*.npy"))) for side in ("input", "output")
    )
    assert input_values.tolist() == x.flatten()[:6].tolist() and output_values.shape == (5, 1)
    assert json.loads(next(tmp_path.rglob("sum.*.json")).read_text()) == {"dim": "(1,)", "keepdim": "True"}


def test_op_debug_mode_3_dumps_only_overflows(tmp_path):
    names = record_with_dump_config(tmp_path, 2, nan_step=1, op_debug_mode=3, overflow_number=2, input_output=2)
    assert {(name.type, name.side) for name in names} == {(t, s) for t in ("log", "addmm") for s in ("input", "output")}


def test_op_debug_mode_4_dumps_only_the_operator_that_raised(tmp_path):
    a, b = torch.randn(2, 3), torch.randn(4, 5)
    with (
        pytest.raises(RuntimeError),
        opscope.record(config=write_dump_config(tmp_path, op_debug_mode=4, iteration="9")),
    ):
        torch.mm(a.relu(), b)
    dump_files = sorted(tmp_path.rglob("*.npy"))
    assert [np.load(path).tolist() for path in dump_files] == [a.relu().tolist(), b.tolist()]


def test_the_diagnostic_path_is_the_default_and_is_not_overwritten(tmp_path, monkeypatch):
    with pytest.raises(opscope.UsageError, match="has no path"):
        record_with_dump_config(tmp_path, path="")
    monkeypatch.setenv("MS_DIAGNOSTIC_DATA_PATH", str(tmp_path / "diagnosis"))
    record_with_dump_config(tmp_path, path="")
    first_files = list_files(tmp_path / "diagnosis/debug_dump/rank_0")
    with pytest.raises(opscope.UsageError, match="already contains an export"):
        record_with_dump_config(tmp_path, path="")
    assert first_files and list_files(tmp_path / "diagnosis/debug_dump/rank_0") == first_files


def test_each_rank_writes_a_separate_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "10":
        monkeypatch.setenv("RANK", rank)
        record_with_dump_config(tmp_path)
    assert opscope.open_run("dump").ranks == opscope.open_run("dump.run").ranks == [0, 1]


def test_explicit_options_override_the_config(tmp_path, capsys):
    options = {"out": "mine", "steps": 1, "type": "relu", "io": "outputs"}
    names = record_with_dump_config(tmp_path, 2, options, iteration="0", dump_mode=1, kernels=["tanh"], input_output=1)
    assert {(name.type, name.side) for name in names if name.type != "Parameter"} == {("relu", "output")}
    assert re.findall(r"The option (\w+) overrides", capsys.readouterr().err) == ["steps", "io", "type"]
    assert list_entry_names(tmp_path / "dump/rank_0/Net/0") == ["1"]


def test_export_as_an_option(tmp_path, monkeypatch):
    monkeypatch.setenv("MINDSPORE_DUMP_CONFIG", str(tmp_path / "missing.json"))
    with pytest.raises(opscope.UsageError, match="--export none"):
        opscope.record("plain")
    with opscope.record("plain", export="none") as recording:
        torch.ones(2)
    assert recording.exported is None and list_entry_names(tmp_path) == ["plain"]
    monkeypatch.delenv("MINDSPORE_DUMP_CONFIG")
    with opscope.record("run", export="npy") as recording:
        torch.ones(2)
    assert np.load(recording.exported.path / "step_0/rank_0/000000.aten.ones.output.0.npy").tolist() == [1, 1]


def test_dump_settings_do_not_affect_compare_or_debug(tmp_path, monkeypatch, model_path):
    monkeypatch.setenv("MINDSPORE_DUMP_CONFIG", str(write_dump_config(tmp_path, iteration="5")))
    monkeypatch.setenv(f"{OPENVINO_PREFIX}NODE_TYPE", "Nothing")
    assert opscope.compare(model_path, on=["reference", "onnxruntime"]).verdict in ("identical", "rounding")
    program = write_script(tmp_path, "print('ran')")
    completed = run_cli(
        "debug", program, input="continue\ncontinue\n", env={"OPSCOPE_CONFIG": str(tmp_path / "dump.json")}
    )
    assert "ran" in completed.stdout and "following" not in completed.stderr
    assert list_entry_names(tmp_path) == ["dump.json", "net.onnx", "program.py"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_config_parsing_tolerates_encodings_case_and_whitespace(tmp_path, encoding):
    common = {
        " Dump_Mode": "1",
        "PATH": f"{tmp_path}/dump ",
        "net_name": "Net",
        "Iteration": " 0 - 1 ",
        "kernels": "relu",
    }
    content = {"Common_Dump_Settings": common | {"input_output": "2", "saved_data": "Tensor"}}
    text = json.dumps(content | {"e2e_dump_settings": {"enable": "True"}}, indent=1).replace("\n", "\r\n")
    (tmp_path / "dump.cfg").write_bytes(text.encode(encoding))
    with opscope.record(config="dump.cfg"):
        train_steps(build_small_net(), 3)
    assert [parse_tensor_file_name(path.name)[::5] for path in tmp_path.rglob("*.npy")] == [("relu", "output")] * 2


def test_unsupported_settings_are_reported(tmp_path):
    e2e = {"trans_flag": False, "save_args": True, "stat_calc_mode": "device", "device_stat_precision_mode": "low"}
    content = make_dump_settings(
        tmp_path, e2e, dump_mode=2, file_format="bin", iteration="0|8-5|5-", sample_num=3, kernels=["a"]
    )
    notes = "\n".join(mindspore.translate_dump_config_to_options(content | {"async_dump_settings": {}}, "it", {}).notes)
    for expected_text in (
        *e2e,
        "dump_mode 2",
        "file_format",
        "8-5",
        "item 5-",
        "async_dump_settings",
        "kernels has no effect",
    ):
        assert expected_text in notes
    assert "Nearest: save_kernel_args" in notes and "belongs in e2e_dump_settings" in notes
    assert not mindspore.translate_dump_config_to_options(make_dump_settings(tmp_path), "it", {}).notes


@pytest.mark.parametrize(
    "common",
    [
        {"iteration": "first"},
        {"iteration": "8-5"},
        {"dump_mode": 3},
        {"net_name": "../x"},
        {"statistic_category": ["median"]},
        {"kernels": ["name-regex(()"]},
        {"overflow_number": 2},
        {"support_device": [True]},
    ],
)
def test_an_invalid_value_is_reported_with_its_key(tmp_path, common):
    with pytest.raises(opscope.UsageError, match=next(iter(common))):
        opscope.record(config=write_dump_config(tmp_path, **common))


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("01|- al(name-regx)[:\\"), st.lists, max_leaves=4
)


@given(
    st.dictionaries(
        st.sampled_from(sorted(mindspore._PARSERS_BY_SECTION["common_dump_settings"])), ANY_JSON, max_size=2
    )
)
def test_any_config_is_translated_or_rejected(common):
    with contextlib.suppress(opscope.UsageError):
        assert (
            mindspore.translate_dump_config_to_options({"common_dump_settings": common}, "it", {}).recording_options[
                "export"
            ]
            == "mindspore"
        )


@given(
    st.dictionaries(st.sampled_from(dump_environment_variables._KNOWN_VARIABLES), st.text("01 ,*(+BINbin"), max_size=3)
)
def test_any_variables_are_translated_or_rejected(environ):
    with contextlib.suppress(opscope.UsageError):
        translation = dump_environment_variables.translate_openvino_env_to_options(environ)
        assert (translation is not None) == any("NODE" in name and value.strip() for name, value in environ.items())


def get_plugin_nodes(model):
    compiled = openvino.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    infos = [(node.get_rt_info(), node.get_friendly_name()) for node in compiled.get_runtime_model().get_ordered_ops()]
    return {info["layerType"].astype(str): (info["execOrder"].astype(str), name) for info, name in infos}


def test_openvino_file_names_match_the_cpu_plugin(tmp_path, monkeypatch, model_path, capsys):
    nodes = get_plugin_nodes(model_path)
    for name, value in {"NODE_TYPE": "Convolution Pooling Conv", "NODE_PORTS": "OUT", "NODE_TYPO": "x"}.items():
        monkeypatch.setenv(OPENVINO_PREFIX + name, value)
    batches = [{"x": np.full((1, 3, 6, 6), element, "float32")} for element in (1, 2)]
    recording = opscope.record_model(model_path, on="openvino:precision=f32", inputs=batches)
    expected = [f"#{nodes[k][0]}_{k}_{nodes[k][1].replace('/', '_')}_out0.ieb" for k in ("Convolution", "Pooling")]
    assert list_files(tmp_path / "cpu_dump") == [*sorted(expected), ".opscope-export-0"]
    header_line, *value_lines = (tmp_path / "cpu_dump" / expected[1]).read_text().splitlines()
    run = opscope.open_run(recording.path)
    last_output = run.op(run.ops["id"][-1].as_py()).outputs[0]
    assert header_line.startswith("f32 4D shape: 1 4 3 3 (36)") and last_output.step == 1
    assert value_lines == [f"{element:g}" for element in last_output.numpy().flat]
    errors = capsys.readouterr().err
    assert (
        f"'Conv' in {OPENVINO_PREFIX}NODE_TYPE matched nothing" in errors
        and f"{OPENVINO_PREFIX}NODE_TYPO is not a known" in errors
    )


def test_variables_configure_a_script_that_uses_the_release_wheel(tmp_path, model_path):
    source = f"""
        import numpy, openvino
        compiled = openvino.Core().compile_model({str(model_path)!r}, "CPU", {{"INFERENCE_PRECISION_HINT": "f32"}})
        numpy.save("y.npy", compiled(numpy.ones((1, 3, 6, 6), "float32"))[0])
    """
    index = get_plugin_nodes(model_path)["Softmax"][0]
    env = {
        f"{OPENVINO_PREFIX}NODE_EXEC_ID": f"{index} 999",
        f"{OPENVINO_PREFIX}NODE_NAME": "*",
        f"{OPENVINO_PREFIX}FORMAT": "BIN",
        f"{OPENVINO_PREFIX}DIR": "blobs",
    }
    (tmp_path / "blobs").mkdir()
    completed = run_cli("record", "-o", "mine", write_script(tmp_path, source), env=env)
    assert (
        completed.returncode == 0
        and f"following {OPENVINO_PREFIX}*" in completed.stderr
        and "filters also apply to the run" in completed.stderr
    )
    assert [re.sub("_Softmax_.*_", " ", name) for name in list_files(tmp_path / "blobs")[:-1]] == [
        f"#{index} in0.ieb",
        f"#{index} out0.ieb",
    ]
    np.testing.assert_array_equal(opscope.open_run("blobs").op(0).outputs[0], np.load("y.npy"))


def test_variables_configure_a_pytorch_recording(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv(f"{OPENVINO_PREFIX}DIR", "blobs")
    with opscope.record("plain"):
        torch.ones(2)
    assert "alone dump nothing" in capsys.readouterr().err and not (tmp_path / "blobs").exists()
    monkeypatch.setenv(f"{OPENVINO_PREFIX}NODE_NAME", "2")
    net, x = torch.nn.Sequential(*[torch.nn.Tanh() for _ in range(21)]), torch.randn(3)
    with opscope.record():
        net(x)
    assert list_files(tmp_path / "blobs")[:-1] == ["#2_tanh_2_in0.ieb", "#2_tanh_2_out0.ieb"]


def test_numpy_is_not_loaded_before_the_program(tmp_path):
    code = "import opscope, sys; opscope.record(config=sys.argv[1]); print('numpy' in sys.modules)"
    file = write_dump_config(tmp_path, statistic_category=["max"])
    assert subprocess.check_output([sys.executable, "-c", code, file], text=True) == "False\n"
