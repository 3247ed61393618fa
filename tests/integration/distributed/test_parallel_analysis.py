"""Tests of analyzing multi-rank runs: on threads, on a Ray cluster, and with the columnar fast path for identical
ranks.
"""

import os
import pickle
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from analysis_scalability import replicate_rank
from support.local_services import reserve_closed_port, start_ray_cluster
from support.run_helpers import build_small_net, parse_strict_json, record_strictly, run_cli, train_steps, write_script

import opscope
from opscope.analysis.compare import engine
from opscope.analysis.task_executors import LOCAL_EXECUTOR
from opscope.store import stream_writer
from opscope.store.parallel_map import DEFAULT_THREAD_COUNT

RANK_COUNT = 5


def record_training(output_directory, step_count=4, nan_step=None, **options):
    net = build_small_net()
    with record_strictly(output_directory, **options):
        train_steps(net, step_count, nan_step=nan_step)
    return output_directory


@pytest.fixture(scope="module")
def run_pair(tmp_path_factory):
    """A healthy run and a faulty run. The faulty one has a NaN on rank 1 in step 3 and on rank 3 in step 2."""
    directory = tmp_path_factory.mktemp("ranks")
    sources = {
        nan_step: record_training(directory / f"source-{nan_step}", nan_step=nan_step, tensors=True)
        for nan_step in (None, 2, 3)
    }
    for name, nan_step_by_rank in (("healthy", {}), ("spoilt", {1: 3, 3: 2})):
        for rank in range(RANK_COUNT):
            source = sources[nan_step_by_rank.get(rank)]
            replicate_rank(source, directory / name, [rank])
            for file in source.glob("streams/rank-0/*.bin"):
                shutil.copy(file, directory / name / "streams" / f"rank-{rank}")
    return directory / "healthy", directory / "spoilt"


def test_results_are_ordered_and_prefetching_is_bounded():
    started = []
    results = LOCAL_EXECUTOR.map_tasks(lambda task: started.append(task) or task * 2, range(1000))
    assert [next(results) for _ in range(3)] == [0, 2, 4]
    assert len(started) <= 3 + DEFAULT_THREAD_COUNT
    assert list(results) == list(range(6, 2000, 2))
    assert set(LOCAL_EXECUTOR.map_tasks(lambda _: threading.get_ident(), range(9), use_threads=False)) == {
        threading.get_ident()
    }


def test_each_analysis_reports_the_rank_with_the_earliest_fault(run_pair):
    healthy, faulty = run_pair
    origin = opscope.find_nan(faulty).origin
    assert (origin.type, origin.rank, origin.step) == ("aten.log", 3, 2)
    result = opscope.compare(healthy, faulty)
    assert (result.culprit.type, result.culprit.rank) == ("aten.log", 3)
    assert result.coverage.ranks == np.unique(result.pairs["rank"]).tolist() == list(range(RANK_COUNT))
    watch_result = opscope.watch(faulty, "nan")
    assert [(hit.rank, hit.step) for hit in watch_result.hits if hit.type == "aten.log"] == [(3, 2), (1, 3)]
    assert sorted(hit.number for hit in watch_result.hits) == list(range(len(watch_result.hits)))


def test_a_rank_is_read_without_the_others(run_pair, out):
    shutil.copytree(run_pair[1], out)
    (out / "streams" / "rank-2" / "stream.json").write_text("{")
    run = opscope.open_run(out)
    op = run.op(5, rank=4)
    assert op.rank == 4
    assert len(pickle.dumps(op)) < 2000
    assert pickle.loads(pickle.dumps(run)) is run
    with pytest.raises(opscope.RunError, match=r"rank-2.*damaged"):
        opscope.find_nan(run)


def test_unpickling_reopens_the_directory_and_rejects_a_replaced_run(out):
    tensor = opscope.open_run(record_training(out, tensors=True)).op(0).outputs[0]
    load_command = [
        sys.executable,
        "-c",
        "import pickle, sys; print(pickle.load(sys.stdin.buffer).numpy(False).tolist())",
    ]
    pickled = pickle.dumps(tensor)
    assert subprocess.check_output(load_command, input=pickled).decode().strip() == str(tensor.numpy().tolist())
    record_training(out, overwrite=True)
    assert b"no longer holds the run" in subprocess.run(load_command, input=pickled, capture_output=True).stderr


def test_the_fast_path_for_identical_ranks_matches_the_full_comparison(tmp_path, monkeypatch):
    reference = record_training(tmp_path / "a")
    monkeypatch.setattr(stream_writer, "_MAX_SEGMENT_JOURNAL_BYTES", 5000)
    suspect = opscope.open_run(record_training(tmp_path / "b"))
    assert len(suspect.list_segments()) > 2
    assert engine.is_rank_identical(opscope.open_run(reference), suspect, [0, 1, 2, 3], (0, 0))
    fast_path_result = opscope.compare(reference, suspect)
    monkeypatch.setattr(engine, "is_rank_identical", lambda *_: False)
    full_result = opscope.compare(reference, suspect)
    assert fast_path_result.verdict == "identical"
    assert fast_path_result.as_json() == full_result.as_json()
    assert fast_path_result.table().equals(full_result.table())


def test_one_bit_in_the_last_value_is_not_identical(tmp_path):
    for name, last_value in (("a", 1.0), ("b", 1.0 + 2**-23)):
        x, y = torch.ones(100), torch.ones(100)
        y[50] = last_value
        with record_strictly(tmp_path / name):
            x.exp().sum() + y
    assert opscope.compare(tmp_path / "a", tmp_path / "b").verdict != "identical"


def test_many_journals_are_queried(out):
    with record_strictly(out.with_name("live"), last=20):
        train_steps(build_small_net(), 12)
        shutil.copytree(out.with_name("live"), out)
    run = opscope.open_run(out)
    assert run.state == "killed"
    assert sum(not segment.is_sealed for segment in run.list_segments()) > 10
    assert run.query("select id from ops order by id")["id"].to_pylist() == run.ops["id"].to_pylist()


def test_an_address_without_a_cluster_is_rejected_immediately(run_pair):
    with reserve_closed_port() as port:
        for address in (f"127.0.0.1:{port}", "local", "127.0.0.1:port"):
            with pytest.raises(opscope.UsageError, match="cannot join the Ray cluster"):
                opscope.find_nan(run_pair[0], ray=address)


RAY_SCRIPT = """
import os, signal, sys
from pathlib import Path
import opscope
from opscope.text.strict_json import as_strict_json

address, healthy, spoilt, mark = sys.argv[1:]
driver = os.getpid()

def has_nan(tensor):
    if os.getpid() != driver and tensor.nan and not Path(mark).exists():
        Path(mark).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return tensor.nan > 0

def answers(ray):
    results = opscope.find_nan(spoilt, ray=ray), opscope.compare(healthy, spoilt, ray=ray, rerun=False)
    checked = opscope.check(Path(mark).with_name("checked"), ray=ray)
    return [each.as_json() for each in (*results, checked, opscope.watch(spoilt, has_nan, "max > 2", ray=ray))]

Path(mark).with_name("answers").write_text(as_strict_json([answers(None), answers(address)]))
"""


def test_ray_results_match_thread_results_even_if_a_worker_is_killed(run_pair, tmp_path):
    healthy, faulty = run_pair
    marker_path, corrupted_run = tmp_path / "killed", shutil.copytree(faulty, tmp_path / "damaged")
    (corrupted_run / "streams" / "rank-2" / "000000.ops.parquet").write_bytes(b"nothing")
    record_training(tmp_path / "checked", step_count=1, tensors=True)
    with start_ray_cluster() as (address, env):
        command = [sys.executable, write_script(tmp_path, RAY_SCRIPT), address, healthy, faulty, marker_path]
        subprocess.run(command, env=os.environ | env, timeout=300, check=True)
        failed = run_cli("show", "damaged", "--ray", address, env=env, cwd=tmp_path)
    assert marker_path.exists()
    on_threads, on_ray = parse_strict_json((tmp_path / "answers").read_text())
    assert on_ray == on_threads
    assert on_ray[0]["origin"]["rank"] == on_ray[1]["culprit"]["rank"] == 3
    assert on_ray[3]["hits"]
    assert failed.returncode == 2
    assert "fails its checksum" in failed.stderr
    assert "Traceback" not in failed.stderr
