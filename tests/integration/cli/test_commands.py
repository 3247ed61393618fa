"""Tests of the `opscope` commands, run in subprocesses."""

import subprocess
import sys

import pytest
import torch
from support.run_helpers import (
    CASES_DIRECTORY,
    build_small_net,
    parse_strict_json,
    query_column,
    record_strictly,
    run_cli,
    train_steps,
    write_script,
)

import opscope


@pytest.fixture(scope="module")
def faulty_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("cli") / "a run [1]* ü"
    assert run_cli("record", "-o", out, "--tensors", CASES_DIRECTORY / "nan/where_unselected_sqrt.py").returncode == 0
    return out


def test_nan_reports_the_origin_as_json_and_text(faulty_run):
    result = run_cli("nan", faulty_run, "--json")
    origin = parse_strict_json(result.stdout)["origin"]
    assert result.returncode == 1
    assert {key: origin[key] for key in ("type", "name", "module", "phase", "step", "rank")} == {
        "type": "aten.sqrt", "name": None, "module": "3", "phase": "forward", "step": 0, "rank": 0,
    }  # fmt: skip
    text = run_cli("nan", faulty_run).stdout
    for expected_text in (
        "originated in aten.sqrt",
        f"where_unselected_sqrt.py:{origin['line']}",
        "root = torch.sqrt(x)",
        "254 operators",
    ):
        assert expected_text in text


def test_exit_statuses_of_nan(tmp_path):
    with record_strictly(tmp_path / "healthy"):
        train_steps(build_small_net(), 2)
    with record_strictly(tmp_path / "hidden", steps="2"):
        train_steps(build_small_net(), 3, nan_step=0)
    for name, status in (("healthy", 0), ("hidden", 2)):
        result = run_cli("nan", tmp_path / name, "--json")
        assert (result.returncode, parse_strict_json(result.stdout)["origin"]) == (status, None)
    for name, message in (("missing", "does not exist"), (".", "not an opscope run")):
        result = run_cli("nan", tmp_path / name, "--json")
        assert (result.returncode, result.stdout) == (2, "")
        assert message in result.stderr and "Traceback" not in result.stderr


def test_show_describes_a_run_and_an_operator(faulty_run):
    assert parse_strict_json(run_cli("show", faulty_run, "--json").stdout)["coverage"]["steps"] == [0, 1, 2]
    assert "with tensors" in run_cli("show", faulty_run).stdout
    operator_id = opscope.find_nan(faulty_run).origin.id
    assert parse_strict_json(run_cli("show", faulty_run, operator_id, "--json").stdout)["outputs"][0]["nan"] == 86
    assert "86 NaN" in run_cli("show", faulty_run, operator_id).stdout
    assert "no operator with id 999" in run_cli("show", faulty_run, 999).stderr


def test_query_returns_rows_as_json_and_text(faulty_run):
    sql = "select sum(line) * 0 + 1 as n, 'inf'::double as x, min(type) as t from ops where type like '%sqrt'"
    assert parse_strict_json(run_cli("query", faulty_run, sql, "--json").stdout) == [
        {"n": 1, "x": "inf", "t": "aten.sqrt"}
    ]
    assert "aten.sqrt" in run_cli("query", faulty_run, sql).stdout
    for table in ("ops", "tensors", "inputs", "marks", "steps"):
        assert parse_strict_json(run_cli("query", faulty_run, f"select * from {table} limit 2", "--json").stdout)
    assert "aten.empty" in run_cli("query", faulty_run, "select * from ops limit 1").stdout
    assert "<256 bytes>" in run_cli("query", faulty_run, "select sketch from scans limit 1").stdout


@pytest.mark.parametrize(
    "sql", ["select nope from ops", "", "copy ops to 'x.csv'", f"select * from read_text('{__file__}')"]
)
def test_a_query_can_only_read_the_run(faulty_run, sql):
    with pytest.raises(opscope.UsageError):
        opscope.open_run(faulty_run).query(sql)


def test_markup_and_escape_sequences_in_names_are_escaped(out):
    net = torch.nn.Sequential()
    net.add_module("[bold]\x1b[2J", torch.nn.Linear(1, 1))
    with record_strictly(out):
        net(torch.ones(1, 1))
    operator_id = query_column(out, "select id from ops where type = 'aten.addmm'")[0]
    for result in (run_cli("show", out, operator_id), run_cli("query", out, "select module from ops")):
        assert "[bold]\\x1b[2J" in result.stdout and "\x1b" not in result.stdout


def test_the_script_runs_as_under_python(tmp_path, out):
    write_script(tmp_path, "NAME = 'beside'", "neighbour.py")
    source = """
        import os, sys, threading, time, neighbour
        print(__name__, __file__, sys.argv, neighbour.NAME, "torch" in sys.modules, "numpy" in sys.modules)
        os.environ["OMP_NUM_THREADS"] = "1"
        import torch
        print(torch.get_num_threads())
        threading.Thread(target=lambda: (time.sleep(0.3), torch.ones(1).cos())).start()
        sys.exit(7)
    """
    arguments = [write_script(tmp_path, source).name, "--tensors", "-o", "x", "--", "--help", "-m"]
    unrecorded = subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True)
    result = run_cli("record", "-o", out, *arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (7, unrecorded.stdout)
    assert query_column(out, "select type from ops") == ["aten.ones", "aten.cos"]
    assert opscope.open_run(out).metadata["options"] == {}


def test_a_module_that_raises_keeps_its_traceback_and_exit_status(tmp_path, out):
    write_script(tmp_path, "import sys, torch\nprint(sys.argv[1:])\ntorch.multinomial(torch.zeros(2) / 0, 1)", "job.py")
    result = run_cli("record", "-o", out, "-m", "job", "--steps", "3", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "['--steps', '3']\n")
    assert "probability tensor" in result.stderr and "runpy" not in result.stderr
    assert "raised (aten.multinomial" in opscope.find_nan(out).harm


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "there is no script missing.py"),
        (["python", "a.py"], "Leave out `python`"),
        (["-m", "missing"], "there is no module missing"),
        (["--tensor", "a.py"], "Nearest: --tensors"),
        (["--steps", "x", __file__], "cannot be"),
    ],
)
def test_usage_errors_create_no_run(out, arguments, message):
    result = run_cli("record", "-o", out, *arguments)
    assert result.returncode == 2 and message in result.stderr
    assert not out.exists()


@pytest.mark.parametrize(
    "code", ["import opscope", "from opscope.cli.main import app; app(['--help'], standalone_mode=False)"]
)
def test_large_dependencies_are_imported_lazily(code):
    assertion = "; import sys; assert not {'torch', 'numba', 'numpy', 'pyarrow', 'duckdb'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code + assertion], check=True, capture_output=True)


def test_a_count_of_one_is_singular(tmp_path):
    program = write_script(tmp_path, "import torch\ntorch.ones(2)")
    assert "recorded 1 operator into" in run_cli("record", "-o", tmp_path / "run", "--tensors", program).stderr
    assert "1 of 1 operator replays" in run_cli("replay", tmp_path / "run").stdout


def test_demo_prints_both_findings():
    result = run_cli("demo")
    assert result.returncode == 0
    assert "The derivative of sqrt" in result.stdout
    assert "The runs diverge at aten.gelu" in result.stdout
