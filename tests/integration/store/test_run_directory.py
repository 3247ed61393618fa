"""Tests that claiming a run directory needs no file lock, deletes only opscope's files, and reserves free disk
space.
"""

import fcntl
import json
import multiprocessing
import os
import shlex
import stat
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch
from support.run_helpers import query_column, write_script

import opscope
from opscope.store import leases, run_layout
from opscope.store.distributed_job_detection import JobLaunch
from opscope.store.stream_creation import create_stream

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")
FORK = multiprocessing.get_context("fork")


def record_ones(directory, size=1, **options):
    with opscope.record(directory, **options):
        torch.ones(size)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def claim_stream_and_write_status(run, launch_id, rank, overwrite, barrier, trial):
    fcntl.flock = fcntl.lockf = lambda *_: None  # As on a mount whose locks are local to each node.
    barrier.wait()
    claim = create_stream(run, overwrite, JobLaunch(launch_id, rank))
    run_layout.write_json(
        claim.stream_directory / run_layout.METADATA_FILE_NAME, {"rank": rank, "state": "complete", "trial": trial}
    )


@pytest.mark.parametrize("has_same_id", [False, True])
def test_ranks_that_claim_concurrently_keep_all_their_streams(out, has_same_id):
    for trial in range(6):
        barrier, launch_id = FORK.Barrier(6), "job" if has_same_id else f"job-{trial}"
        processes = [
            FORK.Process(target=claim_stream_and_write_status, args=(out, launch_id, rank, trial > 0, barrier, trial))
            for rank in range(6)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        assert [process.exitcode for process in processes] == [0] * 6
        assert [stream.metadata["trial"] for stream in opscope.open_run(out).streams] == [trial] * 6


def move_lease_to_another_host(path):
    path.write_text(json.dumps(leases.read_lease_owner_attributes(path) | {"host": "other", "process": "other"}))


def test_a_stream_on_another_host_is_live_while_its_lease_is_renewed(out, monkeypatch):
    monkeypatch.setattr(leases, "TIMEOUT_SECONDS", 3.0)
    claim = create_stream(out, False, JobLaunch("first", 0, None))
    move_lease_to_another_host(claim.stream_directory / run_layout.LEASE_FILE_NAME)
    threading.Timer(0.5, leases.renew_lease, [claim.lease_descriptor]).start()
    assert opscope.open_run(out).state == "live"
    with pytest.raises(opscope.UsageError, match="another process"):
        record_ones(out, overwrite=True)
    os.close(claim.lease_descriptor)
    record_ones(out, overwrite=True)
    assert opscope.open_run(out).state == "complete"


def test_a_recording_renews_its_lease(out):
    with opscope.record(out):
        lease = out / "streams" / "rank-0" / run_layout.LEASE_FILE_NAME
        os.utime(lease, (0, 0))
        deadline = time.monotonic() + 20
        while not lease.stat().st_mtime and time.monotonic() < deadline:
            time.sleep(0.05)
        move_lease_to_another_host(lease)
        assert opscope.open_run(out).state == "live"
    assert opscope.open_run(out).state == "complete"


def test_the_stale_mutex_of_a_killed_process_is_removed(out):
    out.mkdir()
    process = FORK.Process(target=leases.create_exclusive_lease_file, args=(out / ".opscope-claim",))
    process.start()
    process.join()
    record_ones(out)
    assert sorted(file.name for file in out.iterdir()) == ["opscope.json", "streams"]


@pytest.fixture
def dump_directory(tmp_path):
    (tmp_path / "dump").mkdir()
    np.save(tmp_path / "dump" / "x.npy", np.ones(3))
    return tmp_path / "dump"


@pytest.mark.parametrize("content", ['{"tensors": true}', "[]", "not JSON", '{"format": "opscope-run", "version": 99}'])
def test_an_unrelated_file_with_the_manifest_name_is_not_a_run(out, dump_directory, content):
    (out / "streams").mkdir(parents=True)
    files = {out / "opscope.json": content, out / "streams" / "loader.py": "pass"}
    for file, text in files.items():
        file.write_text(text)
    with pytest.raises(opscope.UsageError, match="is not a run"):
        record_ones(out, overwrite=True)
    with pytest.raises(opscope.UsageError, match="is not a run"):
        opscope.import_dump(dump_directory, out, overwrite=True)
    assert {file: file.read_text() for file in out.rglob("*") if file.is_file()} == files


@pytest.mark.parametrize("writer", ["record", "import"])
def test_overwrite_keeps_the_files_that_the_user_put_into_a_run(out, dump_directory, writer):
    for rank in (0, 1):
        os.close(create_stream(out, False, JobLaunch("old", rank)).lease_descriptor)
    names = ["opscope.tmp", "streams/loader.py", "streams/data/000000.json", "streams/rank-0/a", "streams/rank-1/b"]
    for name in names:
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text(name)
    record_ones(out, overwrite=True) if writer == "record" else opscope.import_dump(dump_directory, out, overwrite=True)
    assert [(out / name).read_text() for name in names] == names
    assert (opscope.open_run(out).ranks, opscope.open_run(out).state) == ([0], "complete")


@pytest.mark.parametrize(("tensors", "expected_name"), [(True, "000000.0.bin"), (False, "saved")])
def test_overwrite_deletes_every_file_of_the_old_run(out, tensors, expected_name):
    with opscope.record(out, tensors=tensors, watch="nan", on_hit="save"):
        opscope.summary.scalar("loss", torch.zeros(2).log().mul(0).sum().item())
    old_names = {file.name for file in out.rglob("*")}
    record_ones(out, 2, overwrite=True)
    assert old_names - {file.name for file in out.rglob("*")} >= {expected_name, "events.jsonl", "events.bin"}
    assert query_column(out, "select type from ops") == ["aten.ones"]


def test_new_directories_are_private_and_existing_ones_keep_their_mode(tmp_path, out, dump_directory):
    record_ones(out, tensors=True)
    writers = {
        "record": record_ones,
        "copy": lambda directory: opscope.copy_run(out, directory),
        "import": lambda directory: opscope.import_dump(dump_directory, directory),
        "export": lambda directory: opscope.export(out, directory, format="npy"),
        "replay": lambda directory: opscope.replay(out, 0, out=directory),
    }
    for name, write in writers.items():
        (shared := tmp_path / f"shared-{name}").mkdir()
        shared.chmod(0o775)
        write(tmp_path / name)
        write(shared)
        assert (name, get_mode(tmp_path / name), get_mode(shared)) == (name, 0o700, 0o775)


TRAINS_AND_SAVES = """
    import multiprocessing, sys, torch

    def train_model():
        model = torch.nn.Linear(128, 128)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(300):
            model(torch.randn(2, 128)).square().mean().backward()
            optimizer.step()

    processes = [multiprocessing.get_context("fork").Process(target=train_model) for _ in range(int(sys.argv[1]))]
    for process in processes:
        process.start()
    train_model()
    for process in processes:
        process.join()
    torch.save(torch.zeros(450_000), "disk/checkpoint.pt")
"""


@pytest.mark.parametrize(("options", "child_count"), [([], 0), (["--tensors"], 3)])
def test_the_checkpoint_fits_on_a_disk_that_the_recording_would_fill(tmp_path, options, child_count):
    (tmp_path / "disk").mkdir()
    mount = "mount -t tmpfs -o size=4m tmpfs disk"
    if subprocess.run(f"unshare -m {mount}", shell=True, cwd=tmp_path, capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    program = [str(write_script(tmp_path, TRAINS_AND_SAVES)), str(child_count)]
    record = shlex.join([sys.executable, "-m", "opscope", "record", "-o", "disk/run", *options, *program])
    command = ["unshare", "-m", "sh", "-c", f"{mount} && {record} && cp -r disk/run run"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "kept free for the job" in result.stderr
    assert opscope.open_run(tmp_path / "run").state == "incomplete"
    assert opscope.open_run(tmp_path / "run").ops.num_rows > 0
