"""Tests of the interface of `compare`. test_culprit_attribution and test_fault_injection test its attribution."""

import csv
import json
import subprocess
import sys

import numpy as np
import pyarrow.parquet
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.run_helpers import (
    build_small_net,
    inject_kernel_fault,
    parse_strict_json,
    record_strictly,
    run_cli,
    train_steps,
    write_script,
)
from torch import nn

import opscope
from opscope.analysis.compare.alignment.user_mapping import read_user_mapping_config
from opscope.store import schema, segment_files


def record_inference(directory, net=None, dtype=torch.float32, **options):
    net = (net or build_small_net()).to(dtype)
    x = torch.randn(64, 4, generator=torch.Generator().manual_seed(1)).to(dtype)
    with record_strictly(directory, **options), torch.no_grad():
        return directory, net(x)


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    record_inference(directory / "good", tensors=True)
    record_inference(directory / "again")
    record_inference(directory / "half", dtype=torch.bfloat16, tensors=True)
    with inject_kernel_fault("tanh", lambda y: y.mul_(1.05)):
        record_inference(directory / "bad", tensors=True)
    return directory


@pytest.mark.parametrize(
    ("name", "verdict", "status"), [("again", "identical", 0), ("half", "rounding", 0), ("bad", "diverged", 1)]
)
def test_verdicts_and_exit_statuses(runs_directory, name, verdict, status):
    completed = run_cli("compare", runs_directory / "good", runs_directory / name, "--json")
    report = parse_strict_json(completed.stdout)
    assert (report["verdict"], completed.returncode) == (verdict, status)
    coverage = report["coverage"]
    assert coverage["compared"] + coverage["unverified"] == coverage["total"] > 10
    assert coverage["unverified"] == status  # The last output is downstream of the fault, where no error bound applies.
    assert (report["culprit"] or {}).get("module") == ("2.1" if status else None)


def test_the_report_fits_24_lines_and_marks_the_culprit(runs_directory):
    lines = run_cli("compare", runs_directory / "good", runs_directory / "bad").stdout.splitlines()
    assert lines[0] == "The runs diverge at aten.tanh"
    assert len(lines) <= 24
    assert any("1.05 times" in line for line in lines)
    marker_line = next(line_index for line_index, line in enumerate(lines) if "^ culprit" in line)
    marker_column = lines[marker_line].index("^")
    assert lines[marker_line - 1][marker_column - 1 : marker_column + 1] == "·▇"


def test_reruns_do_not_import_numba(runs_directory):
    code = f"""
import sys, opscope
assert opscope.compare({str(runs_directory / "good")!r}, {str(runs_directory / "half")!r}).verdict == "rounding"
assert "torch" in sys.modules and "numba" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_large_fault_is_found_without_torch_or_numba(runs_directory):
    code = f"""
import sys, opscope
sys.modules["torch"] = None
assert opscope.compare({str(runs_directory / "good")!r}, {str(runs_directory / "bad")!r}).culprit.type == "aten.tanh"
result = opscope.compare({str(runs_directory / "good")!r}, {str(runs_directory / "half")!r})
assert result.verdict == "rounding" and "torch is not installed" in result.notes[-1], result.notes
assert "numba" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_table_has_exact_error_metrics(runs_directory, tmp_path):
    reference_output, suspect_output = (
        record_inference(tmp_path / str(dtype), dtype=dtype)[1].double() for dtype in (torch.float32, torch.bfloat16)
    )
    completed = run_cli(
        "compare",
        runs_directory / "good",
        runs_directory / "half",
        "--csv",
        tmp_path / "t.csv",
        "--parquet",
        tmp_path / "t",
        "--table",
    )
    assert "sqnr_db" in completed.stdout.splitlines()[0]
    table = pyarrow.parquet.read_table(tmp_path / "t")
    last_row, absolute_errors = table.to_pylist()[-1], (suspect_output - reference_output).abs()
    assert (last_row["type"], last_row["module"], last_row["method"]) == ("aten.addmm", "3", "exact")
    assert last_row["max_abs"] == absolute_errors.max()
    assert last_row["rel_l2"] == pytest.approx(absolute_errors.norm() / reference_output.norm())
    assert last_row["sqnr_db"] == pytest.approx(20 * np.log10(float(reference_output.norm() / absolute_errors.norm())))
    assert tuple(last_row["worst"]) == np.unravel_index(int(absolute_errors.argmax()), absolute_errors.shape)
    with (tmp_path / "t.csv").open() as file:
        assert [float(row["rel_l2"]) for row in csv.DictReader(file)] == table["rel_l2"].to_pylist()
    estimate = opscope.compare(runs_directory / "again", runs_directory / "half").table().to_pylist()[-1]
    assert (estimate["method"], estimate["max_abs"]) == ("sketch", None)
    assert estimate["rel_l2"] == pytest.approx(last_row["rel_l2"], rel=0.3)


def test_csv_escapes_module_names_that_look_like_formulas(out, tmp_path):
    net = nn.Sequential()
    net.add_module("=1+1", nn.Linear(4, 2))
    record_inference(out, net)
    run_cli("compare", out, out, "--csv", tmp_path / "t.csv")
    with (tmp_path / "t.csv").open() as file:
        assert {row["module"] for row in csv.DictReader(file)} == {"", "'=1+1"}


@pytest.mark.parametrize("reference", ["good", "again"])
def test_tolerances_replace_the_error_budgets(runs_directory, reference):
    assert (
        opscope.compare(runs_directory / reference, runs_directory / "bad", rtol=0.06, atol=0.06).verdict == "rounding"
    )
    assert opscope.compare(runs_directory / reference, runs_directory / "bad", rtol=0.01).culprit.type == "aten.tanh"
    assert opscope.compare(runs_directory / reference, runs_directory / "half", rtol=0).culprit.type in (
        "parameter",
        "input",
    )
    with pytest.raises(opscope.UsageError, match="rtol must be a finite number >= 0, got -1"):
        opscope.compare(runs_directory / reference, runs_directory / "bad", rtol=-1)


def test_assert_runs_agree_fails_with_the_verdict(runs_directory):
    assert opscope.assert_runs_agree(runs_directory / "good", runs_directory / "half").verdict == "rounding"
    with pytest.raises(AssertionError, match=r"(?s)diverge at aten.tanh.*module 2\.1"):
        opscope.assert_runs_agree(runs_directory / "good", runs_directory / "bad")
    with pytest.raises(AssertionError, match=r"diverge at parameter 0\.bias"):
        opscope.assert_runs_agree(runs_directory / "good", runs_directory / "half", exact=True)


def test_unrelated_and_empty_runs_are_an_error(runs_directory, out):
    net = nn.Sequential(nn.Conv1d(4, 3, 2), nn.BatchNorm1d(3), nn.Sigmoid(), nn.AvgPool1d(2))
    with record_strictly(out):
        net(torch.randn(2, 4, 9))
    completed = run_cli("compare", runs_directory / "good", out)
    assert (completed.returncode, completed.stdout) == (2, "")
    assert "too little in common" in completed.stderr
    with opscope.record(out, overwrite=True):
        pass
    with pytest.raises(opscope.RunError, match="nothing to examine"):
        opscope.compare(runs_directory / "good", out)


def test_corrupted_tensor_data_raises_instead_of_diverging(runs_directory, out):
    record_inference(out, dtype=torch.bfloat16, tensors=True)
    run = opscope.open_run(out)
    scan, file = run.find_stored_scan(run.op(run.ops["id"][-1].as_py()).outputs[0])
    with file.open("r+b") as stream:
        stream.seek(scan["position"])
        stream.write(b"\x00\x42" * 8)
    with pytest.raises(opscope.RunError, match="damaged"):
        opscope.compare(runs_directory / "good", out)


def test_steps_present_in_only_one_run_are_noted(tmp_path):
    for name, steps, options in (
        ("short", 2, {}),
        ("long", 4, {}),
        ("late", 4, {"steps": "1-"}),
        ("part", 2, {"module": "^2"}),
    ):
        net = build_small_net()
        with record_strictly(tmp_path / name, **options):
            train_steps(net, steps)
    result = opscope.compare(tmp_path / "short", tmp_path / "long")
    assert (result.verdict, result.coverage.steps) == ("identical", [0, 1])
    assert result.coverage.compared < 0.6 * result.coverage.total
    assert "Only the suspect has 2 steps from 2 to 3." in result.notes
    for pair in (("long", "late"), ("late", "long"), ("short", "part"), ("part", "short")):
        assert opscope.compare(*(tmp_path / name for name in pair)).verdict == "identical"


def test_two_faults_are_reported_and_their_consumers_are_not(runs_directory, out):
    net = build_small_net()
    net[3].weight.data[0, 0] += 0.5
    with inject_kernel_fault("tanh", lambda y: y.mul_(1.05)):
        record_inference(out, net)
    result = opscope.compare(runs_directory / "good", out)
    assert [(finding.cause, finding.op.module) for finding in result.culprits] == [("kernel", "2.1"), ("weight", "3")]


def test_a_rerun_finds_a_small_fault_downstream_of_a_large_one(runs_directory, out):
    net = build_small_net()
    net[0].weight.data += 0.3
    with inject_kernel_fault("tanh", lambda y: y.mul_(1.001)):
        record_inference(out, net, tensors=True)
    assert [finding.op.module for finding in opscope.compare(runs_directory / "good", out, rerun=True).culprits] == [
        "0",
        "2.1",
    ]


@pytest.mark.parametrize("tensors", [False, True])
def test_rounding_error_that_accumulates_over_steps_is_not_a_fault(tmp_path, tensors):
    for dtype in (torch.float32, torch.bfloat16):
        net, data = build_small_net().to(dtype), torch.randn(60, 16, 4).to(dtype)
        optimizer = torch.optim.Adam(net.parameters(), lr=0.03)
        with record_strictly(tmp_path / str(dtype), tensors=tensors):
            for x in data:
                optimizer.zero_grad()
                nn.functional.mse_loss(net(x), x[:, :2].sin()).backward()
                optimizer.step()
    result = opscope.compare(tmp_path / "torch.float32", tmp_path / "torch.bfloat16")
    assert result.culprit is None and result.last_verified_step > 10, result
    assert result.profile(4)[-1] > 0.1


SCRIPT = """
import sys, torch
from torch import nn
net = nn.Sequential(nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 2))  # Not seeded, and then overwritten.
torch.manual_seed(0)
net.load_state_dict({name: torch.randn(value.shape) for name, value in net.state_dict().items()})
x = torch.randn(8, 6)
if "nudge" in sys.argv:
    net[2].weight.data[1, 3] += 0.01
if "half" in sys.argv:
    net, x = net.bfloat16(), x.bfloat16()
print(net(x).sum().item())
"""


def test_weights_are_compared_by_value_and_not_by_initialization(tmp_path):
    for variant in ("first", "second", "nudge", "half"):
        assert run_cli("record", "-o", tmp_path / variant, write_script(tmp_path, SCRIPT), variant).returncode == 0
    results = {
        variant: opscope.compare(tmp_path / "first", tmp_path / variant) for variant in ("second", "nudge", "half")
    }
    assert [result.verdict for result in results.values()] == ["identical", "diverged", "rounding"]
    assert (results["nudge"].culprit.type, results["nudge"].culprit.name) == ("parameter", "2.weight")


class Branches(nn.Module):
    def __init__(self, names):
        super().__init__()
        for name in names:
            self.add_module(name, nn.Linear(4, 4))

    def forward(self, x):
        return sum(branch(x) for branch in self.children())


@pytest.mark.parametrize(
    ("name", "text"),
    [("m.toml", '\ufeff[Modules]\r\na = "y"\r\n\r\nb = "x"\r\n'), ("m.JSON", '{"modules": {"a": "y", "b": "x"}}')],
)
def test_a_mapping_overrides_the_pairing(tmp_path, name, text):
    for directory, names in (("one", "ab"), ("two", "xy")):
        torch.manual_seed(0)
        record_inference(tmp_path / directory, Branches(names))
    pair, mapping = (tmp_path / "one", tmp_path / "two"), tmp_path / name
    mapping.write_bytes(text.encode())
    for mapping_arguments, expected_counterparts in (
        ([], {"x": "a", "y": "b"}),
        (["--mapping", mapping], {"x": "b", "y": "a"}),
    ):
        table = json.loads(run_cli("compare", *pair, *mapping_arguments, "--json", "--table").stdout)["table"]
        products = [row for row in reversed(table) if row["type"] == "aten.addmm"]
        assert {
            row["module"]: opscope.open_run(pair[0]).op(row["reference_op"]).module for row in products
        } == expected_counterparts
    with pytest.raises(opscope.UsageError, match="'aa', which is not in the reference"):
        opscope.compare(*pair, mapping={"modules": {"aa": "x"}})


def test_a_mapping_can_pair_operators_and_ignore_a_culprit(runs_directory):
    result = opscope.compare(runs_directory / "good", runs_directory / "bad", mapping={"ignore": ["aten.tanh"]})
    assert (result.verdict, result.notes) == ("rounding", ["The mapping had 1 difference ignored."])
    ids = {row["type"]: row["id"] for row in opscope.open_run(runs_directory / "good").ops.to_pylist()}
    forced = opscope.compare(
        runs_directory / "good", runs_directory / "again", mapping={"operators": {ids["aten.relu"]: ids["aten.tanh"]}}
    )
    table = forced.table().to_pylist()
    assert ids["aten.relu"] in [row["reference_op"] for row in table if row["type"] == "aten.tanh"]


JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=4),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=3), inner),
)


@given(st.dictionaries(st.sampled_from(["modules", "operators", "ignore", "other"]), JSON_VALUES))
def test_any_mapping_is_parsed_or_rejected(content):
    try:
        mapping = read_user_mapping_config(content)
    except opscope.UsageError as error:
        assert "mapping" in str(error)
    else:
        assert all(mapping.has_module_mapping_for_path(path) for path in mapping.modules if path)


def test_equal_hashes_are_identical_despite_different_sketch_norms(tmp_path):
    for name in "ab":
        with record_strictly(tmp_path / name):
            train_steps(build_small_net(), 1)
    stream = tmp_path / "b/streams/rank-0"
    tables = {name: segment_files.read_table(stream, 0, name) for name in schema.TABLE_SCHEMAS}
    scans = tables["scans"]
    perturbed_norms = [scans["sketch_norm"].to_numpy() * (1 + 1e-9)]
    tables["scans"] = scans.set_column(scans.column_names.index("sketch_norm"), "sketch_norm", perturbed_norms)
    segment_files.write_tables(stream, 0, tables)
    assert opscope.compare(tmp_path / "a", tmp_path / "b").verdict == "identical"
