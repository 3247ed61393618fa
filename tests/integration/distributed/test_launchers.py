"""Tests that a run stays valid across a launcher's restarts and relaunches, and that each process keeps its rank."""

import itertools
import multiprocessing
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from integration.distributed.test_distributed_jobs import (
    LOOPBACK_ENVIRONMENT,
    find_free_port,
    run_python,
    run_torchrun,
)
from support.run_helpers import PROGRAMS_DIRECTORY, query_column, run_cli, write_script

import opscope
from opscope.analysis.recording_completeness import describe_incomplete_recording
from opscope.store.rank_assignment import assign_process_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")
FORK = multiprocessing.get_context("fork")

FAILS_IN_FIRST_ATTEMPT = """
    import os, sys, time, torch
    rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    loss = torch.nn.Linear(2, 1)(torch.ones(2)).add(-10.0 if (rank, attempt) == (1, 0) else 10.0).sqrt().item()
    open(f"{sys.argv[1]}/{rank}-{attempt}", "w").close()
    while not os.path.exists(f"{sys.argv[1]}/{1 - rank}-{attempt}"):
        time.sleep(0.05)
    sys.exit(loss != loss)
"""


@pytest.mark.parametrize("command_position", ["before torchrun", "after torchrun"])
def test_a_restart_keeps_the_failed_attempt(tmp_path, out, command_position):
    record, program = ["-m", "opscope", "record", "-o", out], [write_script(tmp_path, FAILS_IN_FIRST_ATTEMPT), tmp_path]
    if command_position == "after torchrun":
        result = run_torchrun("--max-restarts=1", *record, *program)
    else:
        options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=1"]
        result = run_python(*record, "-m", "torch.distributed.run", *options, *program)
    assert result.returncode == 0, result.stderr
    run = opscope.open_run(out)
    assert run.process_groups == [[0, 1], [2, 3]]
    assert "Here rank 2 to 3 stands for rank 0 to 1 of a restart of the job." in run.notes
    origin = opscope.find_nan(run).origin
    assert (origin.type, origin.rank) == ("aten.sqrt", 1)


@pytest.mark.parametrize("form", ["command", "block"])
def test_a_nan_in_pretrained_distilgpt2_is_found_under_lightning(tmp_path, out, form):
    program = PROGRAMS_DIRECTORY / "lightning_gpt2.py"
    arguments = ["-m", "opscope", "record", "-o", out, program] if form == "command" else [program, out]
    result = run_python(*arguments)
    assert result.returncode == 0, result.stderr
    run = opscope.open_run(out)
    assert (run.ranks, run.state, describe_incomplete_recording(run)) == ([0, 1], "complete", [])
    origin = opscope.find_nan(run).origin
    assert (origin.type, origin.rank, origin.step) == ("aten.sqrt", 1, 1)
    assert origin.source.endswith("# origin")
    assert run_cli("nan", out).returncode == 1


def train_replica(rank, model, store_path, learning_rates):
    os.environ.update(LOOPBACK_ENVIRONMENT)
    dist.init_process_group("gloo", init_method=f"file://{store_path}", rank=rank, world_size=2)
    train_model(torch.nn.parallel.DistributedDataParallel(model), learning_rates[rank])
    dist.destroy_process_group()


def train_model(model, learning_rate):
    optimizer = torch.optim.SGD(model.parameters(), learning_rate)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.ones(2, 4)).square().mean().backward()
        optimizer.step()


def build_model():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 2)


def record_job(directory, learning_rates):
    """Record a two-rank job. The ranks start in reverse order, so only the process group identifies them."""
    with opscope.record(directory):
        arguments = build_model(), f"{directory}.store", learning_rates
        processes = [FORK.Process(target=train_replica, args=(rank, *arguments)) for rank in (1, 0)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
    return opscope.open_run(directory)


def test_a_parent_that_builds_the_model_is_not_a_replica(tmp_path):
    healthy, faulty = record_job(tmp_path / "healthy", (0.1, 0.1)), record_job(tmp_path / "faulty", (0.1, 0.2))
    with opscope.record(tmp_path / "single"):
        train_model(build_model(), 0.1)
    assert (healthy.ranks, healthy.process_groups) == ([0, 1, 2], [[0, 1]])
    assert opscope.compare(healthy, ranks=True).verdict == "identical"
    assert opscope.compare(faulty, ranks=True).culprit.rank == 1
    assert opscope.compare(healthy, faulty).culprit.rank == 1
    assert opscope.compare(tmp_path / "single", healthy).verdict in ("identical", "rounding")


def compute_index(index):
    torch.full((1,), float(index))


def test_the_option_ranks_selects_among_children(out):
    with opscope.record(out, ranks=1):
        torch.ones(1)
        torch.multiprocessing.start_processes(compute_index, nprocs=3, start_method="fork")
    assert opscope.open_run(out).ranks == [1]
    assert query_column(out, "select max from tensors") == [1]


def record_worker(index, directory, rank_1_started, process_count):
    if index == 0 and process_count > 1:
        rank_1_started.wait(60)
    with opscope.record(directory, overwrite=True):
        compute_index(process_count)
        rank_1_started.set()


def test_a_relaunch_replaces_the_run_whichever_rank_comes_first(out):
    for process_count in (1, 3, 2):
        arguments = out, FORK.Event(), process_count
        torch.multiprocessing.start_processes(record_worker, arguments, process_count, start_method="fork")
        assert query_column(out, "select max from tensors") == [process_count] * process_count


def record_node_worker(index, node, directory, store_path):
    with opscope.record(directory):
        os.environ.update(LOOPBACK_ENVIRONMENT)
        dist.init_process_group("gloo", init_method=f"file://{store_path}", rank=2 * node + index, world_size=4)
        compute_index(dist.get_rank())
        dist.barrier()


def run_slurm_task(node, *arguments):
    os.environ.update(SLURM_PROCID=str(node), SLURM_STEP_NUM_TASKS="2", SLURM_JOB_ID="7")
    torch.multiprocessing.start_processes(record_node_worker, (node, *arguments), 2, start_method="fork")


def test_workers_that_slurm_tasks_spawn_get_their_process_group_ranks(tmp_path, out):
    tasks = [FORK.Process(target=run_slurm_task, args=(node, out, tmp_path / "store")) for node in (0, 1)]
    for task in tasks:
        task.start()
    for task in tasks:
        task.join()
    assert [task.exitcode for task in tasks] == [0, 0]
    values = "select t.max from tensors t join ops o on (t.rank, t.op) = (o.rank, o.id) where type = 'aten.full'"
    assert query_column(out, f"{values} order by t.rank") == [0, 1, 2, 3]


def record_in_environment(directory, environment, **options):
    def record_block():
        os.environ.update(environment)
        with opscope.record(directory, **options):
            torch.ones(1)

    process = FORK.Process(target=record_block)
    process.start()
    process.join()
    return process.exitcode


def test_a_requeued_slurm_job_keeps_its_first_attempt(out):
    job = {"SLURM_JOB_ID": "7", "SLURM_STEP_NUM_TASKS": "2"}
    for restart_count, rank in itertools.product("01", "10"):
        assert record_in_environment(out, job | {"SLURM_PROCID": rank, "SLURM_RESTART_COUNT": restart_count}) == 0
    assert opscope.open_run(out).process_groups == [[0, 1], [2, 3]]
    assert record_in_environment(out, job | {"SLURM_PROCID": "0", "SLURM_JOB_ID": "8"}) == 1


def test_a_rank_started_before_the_block_records_through_its_own_block(out, monkeypatch):
    def record_rank(rank):
        os.environ["LOCAL_RANK"] = rank
        with opscope.record(out):
            torch.ones(1)
            barrier.wait(60)

    for name, value in {"WORLD_SIZE": "2", "NODE_RANK": "0", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    barrier = FORK.Barrier(2)
    process = FORK.Process(target=record_rank, args=("1",))
    process.start()
    record_rank("0")
    process.join()
    assert (opscope.open_run(out).ranks, describe_incomplete_recording(opscope.open_run(out))) == ([0, 1], [])


def test_ranks_that_lightning_numbers_share_a_run(out):
    job = {"WORLD_SIZE": "2", "NODE_RANK": "0", "MASTER_PORT": find_free_port()}
    assert [record_in_environment(out, job | {"LOCAL_RANK": rank}) for rank in "10"] == [0, 0]
    assert opscope.open_run(out).ranks == [0, 1]


@given(st.integers(1, 4), st.integers(1, 3), st.integers(0, 3), st.randoms())
def test_ranks_do_not_depend_on_the_order_of_the_streams(world_size, attempt_count, helper_count, random):
    def describe_process(lineage, **attributes):
        return {"process": {"root": "a", "lineage": [[0, 0], *lineage], **attributes}}

    statuses = {Path("launcher"): describe_process([])}
    for attempt, rank in itertools.product(range(attempt_count), range(world_size)):
        lineage = [[attempt, random.randrange(1000)]]
        statuses[Path(f"{attempt}-{rank}")] = describe_process(
            lineage, restart_count=attempt, rank=rank, world_size=world_size
        )
    statuses |= {Path(f"helper-{index}"): describe_process([[index, 1000]]) for index in range(helper_count)}
    expected = [*list(statuses)[1:], Path("launcher")]
    assignment = assign_process_ranks(dict(random.sample(list(statuses.items()), len(statuses))))
    assert assignment.streams == {rank: [stream] for rank, stream in enumerate(expected)}
    assert [len(group) for group in assignment.groups] == [world_size] * attempt_count
