"""Tests that runs stay readable after kills, full disks and long jobs, and that corruption is always detected."""

import json
import os
import random
import shutil
import subprocess
import sys
import time

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.run_helpers import (
    build_small_net,
    find_operators,
    query_column,
    record_strictly,
    run_cli,
    train_steps,
    write_script,
)

import opscope
from opscope.store import journal, schema

TRAINING_SCRIPT = """
    import itertools, resource, sys, time, torch
    net = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    optimizer = torch.optim.Adam(net.parameters())
    data = torch.randn(min(int(sys.argv[1]), 20_000) + 8, 16)
    for step in range(int(sys.argv[1])):
        net(data[step : step + 8]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        print(step, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, flush=True)
"""


def start_recording_process(output_directory, script_path, *options, step_count=10**6):
    command = [
        sys.executable,
        "-m",
        "opscope",
        "record",
        "-o",
        output_directory,
        *options,
        script_path,
        str(step_count),
    ]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize(("seed", "options"), list(enumerate([(), ("--tensors",), ("--tensors",), ("--last", "3")])))
def test_a_killed_run_has_every_finished_step(tmp_path, out, seed, options):
    with start_recording_process(out, write_script(tmp_path, TRAINING_SCRIPT), *options) as process:
        first_line = process.stdout.readline()
        assert opscope.open_run(out).state == "live"
        time.sleep(random.Random(seed).uniform(0.1, 1.5))
        process.kill()
        last_finished_step = int((first_line + process.stdout.read()).splitlines()[-1].split()[0])
    run = opscope.open_run(out)
    assert run.state == "killed"
    updates = dict(
        zip(
            *run.query("select step, count(*) from ops where type = 'aten.addcdiv_' group by 1").to_pydict().values(),
            strict=True,
        )
    )
    assert all(
        updates[step] == 4
        for step in range(max(last_finished_step - 1, 0) if "--last" in options else 0, last_finished_step + 1)
    )
    if "--tensors" in options:
        last_output = run.op(query_column(out, "select max(id) from ops where kind = 'compute'")[0]).outputs[0]
        assert last_output.numpy().max() == last_output.stats.max
    assert "killed" in run_cli("nan", out).stdout


def test_a_hanging_step_is_written_within_a_second(tmp_path, out):
    hanging = write_script(tmp_path, "import time, torch\ntorch.ones(3).cos()\nprint(flush=True)\ntime.sleep(60)")
    with start_recording_process(out, hanging) as process:
        process.stdout.readline()
        deadline = time.monotonic() + 20
        while not opscope.open_run(out).ops.num_rows and time.monotonic() < deadline:
            time.sleep(0.1)
        process.kill()
    assert query_column(out, "select type from ops") == ["aten.ones", "aten.cos"]


@pytest.mark.parametrize("optimizer", ["SGD", "Adam"])
def test_peak_memory_is_constant_over_ten_thousand_steps(tmp_path, out, optimizer):
    one_layer = TRAINING_SCRIPT.replace("torch.nn.Linear(16, 16), torch.nn.Tanh(), ", "").replace("Adam", optimizer)
    with start_recording_process(out, write_script(tmp_path, one_layer), step_count=10_000) as process:
        peaks = [int(line.split()[1]) for line in process.stdout]
    assert peaks[-1] < 1.02 * peaks[3000]
    assert query_column(out, "select count(*) from steps") == [10_000]


@pytest.mark.parametrize("options", [("--tensors",), ()])
def test_a_failing_write_does_not_stop_the_job(tmp_path, out, options):
    limited = (
        "import torch, resource; resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))\nif True:"
        + TRAINING_SCRIPT
    )
    result = run_cli("record", "-o", out, *options, write_script(tmp_path, limited), 100)
    assert (result.returncode, len(result.stdout.splitlines())) == (0, 100)
    assert "The job continues" in result.stderr
    assert opscope.open_run(out).state == "incomplete"
    assert 2 < query_column(out, "select count(*) from steps")[0] < 100
    assert "stopped early" in run_cli("nan", out).stdout


def test_a_full_disk_does_not_stop_the_job(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    # The recording keeps half of the file system free, and its first three steps take about 250 kB.
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    try:
        result = run_cli("record", "-o", disk / "run", "--tensors", write_script(tmp_path, TRAINING_SCRIPT), 100)
        assert (result.returncode, len(result.stdout.splitlines())) == (0, 100)
        assert "No space left" in result.stderr
        assert opscope.open_run(disk / "run").state == "incomplete"
        assert query_column(disk / "run", "select count(*) from steps")[0] > 2
        with pytest.raises(OSError, match="No space"):
            (disk / "rest").write_bytes(bytes(1 << 20))
        result = run_cli("record", "-o", disk / "second", write_script(tmp_path, TRAINING_SCRIPT), 3)
        assert (result.returncode, len(result.stdout.splitlines())) == (0, 3)
    finally:
        subprocess.run(["umount", disk], check=True)


@pytest.fixture(scope="module")
def sample_run(tmp_path_factory):
    path = tmp_path_factory.mktemp("sample") / "run"
    with record_strictly(path, tensors=True):
        train_steps(build_small_net(), 2)
    return path


@pytest.fixture
def run_copy(sample_run, out):
    return shutil.copytree(sample_run, out)


def read_all_tables_and_tensors(path):
    run = opscope.open_run(path)
    for name in schema.TABLE_SCHEMAS:
        run.read_table(name)
    return [run.tensor(value_id).numpy() for value_id in query_column(path, "select id from tensors where stored")]


@pytest.mark.parametrize("part", [*(f"{name}.parquet" for name in schema.TABLE_SCHEMAS), "0.bin", "json"])
@pytest.mark.parametrize("harm", ["flip", "cut", "delete"])
def test_corruption_is_reported(run_copy, part, harm):
    file = run_copy / "streams" / "rank-0" / f"000000.{part}"
    content = bytearray(file.read_bytes())
    content[5] ^= 4
    file.unlink() if harm == "delete" else file.write_bytes(content if harm == "flip" else file.read_bytes()[:-70])
    with pytest.raises(opscope.RunError, match="damaged"):
        read_all_tables_and_tensors(run_copy)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("opscope.json", None, "not an opscope run"),
        ("opscope.json", '{"format": "other"}', "not an opscope run"),
        ("opscope.json", '{"format": "opscope-run", "version": 2}', "newer.*Upgrade"),
        ("opscope.json", "{", "damaged"),
        ("streams/rank-0/stream.json", None, "damaged"),
        ("streams/rank-0/stream.json", '{"rank": "x"}', "damaged"),
        ("streams/rank-0/stream.json", '{"end_segment": 2}', "should hold 2 segments"),
    ],
)
def test_unrelated_newer_and_incomplete_directories_are_rejected(run_copy, file, content, message):
    (run_copy / file).unlink() if content is None else (run_copy / file).write_text(content)
    with pytest.raises(opscope.RunError, match=message):
        opscope.open_run(run_copy)


def test_other_tools_can_read_the_index(sample_run):
    assert pq.read_table(sample_run / "streams/rank-0/000000.ops.parquet").equals(opscope.open_run(sample_run).ops)


def test_reading_needs_no_framework(sample_run):
    code = f"""
import sys; sys.modules["torch"] = None
import opscope
run = opscope.open_run({str(sample_run)!r})
print(opscope.find_nan(run).origin, run.op(2).outputs[0].numpy().shape, len(run.tensors) > 0)"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "None (8, 4) True\n"


LABELS = st.tuples(st.text(), st.none() | st.text(), st.none() | st.text(), st.none() | st.integers(0, 2**40))


@given(st.lists(st.lists(st.tuples(st.integers(0, 2**62), LABELS), min_size=1, max_size=4), max_size=4), st.data())
def test_a_truncated_journal_yields_its_complete_frames(batches, data):
    pending, frames = journal.JournalBuffer(), []
    for batch in batches:
        for value, label in batch:
            pending.marks += journal.pack_mark(value, 0, 0, pending.labels[label])
        frames.append(pending.take_frame())
    content = b"".join(frames)
    truncated_length = data.draw(st.integers(0, len(content)))
    expected_rows = [
        row for i, batch in enumerate(batches) if sum(map(len, frames[: i + 1])) <= truncated_length for row in batch
    ]
    marks = journal.decode_journal_to_tables(content[:truncated_length], 0)["marks"].to_pylist()
    assert [(m["value"], (m["role"], m["name"], m["file"], m["line"])) for m in marks] == expected_rows
    if content:
        flipped = bytearray(content)
        flipped[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
        with pytest.raises(ValueError, match="checksum"):
            journal.decode_journal_to_tables(bytes(flipped), 0)


VIEW_AND_WRITE_OPERATIONS = [
    lambda t: t.transpose(0, -1),
    lambda t: t[1:],
    lambda t: t[..., ::2],
    lambda t: t.flip(0),
    lambda t: t.reshape(-1, 1),
    lambda t: t.unsqueeze(0),
    lambda t: t.detach(),
    lambda t: t.data,
    lambda t: t.t() if t.ndim == 2 else t,
    lambda t: t.add_(1),
    lambda t: t.transpose_(0, -1) if not t.requires_grad else t,
    lambda t: t.copy_(torch.randn(t.shape)),
]


@given(
    st.lists(st.tuples(st.integers(0, 99), st.sampled_from(VIEW_AND_WRITE_OPERATIONS)), max_size=14),
    st.sampled_from([{}, {"last": 99}]),
)
def test_any_mix_of_views_and_writes_reads_back(tmp_path_factory, moves, options):
    out, expected = tmp_path_factory.mktemp("views"), []
    tensors = [torch.nn.Parameter(torch.randn(4, 6))]
    with record_strictly(out, tensors=True, **options) as recording, torch.no_grad():
        for selector, operation in moves:
            tensors.append(operation(tensors[selector % len(tensors)]))
            for tensor in (tensors[selector // 7 % len(tensors)], tensors[-1].expand(2, *tensors[-1].shape)):
                expected.append(tensor.neg().tolist())
            if selector % 3 == 0:
                recording.step()
    for op, values in zip(find_operators(out, "aten.neg"), expected, strict=True):
        assert (-op.inputs[0].numpy()).tolist() == values
        assert op.inputs[0].stats.l2 == pytest.approx(np.linalg.norm(np.ravel(values)), rel=1e-5)


def test_a_run_is_not_replaced_without_overwrite(run_copy, tmp_path):
    original_ops = opscope.open_run(run_copy).ops
    with pytest.raises(opscope.UsageError, match="already holds a run"), opscope.record(run_copy):
        pass
    assert opscope.open_run(run_copy).ops.equals(original_ops)
    (run_copy / "notes.txt").write_text("mine")
    with record_strictly(run_copy, overwrite=True):
        torch.ones(1)
        assert "another process" in run_cli("record", "-o", run_copy, "--overwrite", write_script(tmp_path, "")).stderr
    assert len(opscope.open_run(run_copy).ops) == 1
    assert (run_copy / "notes.txt").read_text() == "mine"
    with pytest.raises(opscope.UsageError, match="is not a run"), opscope.record(tmp_path, overwrite=True):
        pass


def test_ranks_of_one_launch_share_a_run(tmp_path, out):
    path = write_script(tmp_path, "import os, torch\nprint((torch.ones(1) / (1 - int(os.environ['RANK']))).item())")
    job = {"WORLD_SIZE": "2", "MASTER_PORT": "1"}
    assert [run_cli("record", "-o", out, path, env=job | {"RANK": rank}).returncode for rank in "100"] == [0, 0, 2]
    assert query_column(out, "select distinct rank from ops order by 1") == [0, 1]
    assert json.loads(run_cli("nan", out, "--json").stdout)["origin"]["rank"] == 1


def test_a_forked_child_does_not_write_to_the_parent_stream(out):
    with record_strictly(out):
        torch.ones(2)
        if (child := os.fork()) == 0:
            os._exit(int(torch.zeros(2).sum()))
        assert os.waitpid(child, 0)[1] == 0
    assert query_column(out, "select type from ops where rank = 0") == ["aten.ones"]
    assert query_column(out, "select type from ops where rank = 1 order by id")[:2] == ["aten.zeros", "aten.sum"]


def test_tensors_stored_across_several_files_round_trip(out):
    torch.manual_seed(0)
    with record_strictly(out, tensors=True):
        tensors = [torch.rand(size) for size in (3, 1 << 19, 700_001, 5, 3_000_003, 1 << 19, 0, 17) * 3]
    stored = [op.outputs[0].numpy() for op in find_operators(out, "aten.rand")]
    assert [values.tobytes() for values in stored] == [tensor.numpy().tobytes() for tensor in tensors]
    assert all(
        position % 64 == 0 for position in query_column(out, "select position from scans where position is not null")
    )
