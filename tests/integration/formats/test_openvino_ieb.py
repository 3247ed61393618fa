"""Tests of OpenVINO's .ieb files. No file written by OpenVINO is available, so the bytes follow its source code."""

import io
import math
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.dump_fuzzer import are_arrays_identical, assert_fails_safely, draw_corrupted_bytes, read_all_arrays
from support.run_helpers import query_column, query_rows, run_cli

import opscope
from opscope.analysis.recording_completeness import describe_incomplete_recording
from opscope.dtypes import DTYPES
from opscope.errors import DumpError
from opscope.formats.openvino import blob_dump_reader, ieb_file
from opscope.formats.openvino.ieb_file_names import IebFileName, format_ieb_file_name, parse_ieb_file_name
from opscope.formats.openvino.ieb_precision_codes import DTYPE_BY_PRECISION, NUMBERINGS, parse_ieb_numbering_option

KNOWN_FILE_BYTES = bytes.fromhex(
    "49454230 00010402 01000000 02000000 00000000 00000000 00000000 00000000 00000000 ff000000"
    "48000000 00000000 08000000 00000000 00000000 00000000 00000000 00000000 0000803f 000000c0"
)
VALUES = np.array([[1, -2, 0.5]], np.float32)


def encode_ieb(values, write=ieb_file.write_binary_ieb, **options):
    write(file := io.BytesIO(), values, **options)
    return file.getvalue()


def write_ieb_files(directory, files, **options):
    directory.mkdir(exist_ok=True)
    for name, content in files.items():
        (directory / f"{name}.ieb").write_bytes(
            content if isinstance(content, bytes) else encode_ieb(content, **options)
        )
    return directory


def write_and_read_tensor(directory, content, **options):
    [values] = read_all_arrays(blob_dump_reader, write_ieb_files(directory, {"#1_Eltwise_a_out0": content}), **options)
    return values


def test_the_known_bytes_are_read_and_written(tmp_path):
    assert are_arrays_identical(write_and_read_tensor(tmp_path, KNOWN_FILE_BYTES), VALUES[:, :2])
    assert encode_ieb(VALUES[:, :2]) == KNOWN_FILE_BYTES


@pytest.mark.parametrize(
    ("precision", "codes"),
    [("boolean", [41, 2, 2, 1]), ("bf16", [12, 3, 3, 2]), ("f32", [10, 5, 5, 4]), ("i32", [70, 10, 10, 9]),
     ("u8", [40, 14, 17, 16]), ("u64", [73, 17, 20, 19]), ("f8e5m2", [None, 20, 23, 22])],
)  # fmt: skip
def test_codes_of_each_numbering(precision, codes):
    assert [
        {name: code for code, name in numbering.items()}.get(precision) for numbering in NUMBERINGS.values()
    ] == codes


def test_nibble_order_matches_the_installed_openvino(tmp_path):
    import openvino as ov

    values = np.array([1, -2, 7, -8, 3], np.int8)
    packed = ov.op.Constant(ov.Type.i4, ov.Shape([5]), values.tolist()).data.tobytes()
    header = struct.pack("<4s4B7I4B4Q", b"IEB0", 0, 1, 6, 1, 5, *[0] * 6, 255, 0, 0, 0, 72, 3, 0, 0)
    assert are_arrays_identical(write_and_read_tensor(tmp_path, header + packed), values)


@pytest.mark.parametrize("letter", NUMBERINGS)
@pytest.mark.parametrize("write", [ieb_file.write_binary_ieb, ieb_file.write_text_ieb])
def test_every_precision_round_trips(tmp_path, letter, write):
    for dtype in {DTYPE_BY_PRECISION.get(precision) for precision in NUMBERINGS[letter].values()} & set(DTYPES):
        for shape in [(), (0, 2), (2, 1, 2)]:
            values = (2 ** np.arange(math.prod(shape))).reshape(shape).astype(DTYPES[dtype].numpy_dtype)
            assert are_arrays_identical(
                write_and_read_tensor(tmp_path, encode_ieb(values, write, numbering=letter), ieb_numbering=letter),
                values,
            )


def test_an_ambiguous_numbering_requires_the_option(tmp_path):
    directory = write_ieb_files(tmp_path / "dump", {"#1_Eltwise_a_out0": VALUES}, numbering="A")
    rejected = run_cli("show", directory)
    assert rejected.returncode == 2
    assert all(
        expected_text in rejected.stderr for expected_text in ("ambiguous", "f32 in A", "i32 in B", "--ieb-numbering")
    )
    assert run_cli("import", directory, "-o", tmp_path / "run", "--ieb-numbering", "2022.3").returncode == 0
    assert query_column(tmp_path / "run", "select dtype from tensors where op is not null") == ["float32"]
    assert read_all_arrays(blob_dump_reader, directory, ieb_numbering="2024.6")[0].dtype == np.int32
    with pytest.raises(DumpError, match=r"does not fit the numbering of 2025\.4"):
        read_all_arrays(blob_dump_reader, directory, ieb_numbering="2025.4")
    write_ieb_files(directory, {"#2_Convert_b_out0": VALUES.astype(np.int8)}, numbering="A")
    assert are_arrays_identical(read_all_arrays(blob_dump_reader, directory)[0], VALUES)
    write_ieb_files(directory, {"#3_Convert_c_out0": VALUES})
    with pytest.raises(DumpError, match="fits only the precision numbering D"):
        read_all_arrays(blob_dump_reader, directory)


def test_numberings_that_agree_need_no_option(tmp_path):
    assert are_arrays_identical(write_and_read_tensor(tmp_path, encode_ieb(VALUES, numbering="C")), VALUES)


def test_releases_map_to_their_numberings():
    releases = {"2021.4": "A", "2023.3": "AB", "2024.0": "B", "2024": "BC", "2025.0": "C", "2026.5.1": "D", "c": "C"}
    assert {release: parse_ieb_numbering_option(release) for release in releases} == releases
    with pytest.raises(opscope.UsageError, match="--ieb-numbering"):
        parse_ieb_numbering_option("latest")


@pytest.mark.parametrize("on_windows", [False, True])
def test_scales_and_the_short_header(tmp_path, on_windows):
    values, scales = np.arange(24, dtype=np.int8).reshape(2, 3, 4), np.array([0.5, 2, -1], np.float32)
    data = encode_ieb(values, numbering="A", scales=scales, header_size=56)
    data = data.replace(b"\n", b"\r\n") if on_windows else data
    assert are_arrays_identical(write_and_read_tensor(tmp_path, data), values * scales[:, None])
    assert are_arrays_identical(write_and_read_tensor(tmp_path, data, device_layout=True), values)
    data = encode_ieb(VALUES, numbering="A", header_size=56)  # The precision code is 0x0A, a newline byte.
    assert are_arrays_identical(
        write_and_read_tensor(tmp_path, data.replace(b"\n", b"\r\n") if on_windows else data), VALUES
    )


@pytest.mark.parametrize("kind", ["f32", "FP32"])
@pytest.mark.parametrize(("start", "end"), [("", "\n"), ("\ufeff", "\r\n"), ("", "\n\n")])
def test_the_text_format_is_parsed(tmp_path, kind, start, end):
    lines = [
        f"{kind} 2D shape: 2 3 (6) by address 0x0x7ffe10",
        "1.23457",
        "1e-07",
        "2",
        "-inf",
        "-nan",
        "-nan(ind)",
        "",
    ]
    values = write_and_read_tensor(tmp_path, (start + end.join(lines)).encode())
    np.testing.assert_array_equal(values, np.array([[1.23457, 1e-7, 2], [-np.inf, np.nan, np.nan]], np.float32))
    assert opscope.open_run(tmp_path).metadata["digits"] == 6


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        (b"u8 1D shape: 2 (2)\n1\n300\n", "300"),
        (b"f32 1D shape: 3 (3)\n1\n2\n", "it has 2 numbers"),
        (b"f32 1D shape: 2 (2)\n1\n2.2", "last number may be truncated"),
        (b"f32 1D shape: 2 (3)\n1\n2\n", "does not have"),
        (b"", "starts neither"),
    ],
)
def test_invalid_text_is_reported(tmp_path, text, expected_text):
    with pytest.raises(DumpError, match=f"a_out0.ieb.*{expected_text}"):
        write_and_read_tensor(tmp_path, text)


def test_ieb_file_names_round_trip():
    name = IebFileName(12, "Convolution", "/net/conv 1:0_in1", "out", 2, 3)
    assert format_ieb_file_name(name) == "#12_Convolution__net_conv_1-0_in1_iter3_out2.ieb"
    assert parse_ieb_file_name(format_ieb_file_name(name)) == name._replace(node="_net_conv_1-0_in1")
    long_name = parse_ieb_file_name(format_ieb_file_name(name._replace(node="ab_" * 100)))
    assert (long_name.type, long_name.is_truncated, long_name.iteration, long_name.port) == (None, True, 3, 2)
    assert parse_ieb_file_name("#999901_y~logits.ieb") == IebFileName(999901, None, "y~logits", "result")


def write_graph_dump(directory, output_scale=1.0):
    weight, long_name = np.full((3, 3), 2, np.float32), "block/" * 50
    product = VALUES @ weight
    output = np.tanh(product * 4) * np.float32(output_scale)
    files = {"#0_Input_x_out0": VALUES, "#2_FullyConnected_fc_in0": VALUES, "#2_FullyConnected_fc_blb0": weight}
    files |= {"#2_FullyConnected_fc_out0": product, "#10_TensorIterator_loop_in0": product}
    for index in range(2):
        files |= {
            f"#2_Eltwise_twice_iter{index}_in0": product * 2**index,
            f"#2_Eltwise_twice_iter{index}_out0": product * 2 * 2**index,
        }
    files |= {"#10_TensorIterator_loop_out0": product * 4, "#999900_y~result": output}
    for side, values in (("in", product * 4), ("out", output)):
        files[format_ieb_file_name(IebFileName(11, "Eltwise", long_name, side))[:-4]] = values
    return write_ieb_files(directory, files)


def test_a_dump_directory_opens_as_a_run(tmp_path):
    directory = write_graph_dump(tmp_path / "a")
    ops = query_rows(directory, "select type, name, iteration, inputs, outputs from ops order by id")
    assert [(op["type"].removeprefix("openvino."), op["name"][-5:], op["iteration"]) for op in ops] == [
        ("Input", "x", None), ("FullyConnected", "fc", None), ("Eltwise", "twice", 0), ("Eltwise", "twice", 1),
        ("TensorIterator", "loop", None), ("Unknown", "lock_", None),
    ]  # fmt: skip
    assert ops[0]["inputs"] == []
    assert [ops[index]["inputs"][0] for index in (1, 2, 3, 5)] == [ops[index]["outputs"][0] for index in (0, 1, 2, 4)]
    marks = {(row["role"], row["name"]): row["value"] for row in query_rows(directory, "select * from marks")}
    assert marks["parameter", "fc.blb0"] == ops[1]["inputs"][1]
    assert marks["output", "y"] == ops[5]["outputs"][0]
    assert opscope.compare(directory, write_graph_dump(tmp_path / "b")).verdict == "identical"
    assert opscope.compare(directory, write_graph_dump(tmp_path / "c", 1.5)).culprit.type == "openvino.Unknown"
    with pytest.raises(DumpError, match="several dumps"):
        opscope.open_run(tmp_path)


def test_a_truncated_file_is_reported_or_skipped(tmp_path):
    directory = write_ieb_files(
        tmp_path, {"#1_Eltwise_a_out0": KNOWN_FILE_BYTES, "#2_Eltwise_b_out0": KNOWN_FILE_BYTES[:-1]}
    )
    with pytest.raises(DumpError, match=r"b_out0.ieb: its header claims 80 bytes, and it has 79"):
        opscope.open_run(directory)
    run = opscope.open_run(directory, skip_damaged=True)
    assert len(run.ops) == 1 and "b_out0" in run.notes[0]
    assert describe_incomplete_recording(run) == run.notes


FUZZ_SEEDS = [
    KNOWN_FILE_BYTES,
    encode_ieb(VALUES.astype(np.int8), numbering="A", scales=VALUES[0], header_size=56),
    encode_ieb(VALUES, ieb_file.write_text_ieb),
    encode_ieb(VALUES.astype(np.int8), ieb_file.write_text_ieb),
]


@given(st.sampled_from(FUZZ_SEEDS).flatmap(draw_corrupted_bytes))
def test_fuzzed_ieb_file(tmp_path_factory, data):
    directory = write_ieb_files(tmp_path_factory.getbasetemp() / "ieb", {"#1_Eltwise_a_out0": data})
    with assert_fails_safely():
        assert all(values.size <= 2 * len(data) for values in read_all_arrays(blob_dump_reader, directory))
