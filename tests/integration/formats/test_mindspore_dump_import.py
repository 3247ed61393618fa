"""Tests of importing MindSpore dumps: real samples, statistic.csv, and corrupted or malicious directories."""

import io
import os
import pty
import re
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.run_helpers import SAMPLES_DIRECTORY, needs_samples, parse_strict_json, query_column, query_rows, run_cli

import opscope
from opscope.errors import DumpError
from opscope.formats.arrays.npy_file import load_npy
from opscope.formats.device_layout_conversion import to_device
from opscope.formats.mindspore.dump_names import TensorFileName, parse_tensor_file_name
from opscope.formats.mindspore.graph_file_parser import read_mindspore_kernel_graph
from opscope.formats.mindspore.statistics_reader import read_statistics_csv

KEY_COLUMNS = "Op Type,Op Name,Task ID,Stream ID,Timestamp,IO,Slot,Data Size,Data Type,Shape"
CURRENT_STATISTICS_CSV = f"""{KEY_COLUMNS},Max Value,Min Value,L2Norm Value
Mul,Default/a-Net/Mul-op0,0,0,1700000000000000,input,0,16,float32,"[2,2]",4,1,5.47723,
Mul,Default/a-Net/Mul-op0,0,0,1700000000000001,output,0,16,float32,"[2,2]",2,-1.5,2.73861,
Log,Default/b-Net/Log-op0,0,0,1700000000000002,input,0,16,float32,"[2,2]",2,-1.5,2.73861,
Log,Default/b-Net/Log-op0,0,0,1700000000000003,output,0,16,float32,"[2,2]",nan,-nan,nan,
"""
LEGACY_STATISTICS_CSV = f"""{KEY_COLUMNS},Max Value,Min Value,Avg Value,Count,Negative Zero Count,Positive Zero Count,\
NaN Count,\
Negative Inf Count,Positive Inf Count,Zero Count
Log,Log-op3,0,0,1700000000000003,output,0,16,float32,"(4)",0.693147,0,0.346574,4,0,1,1,1,0,1
Exp,Exp-op4,0,0,1700000000000004,output,0,4,float32,"()",null,null,null,1,0,0,0,0,1,0
"""


def create_iteration_directory(root, iteration=0, rank=0, graph=0):
    directory = root / f"rank_{rank}" / "Net" / str(graph) / str(iteration)
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def save_tensor_file(
    directory, operator_type, timestamp, side, values, layout="DefaultFormat", dtype="Float32", index=0
):
    file = (
        directory / f"{operator_type}.Default_{operator_type}-op{index}.0.0.{timestamp}.{side}.0.{layout}.{dtype}.npy"
    )
    np.save(file, values)
    return file


def load_named_tensor(run, name, step):
    ids = query_column(run, f"select id from tensors where name = '{name}' and step = {step} order by id")
    return run.tensor(ids[-1]).numpy()


@needs_samples
@pytest.mark.parametrize("sample", ["v2.10_convnet", "v2.0_convnet", "v2.10_control_flow", "v2.10_long_names"])
@pytest.mark.parametrize("imported", [False, True])
def test_every_file_of_a_sample_is_in_the_run(sample, imported, out):
    run = (
        opscope.import_dump(SAMPLES_DIRECTORY / sample, out)
        if imported
        else opscope.open_run(SAMPLES_DIRECTORY / sample)
    )
    tensors = [run.tensor(value_id) for value_id in query_column(run, "select id from tensors where stored")]
    stored_values = {(str(tensor.numpy().dtype), tensor.numpy().tobytes()) for tensor in tensors}
    files = [np.load(file) for file in (SAMPLES_DIRECTORY / sample).rglob("*.npy")]
    assert stored_values == {(str(values.dtype), values.tobytes()) for values in files}


@needs_samples
@pytest.mark.parametrize("sample", ["v2.10_convnet", "v2.0_convnet"])
def test_the_conv_net_has_its_losses_weights_modules_and_phases(sample):
    run, expected = (
        opscope.open_run(SAMPLES_DIRECTORY / sample),
        np.load(SAMPLES_DIRECTORY / "convnet" / "expected.npz"),
    )
    losses = query_column(run, "select id from ops where type like '%CrossEntropy%' and phase = 'forward' order by id")
    np.testing.assert_allclose(
        [run.op(operator_id).outputs[0].numpy() for operator_id in losses], expected["loss"][:2], 1e-6
    )
    for step in (0, 1):
        np.testing.assert_allclose(
            load_named_tensor(run, "fc.weight", step), expected[f"after_step{step}.fc.weight"], atol=1e-6
        )
    actual = {(row["type"], row["module"], row["phase"]) for row in run.ops.to_pylist()}
    assert actual >= {
        ("mindspore.Conv2D", "conv", "forward"),
        ("mindspore.ReluGrad", "relu", "backward"),
        ("mindspore.ApplyMomentum", "optimizer", "optimizer"),
    }
    assert query_column(run, "select distinct role from tensors where name = 'moments.fc.bias'") == ["state"]


@needs_samples
def test_the_graph_file_provides_dataflow_shapes_and_in_place_writes():
    run = opscope.open_run(SAMPLES_DIRECTORY / "v2.10_convnet")
    ops = {
        row["name"].rpartition("/")[2]: run.op(row["id"]) for row in query_rows(run, "select * from ops where step = 0")
    }
    assert ops["Flatten-op0"].outputs[0].shape == (2, 18)
    gradient, data, _ = ops["Conv2DBackpropFilter-op0"].inputs  # Its name in the graph file ends in -op1.
    assert (gradient.op, data.name) == (ops["ReluGrad-op0"].id, "inputs0")
    update, initial = ops["ApplyMomentum-op3"], np.load(SAMPLES_DIRECTORY / "convnet" / "weights.npz")["conv.weight"]
    assert np.array_equal(update.inputs[0].numpy(), initial)
    next_step = run.op(query_column(run, "select id from ops where step = 1 and type = 'mindspore.Conv2D'")[0])
    assert next_step.inputs[1].op == update.id


@needs_samples
def test_child_graphs_and_loop_iterations():
    run = opscope.open_run(SAMPLES_DIRECTORY / "v2.10_control_flow")
    assert query_column(run, "select graph from ops where step = 1 order by id") == ["0", "0", "7", "3", "5"]
    iterations = query_rows(run, "select id, iteration from ops where step = 0 and type = 'mindspore.Add' order by id")
    assert [row["iteration"] for row in iterations] == [0, 1]
    np.testing.assert_allclose(run.op(iterations[1]["id"]).outputs[0].numpy(), [0.4, 1.6, 3.6], 1e-6)


@needs_samples
def test_types_and_the_nan_of_a_dump_without_inputs():
    run = opscope.open_run(SAMPLES_DIRECTORY / "v2.10_dtypes")
    casts = [
        run.op(index).outputs[0] for index in query_column(run, "select id from ops where type = 'mindspore.Cast'")
    ]
    assert {tensor.dtype: tensor.numpy().astype(float).tolist() for tensor in casts} == {
        **{dtype: [-1, 0, 1.5, 100] for dtype in ("float16", "bfloat16", "float64")},
        "int8": [-1, 0, 1, 100],
        "bool": [1, 0, 1, 1],
    }
    result = run_cli("nan", SAMPLES_DIRECTORY / "v2.10_dtypes", "--json")
    assert (result.returncode, parse_strict_json(result.stdout)["origin"]["name"]) == (1, "Default/Log-op0")


@needs_samples
def test_ascend_files_and_summaries_are_found():
    run, expected = (
        opscope.open_run(SAMPLES_DIRECTORY / "constructed_ascend"),
        np.load(SAMPLES_DIRECTORY / "constructed_ascend/expected.npz"),
    )
    for op in map(run.op, (0, 1)):
        for side in ("input", "output"):
            for slot, tensor in enumerate(getattr(op, f"{side}s")):
                assert np.array_equal(tensor.numpy(), expected[f"{op.type.partition('.')[2]}.{side}.{slot}"])
    assert (run.op(0).module, run.op(1).module) == ("conv", "fc")


@needs_samples
def test_any_subdirectory_of_a_dump_opens_without_being_modified(tmp_path):
    copy = shutil.copytree(SAMPLES_DIRECTORY / "v2.10_convnet", tmp_path / "my dump")
    files_before = sorted(copy.rglob("*"))
    assert set(query_column(copy / "rank_0/Net/0/1", "select step from ops where module = 'conv'")) == {1}
    assert run_cli("watch", copy, "max > 4 in conv").returncode == 1
    assert sorted(copy.rglob("*")) == files_before
    with pytest.raises(opscope.RunError, match="several dumps"):
        opscope.open_run(SAMPLES_DIRECTORY)


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: re.sub(r"17\d{14}", "1.7E+15", text).encode(),
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("Max Value", "max_value").replace("output", "OUTPUT").encode(),
        lambda text: text.replace(",", ";").replace("5.4", "5,4").replace("-1.5", "-1,5").encode(),
        lambda text: ("sep=\t\n" + text.replace(",", "\t") + "\t\t\n").encode(),
    ],
)
def test_statistics_parsing_tolerates_encodings_and_csv_dialects(tmp_path, save):
    (create_iteration_directory(tmp_path) / "statistic.csv").write_bytes(save(CURRENT_STATISTICS_CSV))
    run = opscope.open_run(tmp_path)
    source, result = run.op(0).inputs[0], run.op(0).outputs[0]
    assert (source.shape, source.stats.l2, result.stats.min, result.stats.mean) == ((2, 2), 5.47723, -1.5, None)
    assert (result.stats.hash, result.stats.zeros, run.has_tensors) == (None, None, False)
    origin = opscope.find_nan(run).origin
    assert (origin.type, origin.module, origin.inputs[0].op) == ("mindspore.Log", "b", 0)


def test_show_watch_and_compare_accept_a_statistics_only_dump(tmp_path):
    healthy = CURRENT_STATISTICS_CSV.replace("nan,-nan,nan", "0.7,0.1,0.9")
    for name, text in (
        ("a", healthy),
        ("b", healthy.replace("0.7,", "0.700001,")),
        ("c", healthy.replace("0.7,", "0.72,")),
    ):
        (create_iteration_directory(tmp_path / name) / "statistic.csv").write_text(text)
    assert "L2 2.7386" in run_cli("show", tmp_path / "a", 0).stdout
    assert [hit.type for hit in opscope.watch(tmp_path / "a", "min < 0 type mul").hits] == ["mindspore.Mul"]
    assert opscope.compare(tmp_path / "a", tmp_path / "b").verdict == "inconclusive"
    assert opscope.compare(tmp_path / "a", tmp_path / "c").culprit.type == "mindspore.Log"


def test_the_fixed_columns_of_old_releases(tmp_path):
    (create_iteration_directory(tmp_path, iteration=7, rank=3) / "statistic.csv").write_text(LEGACY_STATISTICS_CSV)
    tensor_rows = query_rows(
        tmp_path, "select rank, step, shape, mean, nan, neg_inf, pos_inf, zeros from tensors where op is not null"
    )
    assert [list(row.values()) for row in tensor_rows] == [
        [3, 7, [4], 0.346574, 1, 1, 0, 1],
        [3, 7, [], None, 0, 0, 1, 0],
    ]


@pytest.mark.parametrize(
    ("old", "new", "expected_text"),
    [("IO,", "", "lacks the column IO"), (",4,1,", ",four,1,", "row 2.*'four'"), (",4,1,", ",4,5,1,", "15 fields")],
)
def test_an_invalid_statistics_table_is_reported(tmp_path, old, new, expected_text):
    (create_iteration_directory(tmp_path) / "statistic.csv").write_text(CURRENT_STATISTICS_CSV.replace(old, new))
    with pytest.raises(opscope.RunError, match=expected_text):
        opscope.open_run(tmp_path)


def test_arguments_device_layouts_and_upcast_bfloat16(tmp_path):
    directory, values = (
        create_iteration_directory(tmp_path),
        np.arange(2 * 17 * 3 * 3, dtype=np.float32).reshape(2, 17, 3, 3),
    )
    save_tensor_file(directory, "Conv2D", 1, "output", to_device(values, "NC1HWC0"), "NC1HWC0")
    save_tensor_file(directory, "Cast", 2, "output", np.float32([1.5, -2]), dtype="bfloat16")
    (directory / "Conv2D.Default_Conv2D-op0.json").write_text('{"group": "1"}')
    assert "device layout NC1HWC0" in opscope.open_run(tmp_path).op(0).outputs[0].note
    (directory / "statistic.csv").write_text(
        f'{KEY_COLUMNS}\nConv2D,Default/Conv2D-op0,0,0,1,output,0,9,float32,"[2,17,3,3]",\n'
    )
    run = opscope.open_run(tmp_path)
    assert np.array_equal(run.op(0).outputs[0].numpy(), values)
    assert (run.op(0).arguments["group"], run.op(1).outputs[0].dtype) == ("1", "bfloat16")
    assert opscope.open_run(tmp_path, device_layout=True).op(0).outputs[0].shape == (2, 2, 3, 3, 16)


def test_an_overflow_record_is_attached_to_its_operator(tmp_path):
    directory = create_iteration_directory(tmp_path)
    np.save(directory / "Add.Add-op1.5.2.1700000000000000.output.0.ND.npy", np.float16([65504]))
    record = '{"AI Core": {"task_id": 5, "stream_id": 2, "status": 32}, "L2 Atomic Add": {"task_id": 0, "status": 0}}'
    (directory / "Opdebug.Node_OpDebug.1.2.1700000000000001.output.0.json").write_text(record)
    run = opscope.open_run(tmp_path)
    assert (run.op(0).arguments["overflow"], run.notes) == (
        ["AI Core: 32"],
        ["The device reported an overflow in Add-op1."],
    )
    assert run_cli("nan", tmp_path).returncode == 2


@pytest.mark.parametrize("mean", ["nan", "inf", "-inf"])
def test_a_non_finite_mean_alone_shows_a_non_finite_tensor(tmp_path, mean):
    rows = ["Op Type,Op Name,IO,Slot,Data Type,Shape,Avg Value", f"Add,Add-op1,output,0,float32,(4),{mean}"]
    (create_iteration_directory(tmp_path) / "statistic.csv").write_text("\n".join(rows))
    assert len(opscope.open_run(tmp_path).find_non_finite_scan_ids()) == 1


def test_a_truncated_file_is_reported_and_preserves_an_earlier_import(tmp_path, out):
    directory = create_iteration_directory(tmp_path / "dump")
    save_tensor_file(directory, "Add", 1, "output", np.ones(9, np.float32))
    truncated_file = save_tensor_file(directory, "Mul", 2, "output", np.ones(9, np.float32))
    assert run_cli("import", tmp_path / "dump", "-o", out).returncode == 0
    truncated_file.write_bytes(truncated_file.read_bytes()[:-5])
    result = run_cli("import", tmp_path / "dump", "-o", out, "--overwrite")
    assert result.returncode == 2 and truncated_file.name in result.stderr and "--skip-damaged" in result.stderr
    assert opscope.open_run(out).op(1).outputs[0].stats.max == 1
    run = opscope.import_dump(tmp_path / "dump", out, overwrite=True, skip_damaged=True)
    assert run.op(1).outputs[0].stats is None and truncated_file.name in run.notes[0]


def test_a_file_modified_after_indexing_raises_on_read(tmp_path):
    file = save_tensor_file(create_iteration_directory(tmp_path), "Add", 1, "output", np.ones(9, np.float32))
    tensor = opscope.open_run(tmp_path).op(0).outputs[0]
    np.save(file, np.zeros(9, np.float32))
    with pytest.raises(opscope.RunError, match="do not match"):
        tensor.numpy()


def test_mapping_csv_cannot_reference_paths_outside_the_dump(tmp_path):
    directory = create_iteration_directory(tmp_path / "dump")
    np.save(tmp_path / "secret.npy", np.float32([7]))
    np.save(directory / "1.npy", np.float32([1]))
    name = "Add.../../x,y.0.0.1.output.0.DefaultFormat.npy"
    (directory / "mapping.csv").write_text(f"../../../../../secret.npy,{name}\n1.npy,{name}\n")
    assert query_column(tmp_path / "dump", "select max from tensors where stored") == [1]


def test_indexing_loads_one_tensor_at_a_time_and_shows_a_progress_bar(tmp_path):
    directory = create_iteration_directory(tmp_path)
    for index in range(300):
        save_tensor_file(directory, "Add", index, "output", np.full(100_000, index, np.float32), index=index)
    opscope.open_run(tmp_path)
    tracemalloc.start()
    run = opscope.open_run(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12_000_000 and run.op(299).outputs[0].numpy()[0] == 299
    master_descriptor, terminal_descriptor = pty.openpty()
    subprocess.run(
        [sys.executable, "-m", "opscope", "show", tmp_path],
        stderr=terminal_descriptor,
        stdout=subprocess.PIPE,
        env=os.environ | {"TERM": "xterm"},
    )
    assert b"/300" in os.read(master_descriptor, 1 << 16)
    for descriptor in (master_descriptor, terminal_descriptor):
        os.close(descriptor)


@given(
    st.builds(
        TensorFileName,
        st.from_regex(r"[A-Za-z0-9]{1,8}", fullmatch=True),
        st.from_regex(r"[a-z0-9._-]{1,12}(\.input\.1)?", fullmatch=True),
        *[st.integers(0, 10**16)] * 3,
        st.sampled_from(["input", "output"]),
        st.integers(0, 99),
        st.sampled_from(["DefaultFormat", "FRACTAL_NZ"]),
        st.sampled_from([None, "Float32", "bfloat16"]),
    )
)
def test_file_names_round_trip(name):
    assert parse_tensor_file_name(str(name)) == name


def corrupt_bytes(data, content):
    content = bytearray(content)
    for offset, byte in data.draw(
        st.lists(st.tuples(st.integers(0, len(content) - 1), st.integers(0, 255)), max_size=4)
    ):
        content[offset] = byte
    return bytes(content[: data.draw(st.integers(0, len(content)) | st.just(len(content)))])


@given(st.data())
def test_corrupted_files_are_read_or_rejected(tmp_path_factory, data):
    directory, array = tmp_path_factory.mktemp("spoiled"), io.BytesIO()
    np.save(array, np.ones((3, 5), np.float32))
    graph = directory / "graphs" / "ms_output_trace_code_graph_0.pb"
    graph.parent.mkdir()
    sample_graph = SAMPLES_DIRECTORY / "v2.10_convnet" / "rank_0" / "graphs" / graph.name
    graph.write_bytes(
        corrupt_bytes(data, sample_graph.read_bytes() if sample_graph.exists() else b'"\x07\n\x05\x1a\x03Add')
    )
    (directory / "a.npy").write_bytes(corrupt_bytes(data, array.getvalue()))
    (directory / "a.csv").write_bytes(corrupt_bytes(data, CURRENT_STATISTICS_CSV.encode()))
    reads = (
        lambda: load_npy(directory / "a.npy"),
        lambda: list(read_statistics_csv(directory / "a.csv")),
        lambda: read_mindspore_kernel_graph(directory, "0"),
    )
    for read in reads:
        tracemalloc.start()
        try:
            read()
        except DumpError as error:
            assert str(directory) in str(error)
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert peak < 4_000_000
