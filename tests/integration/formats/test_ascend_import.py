"""Tests of Ascend's binary dump files and chunk streams. The samples were built from the schema, not by a device."""

import gc
import io
import itertools
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.dump_fuzzer import are_arrays_identical, assert_fails_safely, draw_corrupted_bytes, load_arrays
from support.run_helpers import SAMPLES_DIRECTORY, needs_samples

import opscope
from opscope.errors import DumpError
from opscope.formats.device_layout_conversion import to_device
from opscope.formats.dump_reader_options_and_result import ImportOptions
from opscope.formats.mindspore import ascend_dump_file_parser

SAMPLE_DIRECTORY = SAMPLES_DIRECTORY / "constructed_ascend"
FILE_NAME = "Conv2D.Default_Conv2D-op1.3.2.1700000000000001"
VALUES = np.arange(2 * 3 * 4 * 5, dtype=np.float32).reshape(2, 3, 4, 5)


def make_output(values, layout, original_shape=None, **fields):
    logical_fields = {} if original_shape is None else {"original_shape": {"dim": original_shape}}
    metadata = {"data_type": 1, "format": layout, "shape": {"dim": values.shape}, "size": values.nbytes}
    return metadata | logical_fields | fields, values.tobytes()


def encode_dump_file(*outputs):
    header = ascend_dump_file_parser._get_header_message_class()(
        op_name=b"Default/Conv2D-op1", output=[metadata for metadata, _ in outputs]
    )
    data = header.SerializeToString()
    return struct.pack("<Q", len(data)) + data + b"".join(payload for _, payload in outputs)


def write_and_read_operator(directory, *outputs, **options):
    (directory / FILE_NAME).write_bytes(encode_dump_file(*outputs))
    return ascend_dump_file_parser.read_ascend_operator_file(directory / FILE_NAME, ImportOptions(**options))


def encode_chunk(name, data, is_last, padding=b""):
    return struct.pack("<4096sIIqi", name.encode(), len(data), is_last, -1, 0) + data + padding


def make_interleaved_chunks(files, size, padding=b""):
    chunks_by_file = (
        [
            encode_chunk(name, data[offset : offset + size], offset + size >= len(data), padding)
            for offset in range(0, len(data), size)
        ]
        for name, data in files.items()
    )
    return [
        chunk_bytes
        for chunk_group in itertools.zip_longest(*chunks_by_file)
        for chunk_bytes in chunk_group
        if chunk_bytes
    ]


@needs_samples
def test_the_samples_have_the_expected_values():
    expected, actual = dict(np.load(SAMPLE_DIRECTORY / "expected.npz")), {}
    for file in (file for file in SAMPLE_DIRECTORY.iterdir() if ascend_dump_file_parser.is_ascend_file_name(file.name)):
        op = ascend_dump_file_parser.read_ascend_operator_file(file, ImportOptions())
        assert op.node.name.startswith("Default/") and op.time_ns == int(file.name.rpartition(".")[2]) * 1000
        for side, sources in (("input", op.inputs), ("output", op.outputs)):
            actual |= {
                f"{op.type.partition('.')[2]}.{side}.{slot}": source.load() for slot, source in enumerate(sources)
            }
    assert actual.keys() == expected.keys() and all(are_arrays_identical(actual[key], expected[key]) for key in actual)


def test_device_layouts_are_converted_preserved_or_noted(tmp_path):
    blocked, weight = to_device(VALUES, "NC1HWC0", 8), VALUES.reshape(6, 1, 4, 5)
    channels_last = VALUES.transpose(0, 2, 3, 1)
    op = write_and_read_operator(
        tmp_path,
        make_output(blocked, 3, VALUES.shape),
        make_output(to_device(weight, "FRACTAL_Z", groups=6), 4, weight.shape, sub_format=6),
        make_output(blocked, 3, channels_last.shape, original_op={"format": 1}),
        make_output(blocked, 38, VALUES.shape),
        make_output(blocked, 3, (2, 3, 5, 4)),
        make_output(blocked, 3),
        make_output(VALUES, 2, data_type=13),
    )
    assert all(map(are_arrays_identical, load_arrays(op), [VALUES, weight, channels_last, blocked, blocked, blocked]))
    expected_notes = [
        None,
        None,
        None,
        "device layout FRACTAL_ZN_LSTM",
        "is not the NC1HWC0 device shape",
        "not recorded",
        "not read: string",
    ]
    assert all(
        expected_note in source.note if expected_note else not source.note
        for expected_note, source in zip(expected_notes, op.outputs, strict=True)
    )
    [unconverted] = write_and_read_operator(tmp_path, make_output(blocked, 3, VALUES.shape), device_layout=True).outputs
    assert are_arrays_identical(unconverted.load(), blocked) and unconverted.note == "in the device layout NC1HWC0"


@pytest.mark.parametrize(
    ("invalid_fields", "expected_text"),
    [
        ({"size": 1 << 63}, "is truncated"),
        ({"shape": {"dim": [1 << 40]}}, "takes"),
        ({"shape": {"dim": [0, 1 << 62]}}, "invalid array shape"),
    ],
)
def test_inconsistent_headers_are_rejected(tmp_path, invalid_fields, expected_text):
    with pytest.raises(DumpError, match=f"{FILE_NAME}.*{expected_text}"):
        write_and_read_operator(tmp_path, make_output(VALUES, 0, **invalid_fields))


def test_each_overflow_slot_is_read_from_its_offset(tmp_path):
    values = np.arange(256, dtype=np.uint64)
    (tmp_path / "record").write_bytes(
        encode_dump_file(make_output(values, 2), make_output(values + np.uint64(1000), 2))
    )
    first, second = ascend_dump_file_parser.read_ascend_overflow_records(tmp_path / "record")
    task_fields = ["model_id", "stream_id", "task_id", "task_type", "pc_start", "para_base"]
    assert first["DHA Atomic Add"] == dict(zip(task_fields, range(6), strict=True), status=64)
    assert first["L2 Atomic Add"] == dict(zip(task_fields, range(16, 22), strict=True), status=96)
    assert first["AI Core"] == dict(
        zip(task_fields, range(32, 38), strict=True), kernel_code=128, block_idx=129, status=130
    )
    assert second["AI Core"]["status"] == 1130
    assert ascend_dump_file_parser.is_overflow_file_name(
        "Opdebug.Node_OpDebug.1.2.1700000000000001"
    ) and not ascend_dump_file_parser.is_overflow_file_name(FILE_NAME)


FILE_BYTES = encode_dump_file(
    make_output(to_device(VALUES, "NC1HWC0", 4), 3, VALUES.shape),
    make_output(to_device(VALUES, "FRACTAL_NZ"), 29, VALUES.shape),
)


@given(draw_corrupted_bytes(FILE_BYTES, header_size=90))
def test_fuzzed_file(tmp_path_factory, data):
    file = tmp_path_factory.getbasetemp() / FILE_NAME
    file.write_bytes(data)
    with assert_fails_safely():
        assert sum(
            values.nbytes
            for values in load_arrays(ascend_dump_file_parser.read_ascend_operator_file(file, ImportOptions()))
        ) <= len(data)
    with assert_fails_safely():
        ascend_dump_file_parser.read_ascend_overflow_records(file)


@given(st.integers(300, 9000), st.sampled_from([b"", b"\0\0\0\0"]), st.booleans())
def test_interleaved_chunks_are_reassembled(tmp_path_factory, size, padding, as_stream):
    out, files = (
        tmp_path_factory.mktemp("whole"),
        {f"/data/0/{FILE_NAME}": FILE_BYTES, f"/data/1/{FILE_NAME}": FILE_BYTES[::-2], "c": b"c"},
    )
    chunks = make_interleaved_chunks(files, size, padding)
    written_files = opscope.reassemble_chunks(io.BytesIO(b"".join(chunks)) if as_stream else iter(chunks), out)
    assert {file: file.read_bytes() for file in written_files} == {
        out / name.lstrip("/"): files[name] for name in files
    }
    assert sorted(path.name for path in out.iterdir()) == ["c", "data"]


@pytest.mark.parametrize("name", ["../escaped", "a/../../escaped", "link/escaped", "/", "kept"])
def test_chunk_names_cannot_traverse_paths_or_overwrite_files(tmp_path, out, name):
    out.mkdir()
    (out / "link").symlink_to(tmp_path)
    (out / "kept").write_text("mine")
    with pytest.raises(DumpError, match=r"inside the output directory|already exists"):
        opscope.reassemble_chunks([encode_chunk(name, b"data", True)], out)
    assert list(tmp_path.iterdir()) == [out] and (out / "kept").read_text() == "mine"


def test_an_incomplete_file_is_reported_and_not_written(out):
    with pytest.raises(DumpError, match="1 file is missing its last chunk: 'a'"):
        opscope.reassemble_chunks([encode_chunk("a", b"1", False), encode_chunk("b", b"2", True)], out)
    with pytest.raises(DumpError, match="2 files are missing their last chunks, including 'c'"):
        opscope.reassemble_chunks([encode_chunk("c", b"1", False), encode_chunk("d", b"2", False)], out)
    assert [file.name for file in out.iterdir()] == ["b"]


@given(draw_corrupted_bytes(encode_chunk("a", b"12", False)[4080:]))
def test_fuzzed_chunks(tmp_path_factory, end):
    out = tmp_path_factory.mktemp("fuzzed")
    with assert_fails_safely():
        written = opscope.reassemble_chunks(b"a".ljust(4080, b"\0") + end + encode_chunk("a", b"3", True), out)
        assert all(file.parent == out and file.stat().st_size < 5000 for file in written)


def test_a_chunk_file_opens_as_a_dump(tmp_path):
    files = {f"/dump/rank_1/Net/0/{step}/{FILE_NAME}": FILE_BYTES for step in (3, 4)}
    (tmp_path / "chunks.bin").write_bytes(b"".join(make_interleaved_chunks(files, 2000)))
    run = opscope.open_run(tmp_path / "chunks.bin")
    gc.collect()
    ops = run.query("select rank, step, id from ops").to_pylist()
    assert [(op["rank"], op["step"]) for op in ops] == [(1, 3), (1, 4)]
    assert are_arrays_identical(run.op(ops[1]["id"], rank=1).outputs[0].numpy(), VALUES)
