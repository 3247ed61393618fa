"""Tests of importing .npy, .npz and .safetensors files, as NumPy and the safetensors library write them."""

import io
import json
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save
from support.dump_fuzzer import are_arrays_identical, assert_fails_safely, draw_corrupted_bytes, read_all_arrays
from support.run_helpers import get_tensor_bits, query_column, query_rows, run_cli

import opscope
from opscope.errors import DumpError
from opscope.formats.arrays import array_reader
from opscope.formats.dump_reader_options_and_result import ImportOptions
from opscope.formats.importer.directory_listing import list_files

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)


def encode_npz(write=np.savez, **named_arrays):
    write(file := io.BytesIO(), **named_arrays)
    return file.getvalue()


def encode_safetensors(header, data):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def test_paths_determine_names_order_steps_and_ranks(tmp_path, out):
    dump = tmp_path / "dump"
    for step, rank in [(2, 0), (10, 0), (10, 1)]:
        (directory := dump / f"step_{step}" / f"rank{rank}").mkdir(parents=True)
        for layer in (10, 2):
            np.save(directory / f"layer{layer}.npy", VALUES * layer)
        (directory / "more.npz").write_bytes(encode_npz(np.savez_compressed, z=VALUES.T, a=VALUES.astype(">i4")))
    assert run_cli("import", dump, "-o", out).returncode == 0
    ops = query_rows(out, "select rank, step, name, type from ops order by rank, id")
    assert [op["name"] for op in ops[:4]] == ["layer2", "layer10", "more/z", "more/a"]
    assert [(op["rank"], op["step"]) for op in ops[::4]] == [(0, 2), (0, 10), (1, 10)]
    values = [opscope.open_run(out).op(index).outputs[0].numpy() for index in range(4)]
    assert all(map(are_arrays_identical, values, [VALUES * 2, VALUES * 10, VALUES.T, VALUES.astype(np.int32)]))


def test_every_safetensors_dtype_is_read(tmp_path):
    tensors = {
        name: torch.tensor([[1, 2, 4]]).to(getattr(torch, name)) for name in array_reader.SAFETENSORS_DTYPES.values()
    }
    (file := tmp_path / "model.safetensors").write_bytes(save(tensors, {"format": "pt"}))
    run = opscope.open_run(file)
    for index in range(len(tensors)):
        values, (_, shape, data) = run.op(index).outputs[0].numpy(), get_tensor_bits(tensors[run.op(index).name])
        assert (values.dtype.name, values.shape, values.tobytes()) == (run.op(index).name, shape, data)


def test_arrays_are_matched_across_file_formats(tmp_path):
    (tmp_path / "a.npz").write_bytes(encode_npz(first=VALUES, second=VALUES + 1, third=VALUES + 2))
    (directory := tmp_path / "b").mkdir()
    (directory / "part1.safetensors").write_bytes(
        save({"first": torch.tensor(VALUES), "second": torch.tensor(VALUES + 1.5)})
    )
    np.save(directory / "third.npy", VALUES + 2)
    assert opscope.compare(tmp_path / "a.npz", directory).culprit.name == "part1/second"


def test_step_numbers_are_parsed_from_file_names(tmp_path):
    for step in (1, 2):
        (tmp_path / f"step_{step}.npz").write_bytes(encode_npz(w=VALUES * step))
    assert query_column(tmp_path, "select step || name from ops order by id") == ["1w", "2w"]


def test_large_arrays_are_memory_mapped(tmp_path):
    large = np.ones(1 << 21, np.float32)
    (tmp_path / "a.npz").write_bytes(encode_npz(x=large))
    (tmp_path / "b.safetensors").write_bytes(save({"y": torch.tensor(large)}))
    [step] = array_reader.read_dump(tmp_path, list_files(tmp_path), ImportOptions()).ranks[0]
    tracemalloc.start()
    sizes, peak = [op.outputs[0].load().size for op in step.items], tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sizes == [large.size] * 2 and peak < large.nbytes / 8


def make_zip_bomb():
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", bytes(1000))
        archive.filelist[0].file_size = 1 << 40
    return file.getvalue()


HEADER_ENTRY = {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}


@pytest.mark.parametrize(
    ("name", "data", "expected_text"),
    [
        ("a.npz", encode_npz(x=np.array([{}], object)), "is not numeric"),
        ("a.npz", make_zip_bomb(), "claim to unpack"),
        ("a.npz", encode_npz(x=VALUES)[:-30], "not a complete zip"),
        ("a.safetensors", b"\xff" * 16, "claims a header"),
        ("a.safetensors", encode_safetensors({"x": HEADER_ENTRY}, bytes(20)), "is truncated"),
        ("a.safetensors", encode_safetensors({"x": HEADER_ENTRY, "y": HEADER_ENTRY}, bytes(24)), "overlap"),
        ("a.safetensors", encode_safetensors({"x": HEADER_ENTRY | {"shape": [1 << 40]}}, bytes(24)), "takes"),
        ("a.safetensors", encode_safetensors({"x": HEADER_ENTRY | {"shape": [-1]}}, bytes(24)), "header is damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_files_are_reported_or_skipped(tmp_path, name, data, expected_text):
    (tmp_path / name).write_bytes(data)
    np.save(tmp_path / "good.npy", VALUES)
    with pytest.raises(DumpError, match=f"{name}.*{expected_text}"):
        opscope.open_run(tmp_path)
    assert expected_text in " ".join(opscope.open_run(tmp_path, skip_damaged=True).notes)


@given(st.sampled_from([encode_npz(x=VALUES), encode_npz(np.savez_compressed, x=VALUES)]).flatmap(draw_corrupted_bytes))
def test_fuzzed_npz(tmp_path_factory, data):
    (file := tmp_path_factory.getbasetemp() / "a.npz").write_bytes(data)
    with assert_fails_safely():
        assert all(are_arrays_identical(values, VALUES) for values in read_all_arrays(array_reader, file))


@given(draw_corrupted_bytes(save({"x": torch.tensor(VALUES), "y": torch.ones(3, dtype=torch.bfloat16)})))
def test_fuzzed_safetensors(tmp_path_factory, data):
    (file := tmp_path_factory.getbasetemp() / "a.safetensors").write_bytes(data)
    with assert_fails_safely():
        assert sum(values.nbytes for values in read_all_arrays(array_reader, file)) <= len(data)
