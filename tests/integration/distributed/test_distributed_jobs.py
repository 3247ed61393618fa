"""Tests of multi-process jobs that use the gloo backend over the loopback interface."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.run_helpers import PROGRAMS_DIRECTORY
from typer.testing import CliRunner

import opscope
from opscope.analysis.collective_operator_listing import iter_collectives
from opscope.cli.main import app

STRATEGIES = ["ddp", "fsdp", "dtensor", "megatron", "manual"]
FAULTS = ["ddp-nan", "fsdp-nan", "pipeline", "dtensor-split", "megatron-split", "manual-sync", "ddp-nosync"]
FAULTS += ["manual-seed", "ddp-rate", "ddp-scale", "dtensor-extra"]
LOOPBACK_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def run_python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | LOOPBACK_ENVIRONMENT | environment, capture_output=True, text=True, timeout=400
    )


def run_torchrun(*arguments):
    launcher = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "--master-port",
        find_free_port(),
    ]
    return run_python("-m", *launcher, *arguments)


def find_marker_location(marker):
    lines = (PROGRAMS_DIRECTORY / "distributed_jobs.py").read_text().splitlines()
    return f"distributed_jobs.py:{1 + next(index for index, line in enumerate(lines) if line.endswith(marker))}"


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    for completed in (
        run_python(PROGRAMS_DIRECTORY / "distributed_jobs.py", directory, "single"),
        run_torchrun(PROGRAMS_DIRECTORY / "distributed_jobs.py", directory, *STRATEGIES, *FAULTS),
    ):
        assert completed.returncode == 0, completed.stderr
    return directory


@pytest.mark.parametrize("rank", [0, 1])
def test_recording_keeps_each_rank_bitwise_identical(runs_directory, rank):
    bits = json.loads((runs_directory / f"bits-{rank}.json").read_text())
    assert set(bits) > set(STRATEGIES)
    assert [job for job, (recorded, unrecorded) in bits.items() if recorded != unrecorded] == []


def test_an_asynchronous_collective_stores_its_completed_values(runs_directory):
    run = opscope.open_run(runs_directory / "manual")
    collectives_by_rank = [list(iter_collectives(run, rank)) for rank in run.ranks]
    assert [len(ops) for ops in collectives_by_rank] == [3 * 7, 3 * 7]
    for ops in zip(*collectives_by_rank, strict=True):
        total = sum(op.inputs[0].numpy() for op in ops)
        for op in ops:
            np.testing.assert_array_equal(op.outputs[0].numpy(), total)
            assert op.outputs[0].stats.max == total.max()


@pytest.mark.parametrize(
    ("job", "operator", "step", "marker"),
    [
        ("ddp-nan", "aten.log", 1, "# origin"),
        ("fsdp-nan", "aten.log", 1, "# origin"),
        ("pipeline", "aten.sqrt", 0, "# sender"),
    ],
)
def test_a_nan_is_traced_to_its_rank(runs_directory, job, operator, step, marker):
    origin = opscope.find_nan(runs_directory / job).origin
    assert (origin.rank, origin.step) == (1, step)
    assert origin.type.startswith(operator)
    assert f"{Path(origin.file).name}:{origin.line}" == find_marker_location(marker)


@pytest.mark.parametrize("job", STRATEGIES)
def test_healthy_ranks_have_no_finding(runs_directory, job):
    assert opscope.find_nan(runs_directory / job).origin is None
    # A manually sharded tensor has only permutation-invariant statistics.
    expected = "inconclusive" if job == "megatron" else "rounding"
    assert opscope.compare(runs_directory / "single", runs_directory / job).verdict == expected
    assert opscope.compare(runs_directory / job, runs_directory / "single").verdict == expected
    if job != "fsdp":
        assert opscope.compare(runs_directory / job, ranks=True).verdict == "identical"


def test_comparing_ranks_without_replicas_raises(runs_directory):
    with pytest.raises(opscope.OpscopeError, match="replica"):
        opscope.compare(runs_directory / "fsdp", ranks=True)
    with pytest.raises(opscope.OpscopeError, match="rank"):
        opscope.compare(runs_directory / "single", ranks=True)


@pytest.mark.parametrize(
    ("job", "cause", "step", "expected_text"),
    [
        ("manual-sync", "sync", 1, "gradient of up.bias"),
        ("ddp-nosync", "sync", 1, "on any rank"),
        ("manual-seed", "weight", 0, "from the start"),
        ("ddp-rate", "argument", 0, "alpha"),
    ],
)
def test_diverging_replicas_are_reported(runs_directory, job, cause, step, expected_text):
    culprit = opscope.compare(runs_directory / job, ranks=True).culprits[0]
    assert (culprit.cause, culprit.op.rank, culprit.op.step) == (cause, 1, step)
    assert expected_text in culprit.reason


@pytest.mark.parametrize(
    ("job", "expected_text"),
    [
        ("dtensor-split", "Incorrect sharding"),
        ("megatron-split", "Incorrect sharding"),
        ("manual-sync", "missed gradient sync"),
    ],
)
def test_a_sharded_run_is_compared_with_a_single_process(runs_directory, job, expected_text):
    result = opscope.compare(runs_directory / "single", runs_directory / job)
    assert (result.verdict, result.culprit.rank) == ("diverged", 1)
    assert expected_text in result.reason


@pytest.mark.parametrize(("job", "marker"), [("ddp-scale", "# scale"), ("dtensor-extra", "# extra")])
def test_an_extra_operator_on_one_rank_is_the_culprit(runs_directory, job, marker):
    culprit = opscope.compare(runs_directory / "single", runs_directory / job).culprit
    assert (culprit.type, culprit.rank, f"{Path(culprit.file).name}:{culprit.line}") == (
        "aten.mul",
        1,
        find_marker_location(marker),
    )


@pytest.mark.parametrize(("healthy", "job"), [("manual", "manual-sync"), ("ddp", "ddp-nosync")])
def test_a_missed_sync_is_reported_against_a_healthy_job(runs_directory, healthy, job):
    culprit = opscope.compare(runs_directory / healthy, runs_directory / job).culprits[0]
    assert (culprit.cause, culprit.op.step) == ("sync", 1)


def test_the_compare_command_prints_the_rank(runs_directory):
    completed = CliRunner().invoke(app, ["compare", str(runs_directory / "manual-sync"), "--ranks"])
    assert completed.exit_code == 1
    assert "rank 1" in completed.output
    assert "missed gradient sync" in completed.output


DDP_SCRIPT = """
import os, signal, sys, time, torch, torch.distributed as dist

def main(rank=None):
    dist.init_process_group("gloo", **({} if rank is None else {"rank": rank, "world_size": 2}))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(4):
        if step == 3 and dist.get_rank() == 1 and "die" in sys.argv:
            time.sleep(2)
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
        model(torch.rand(3, 4)).sum().backward()
        optimizer.step()
    dist.destroy_process_group()

def recorded(rank):
    import opscope
    with opscope.record(sys.argv[2], ranks=[1]):
        main(rank)

if __name__ == "__main__":
    torch.multiprocessing.spawn(recorded, nprocs=2) if "spawn" in sys.argv else main()
"""


@pytest.fixture
def script_path(tmp_path):
    (tmp_path / "train.py").write_text(DDP_SCRIPT)
    return tmp_path / "train.py"


def test_a_killed_rank_leaves_the_run_readable(script_path, out):
    assert run_torchrun("-m", "opscope", "record", "-o", out, script_path, "die").returncode != 0
    run = opscope.open_run(out)
    assert run.ranks == [0, 1]
    for rank in run.ranks:
        assert {op.step for op in iter_collectives(run, rank)} >= {0, 1, 2}
    result = opscope.compare(out, ranks=True)
    assert (result.verdict, result.coverage.steps[:3]) == ("inconclusive", [0, 1, 2])
    assert opscope.find_nan(out).origin is None


def test_spawned_processes_have_their_rank_before_the_rendezvous(script_path, out):
    completed = run_python(script_path, "spawn", out, MASTER_ADDR="127.0.0.1", MASTER_PORT=find_free_port())
    assert completed.returncode == 0, completed.stderr
    assert opscope.open_run(out).ranks == [1]
