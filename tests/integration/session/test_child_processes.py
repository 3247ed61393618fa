"""The Python processes that a recorded program starts are recorded, each in its own stream."""

import json
import multiprocessing
import os
import shlex
import signal
import subprocess
import sys
import time

import pytest
import torch
from support.run_helpers import build_small_net, query_column, query_rows, run_cli, train_steps, write_script
from typer.testing import CliRunner

import opscope
from opscope.analysis.recording_completeness import describe_incomplete_recording
from opscope.cli.main import app

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")
FORK = multiprocessing.get_context("fork")
PRINT_NAN = "import torch; print(torch.ones(2).neg().sqrt())"

EVERY_START_METHOD = """
    import concurrent.futures, multiprocessing, os, subprocess, sys, torch

    def train_model(size):
        loss = (torch.nn.Linear(size, 1)(torch.ones(size)) - 50 * (size == 5) + 10).sqrt().mean()
        loss.backward()
        loss.item()

    if __name__ == "__main__":
        if sys.argv[1:]:
            train_model(5)
            sys.exit()
        torch.nn.Linear(2, 2)
        for size, start_method in enumerate(["fork", "spawn", "forkserver"], 2):
            process = multiprocessing.get_context(start_method).Process(target=train_model, args=(size,))
            process.start()
            process.join()
        grandchild = f"import subprocess, sys; subprocess.run([sys.executable, {__file__!r}, 'child'], env={{}})"
        subprocess.run([sys.executable, "-c", grandchild], env={"PYTHONPATH": "/nonexistent"}, check=True)
        with concurrent.futures.ProcessPoolExecutor(2) as pool:
            print(sum(pool.map(abs, [-1, -2])))
"""


def list_stream_names(run):
    return sorted(stream.name for stream in (run / "streams").iterdir())


def run_forked(function, *arguments):
    process = FORK.Process(target=function, args=arguments)
    process.start()
    process.join()
    return process.exitcode


def compute_square_root(value):
    return torch.full((2,), float(value)).sqrt()


def run_python(code, *options, **keywords):
    return subprocess.run([sys.executable, *options, "-c", code], capture_output=True, text=True, **keywords)


@pytest.fixture(scope="module")
def process_tree_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tree")
    result = run_cli(
        "record", "-o", directory / "run", "--watch", "harmful_nan", write_script(directory, EVERY_START_METHOD)
    )
    assert (result.returncode, result.stdout) == (0, "3\n"), result.stderr
    return directory / "run"


def test_children_are_numbered_by_start_and_the_launcher_comes_last(process_tree_run):
    sizes = query_rows(
        process_tree_run, "select rank, max(shape[2]) as size from tensors where len(shape) = 2 group by 1 order by 1"
    )
    assert [tuple(row.values()) for row in sizes] == [(0, 2), (1, 3), (2, 4), (3, 5), (4, 2)]
    assert len(list_stream_names(process_tree_run)) == 5
    assert describe_incomplete_recording(opscope.open_run(process_tree_run)) == []


def test_a_nan_in_a_grandchild_is_found_and_hits_its_rule(process_tree_run):
    origin = opscope.find_nan(process_tree_run).origin
    assert (origin.type, origin.rank, origin.line) == ("aten.sqrt", 3, 5)
    assert [(hit.rank, hit.op) for hit in opscope.open_run(process_tree_run).hits] == [(3, origin.id)]


@pytest.mark.parametrize(
    ("arguments", "exit_status"),
    [(["nan"], 1), (["show"], 0), (["show", "0", "--rank", "3"], 0), (["watch", "nan"], 1)],
)
def test_commands_read_a_run_with_children(process_tree_run, arguments, exit_status):
    assert CliRunner().invoke(app, [arguments[0], str(process_tree_run), *arguments[1:]]).exit_code == exit_status


def test_a_copy_has_the_same_ranks(process_tree_run, tmp_path):
    assert opscope.copy_run(process_tree_run, tmp_path / "copy").ops.equals(opscope.open_run(process_tree_run).ops)


def test_two_recordings_pair_their_children(tmp_path):
    def run_model(scale):
        torch.manual_seed(0)
        torch.nn.Linear(4, 4)(torch.ones(4) * scale).tolist()

    for name, scale in (("a", 2), ("b", 2), ("faulty", 3)):
        with opscope.record(tmp_path / name, check=True):
            processes = [FORK.Process(target=run_model, args=(child_scale,)) for child_scale in (1, scale)]
            for process in processes:
                process.start()
            for process in processes:
                process.join()
    assert opscope.compare(tmp_path / "a", tmp_path / "b").verdict == "identical"
    assert opscope.compare(tmp_path / "a", tmp_path / "faulty").culprit.rank == 1
    assert CliRunner().invoke(app, ["check", str(tmp_path / "a")]).exit_code == 0


def test_a_pool_that_terminates_its_workers_leaves_complete_streams(out):
    with opscope.record(out), FORK.Pool(3) as pool:
        pool.apply(compute_square_root, (-1,)).tolist()
    run = opscope.open_run(out)
    assert (run.state, describe_incomplete_recording(run), len(run.ranks)) == ("complete", [], 2)
    assert opscope.find_nan(out).origin.type == "aten.sqrt"


def test_sigterm_ends_a_child_that_is_blocked_in_c_code(out):
    def block_forever(connection):
        import ctypes

        compute_square_root(4)
        libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
        libc.pthread_mutex_lock(mutex)
        connection.send(None)
        libc.pthread_mutex_lock(mutex)

    receiver, sender = FORK.Pipe()
    with opscope.record(out):
        process = FORK.Process(target=block_forever, args=(sender,), daemon=True)
        process.start()
        receiver.recv()
        time.sleep(0.2)
        process.terminate()
        process.join(30)
    assert process.exitcode == -signal.SIGTERM
    assert opscope.open_run(out).state == "complete"
    assert query_column(out, "select type from ops") == ["aten.full", "aten.sqrt"]


@pytest.mark.parametrize(
    ("end", "expected_gap"),
    [
        (lambda: sys.exit(0), None),
        (lambda: os._exit(0), None),
        (lambda: sys.exit(3), "failed"),
        (lambda: 1 / 0, "failed"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "killed"),
    ],
)
def test_a_failed_child_is_a_coverage_gap(out, end, expected_gap):
    with opscope.record(out):
        run_forked(lambda: (compute_square_root(4), end()))
    gaps = describe_incomplete_recording(opscope.open_run(out))
    assert [expected_gap in gap for gap in gaps] == [True] * bool(expected_gap)


def test_a_nonzero_subprocess_exit_status_is_a_coverage_gap(out):
    with opscope.record(out):
        run_python("import torch; torch.ones(1); raise SystemExit(3)")
    assert describe_incomplete_recording(opscope.open_run(out)) == ["The program failed in step 0."]


@pytest.mark.parametrize(("code", "expected"), [(0, False), (None, False), (2, True), ("", True)])
def test_only_a_nonzero_exit_status_is_a_failure(out, code, expected):
    with pytest.raises(SystemExit), opscope.record(out):
        sys.exit(code)
    assert opscope.open_run(out).metadata["failed"] is expected


def test_helper_processes_create_no_stream_and_do_not_load_numba(out):
    code = "import sys{}; print([name for name in ('numba', 'numpy') if name in sys.modules])"
    with opscope.record(out):
        torch.ones(1)
        assert run_python(code.format("")).stdout == "[]\n"
        assert run_python(code.format(", torch")).stdout == "['numpy']\n"
        assert run_forked(abs, 1) == 0
        assert len(list(torch.utils.data.DataLoader(range(4), num_workers=2, multiprocessing_context=FORK))) == 4
    assert list_stream_names(out) == ["rank-0"]


def test_a_child_keeps_its_own_sitecustomize_and_path(tmp_path, out):
    write_script(tmp_path, "VALUE = 7", "sitecustomize.py")
    code = "import sys, sitecustomize; print(sitecustomize.VALUE, sys.path)"
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    expected = run_python(code, env=environment)
    with opscope.record(out):
        result = run_python(code, env=environment)
    assert (result.stdout, result.stderr) == (expected.stdout, "")


def test_an_interpreter_without_opscope_runs_as_before_and_reports_its_framework(tmp_path, out):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    # The child appends the directory of PyTorch after its start, where the startup file cannot find opscope.
    import_torch = f"import sys; sys.path.append({os.fspath(torch.__path__[0].removesuffix('/torch'))!r}); {PRINT_NAN}"
    for name, code, expected_output in (("plain", "print(1)", "1\n"), ("torch", import_torch, "tensor([nan, nan])\n")):
        with opscope.record(out / name):
            torch.ones(1)
            result = subprocess.run([tmp_path / "venv/bin/python", "-c", code], env={}, capture_output=True, text=True)
        assert (result.stdout, result.stderr) == (expected_output, "")
    assert describe_incomplete_recording(opscope.open_run(out / "plain")) == []
    assert "cannot load opscope" in describe_incomplete_recording(opscope.open_run(out / "torch"))[0]


@pytest.mark.parametrize(
    ("start_child", "expected_reason"),
    [
        (lambda: run_python(PRINT_NAN, "-I"), "option -I"),
        (lambda: os.system(f"PYTHONPATH=src {shlex.join([sys.executable, '-c', PRINT_NAN])}; true"), "PYTHONPATH"),
    ],
)
def test_an_interpreter_that_skips_the_startup_file_is_reported(out, start_child, expected_reason):
    with opscope.record(out):
        torch.ones(1)
        start_child()
    assert expected_reason in describe_incomplete_recording(opscope.open_run(out))[0]


def test_a_child_of_a_shell_is_recorded(out):
    with opscope.record(out):
        subprocess.run(f"{shlex.join([sys.executable, '-c', PRINT_NAN])}; true", shell=True, capture_output=True)
    assert describe_incomplete_recording(opscope.open_run(out)) == []
    assert opscope.find_nan(out).origin.type == "aten.sqrt"


def test_a_worker_that_was_started_before_the_block_is_reported_if_it_runs(out):
    with FORK.Pool(1) as pool:
        pool.apply(time.sleep, (0.1,))
        time.sleep(0.1)
        with opscope.record(out / "idle"):
            torch.ones(1)
        with opscope.record(out / "busy"):
            pool.apply(compute_square_root, (-1,))
    assert describe_incomplete_recording(opscope.open_run(out / "idle")) == []
    assert "before the `with` block" in describe_incomplete_recording(opscope.open_run(out / "busy"))[0]


def test_the_with_block_restores_global_state(out):
    def get_state():
        return dict(os.environ), subprocess.Popen.__init__, multiprocessing.Process.start, list(sys.meta_path)

    state = get_state()
    with opscope.record(out):
        pool, environment = FORK.Pool(1), dict(os.environ)
        pool.apply(compute_square_root, (4,))
    with pool:
        assert get_state() == state
        assert opscope.open_run(out).state == "complete"
        pool.apply(compute_square_root, (-1,))
        assert run_python(PRINT_NAN, env=environment).stderr == ""
    assert query_column(out, "select count(*) from ops where type = 'aten.sqrt'") == [1]


def test_a_child_can_start_a_separate_recording(tmp_path, out):
    def record_block(directory):
        with opscope.record(directory, overwrite=True):
            torch.ones(1)
        torch.zeros(1)

    with opscope.record(out):
        assert [run_forked(record_block, directory) for directory in (tmp_path / "own", out)] == [0, 0]
        result = run_cli("nan", tmp_path / "own", "--json")
    assert (result.returncode, json.loads(result.stdout)["origin"]) == (0, None)
    assert query_column(tmp_path / "own", "select type from ops") == ["aten.ones"]
    assert query_column(out, "select type from ops order by rank") == ["aten.zeros", "aten.ones", "aten.zeros"]
    assert "a recording of its own" in describe_incomplete_recording(opscope.open_run(out))[0]


def test_a_forked_child_does_not_wait_for_the_threads_that_scanned_in_its_parent(tmp_path, out):
    source = """
        import multiprocessing, signal, torch

        def add_tensors():
            signal.alarm(30)
            print((values + values).shape[0])

        torch.set_num_threads(2)
        values = torch.empty(1 << 20).normal_()
        process = multiprocessing.get_context("fork").Process(target=add_tensors)
        process.start()
        process.join()
    """
    assert run_cli("record", "-o", out, write_script(tmp_path, source)).stdout == f"{1 << 20}\n"


def test_a_filter_or_rule_that_only_a_child_matches_gives_no_note(out, capfd):
    with opscope.record(out, type="addmm", watch="nan in 0"):
        torch.ones(1)
        run_forked(lambda: torch.nn.Sequential(torch.nn.Linear(2, 2))(torch.ones(1, 2)))
    assert (opscope.open_run(out).notes, capfd.readouterr().err) == (["Rank 1 is a process that started others."], "")
    assert CliRunner().invoke(app, ["watch", str(out), "nan in 0"]).exit_code == 0


def test_light_mode_monitors_a_child_that_trains(out, capfd):
    with opscope.record(out, light=True):
        run_forked(lambda: train_steps(build_small_net(), 2))
    assert (opscope.open_run(out).ranks, opscope.open_run(out).notes, capfd.readouterr().err) == ([0], [], "")


def test_the_export_includes_the_children(tmp_path, out):
    with opscope.record(out, export="csv", export_to=tmp_path / "export"):
        for value in (4, 9):
            run_forked(compute_square_root, value)
    assert sorted(file.name for file in (tmp_path / "export").glob("*.csv")) == ["rank_0.csv", "rank_1.csv"]


@pytest.mark.parametrize("arguments", [["-m", "trainer"], ["trainer.py"]])
def test_exit_handlers_and_threads_still_have_the_main_module(tmp_path, out, arguments):
    source = """
        import atexit, pickle, sys, threading

        class Config: pass

        def save_config():
            print(len(pickle.dumps(Config())), sys.argv, __spec__ and __spec__.name)

        atexit.register(save_config)
        threading.Thread(target=lambda: (threading.main_thread().join(), save_config())).start()
    """
    write_script(tmp_path, source, "trainer.py")
    expected = subprocess.run([sys.executable, *arguments, "x"], cwd=tmp_path, capture_output=True, text=True).stdout
    assert run_cli("record", "-o", out, *arguments, "x", cwd=tmp_path).stdout == expected != ""
