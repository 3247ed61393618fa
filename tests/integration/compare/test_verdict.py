"""Tests that `compare` returns a passing verdict only for results that it has verified."""

import contextlib
import runpy
import sys
import tempfile

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from support.run_helpers import (
    CASES_DIRECTORY,
    build_small_net,
    inject_kernel_fault,
    parse_strict_json,
    record_strictly,
    run_cli,
    train_steps,
)
from torch import nn

import opscope

PASSING_VERDICTS = ("identical", "rounding")


@pytest.fixture
def record_sides(tmp_path, monkeypatch):
    """Return a function that records the given sides of a script in tests/data/cases/pairs."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def record_case(case_name, *sides, **options):
        path = CASES_DIRECTORY / "pairs" / f"{case_name}.py"
        for side in sides:
            monkeypatch.setattr(sys, "argv", [str(path), side])
            with opscope.record(tmp_path / side, **options):
                runpy.run_path(str(path), run_name="__main__")
        return [tmp_path / side for side in sides]

    return record_case


def is_marked(op):
    return op.source.endswith("# origin")


@pytest.mark.parametrize("case_name", ["port_split_order", "accumulation_mean_of_means", "generate_cache_position"])
def test_verified_results_pass_regardless_of_graph_structure(record_sides, case_name):
    assert opscope.compare(*record_sides(case_name, "reference", "healthy")).verdict in PASSING_VERDICTS


def test_a_permuted_weight_is_the_culprit(record_sides):
    result = opscope.compare(*record_sides("permuted_weight", "reference", "faulty"))
    assert (result.culprit.name, "aten.copy_" in result.reason) == ("2.weight", True)


def test_a_missed_gradient_sum_is_the_first_value_that_differs(record_sides):
    result = opscope.compare(*record_sides("tensor_parallel_qk_norm_gradient", "reference", "faulty", tensors=True))
    assert (result.culprit.phase, is_marked(result.culprit)) == ("backward", True)
    assert "The last value that agrees is" in result.reason


def test_outputs_without_a_counterpart_are_inconclusive(record_sides):
    runs = record_sides("micro_batch_norm", "reference", "faulty")
    completed = run_cli("compare", *runs, "--json")
    report = parse_strict_json(completed.stdout)
    assert (completed.returncode, report["verdict"], report["culprit"]) == (2, "inconclusive", None)
    assert "[8, 4]" in report["gaps"][0]["description"]
    with pytest.raises(AssertionError, match=r"(?s)inconclusive.*Next steps"):
        opscope.assert_runs_agree(*runs)


@pytest.mark.parametrize("norm", [nn.LayerNorm(8), nn.BatchNorm1d(8, track_running_stats=False)], ids=repr)
def test_manual_steps_decide_between_a_batch_and_its_parts(tmp_path, norm):
    model, inputs = nn.Sequential(nn.Linear(4, 8), norm, nn.Linear(8, 4)), torch.randn(8, 4)
    for part_count in (1, 2):
        with record_strictly(tmp_path / str(part_count), manual_steps=True, tensors=True), torch.no_grad():
            torch.cat([model(part) for part in inputs.chunk(part_count)]).tolist()
    verdict = opscope.compare(tmp_path / "1", tmp_path / "2").verdict
    assert verdict in (PASSING_VERDICTS if isinstance(norm, nn.LayerNorm) else ["diverged"])


def test_exact_reports_the_first_operator_whose_bits_differ(record_sides):
    runs = record_sides("summation_order", "reference", "faulty")
    assert opscope.assert_runs_agree(*runs).verdict == "rounding"
    completed = run_cli("compare", *runs, "--exact", "--json")
    culprit = parse_strict_json(completed.stdout)["culprit"]
    assert (completed.returncode, culprit["type"], culprit["source"].endswith("# origin")) == (1, "aten.add", True)
    with pytest.raises(AssertionError, match=r"(?s)diverge at aten.add.*first operator whose bits differ"):
        opscope.assert_runs_agree(*runs, exact=True)
    assert opscope.assert_runs_agree(runs[0], runs[0], exact=True).verdict == "identical"
    with pytest.raises(opscope.UsageError, match="cannot be combined with rtol"):
        opscope.compare(*runs, exact=True, rtol=0.1)


@pytest.mark.parametrize("tensors", [False, True])
def test_a_finfo_min_mask_of_each_dtype_is_rounding(record_sides, tensors):
    runs = record_sides("finfo_min_mask_float16", "reference", "healthy", tensors=tensors)
    assert opscope.compare(*runs).verdict == opscope.compare(*runs[::-1]).verdict == "rounding"


def record_drifting_training(output_directory, uses_bfloat16, step_count=8, fault=(None, 1.0), is_in_loss=False):
    """From the step `fault[0]` on, the softplus kernel multiplies its result by `fault[1]`."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
    optimizer, factor = torch.optim.Adam(model.parameters(), lr=0.01), 1.0
    with inject_kernel_fault("softplus", lambda result: result.mul_(factor)), record_strictly(output_directory):
        for step in range(step_count):
            factor = fault[1] if step == fault[0] else factor
            inputs = torch.randn(32, 16)
            with torch.autocast("cpu", enabled=uses_bfloat16):
                outputs = model(inputs)
            scores = F.softplus(outputs.float())
            optimizer.zero_grad()
            ((scores if is_in_loss else outputs.float()) - inputs[:, :1].sin()).square().mean().backward()
            optimizer.step()
            scores.mean().item()
    return output_directory


@pytest.mark.parametrize("is_in_loss", [False, True])
@pytest.mark.parametrize("fault", [(1, 1000.0), (4, -1.0), (50, 1000.0), (50, 0.001)], ids=str)
def test_a_large_fault_is_detected_after_the_runs_have_drifted(tmp_path, fault, is_in_loss):
    options = {"step_count": fault[0] + 2, "is_in_loss": is_in_loss}
    reference = record_drifting_training(tmp_path / "reference", False, **options)
    culprit = opscope.compare(
        reference, record_drifting_training(tmp_path / "suspect", True, fault=fault, **options)
    ).culprit
    assert (culprit.type, culprit.step) == ("aten.softplus", fault[0])


def test_drift_is_inconclusive_and_the_suggested_steps_decide(tmp_path):
    runs = [record_drifting_training(tmp_path / str(flag), flag, step_count=120) for flag in (False, True)]
    result = opscope.compare(*runs)
    assert (result.verdict, result.culprit) == ("inconclusive", None)
    assert result.coverage.unverified > 0
    assert result.coverage.compared + result.coverage.unverified <= result.coverage.total
    selection = f"0-{result.last_verified_step}"
    assert result.gaps[0].remedy.endswith(f"--steps {selection}")
    assert run_cli("compare", *runs, "--steps", selection).returncode == 0
    assert opscope.compare(*runs, steps=f"0-{result.last_verified_step + 1}").verdict == "inconclusive"


def record_training(output_directory, step_count=30, crash_step=None, fault_step=None, updates=True, **options):
    torch.manual_seed(0)
    model = nn.Linear(16, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with contextlib.suppress(RuntimeError), opscope.record(output_directory, **options):
        for step in range(step_count):
            outputs = model(torch.randn(8, 16))
            if step == crash_step:
                raise RuntimeError("simulated crash")
            optimizer.zero_grad()
            (outputs * (3 if step == fault_step else 1)).square().mean().backward()
            if updates:
                optimizer.step()
        model.weight.norm().item()
    return output_directory


@pytest.mark.parametrize(
    ("options", "expected_reason"),
    [({"max_size": "100kB"}, "size limit"), ({"crash_step": 5}, "failed in step 5")],
    ids=["capped", "crashed"],
)
def test_an_incomplete_run_passes_only_for_the_steps_that_it_finished(tmp_path, options, expected_reason):
    runs = record_training(tmp_path / "complete"), record_training(tmp_path / "incomplete", **options)
    for pair in (runs, runs[::-1], (runs[1], runs[1])):
        result = opscope.compare(*pair)
        assert (result.verdict, expected_reason in result.reason) == ("inconclusive", True)
    with pytest.raises(AssertionError, match=expected_reason):
        opscope.assert_runs_agree(*runs, exact=True)
    assert opscope.compare(*runs, steps="0-4").verdict == "identical"
    assert opscope.compare(*runs, steps="2-").verdict == "inconclusive"


def test_a_missing_update_is_inconclusive_and_a_shorter_loop_is_a_note(tmp_path):
    reference = record_training(tmp_path / "reference", step_count=1)
    assert opscope.compare(reference, record_training(tmp_path / "idle", 1, updates=False)).verdict == "inconclusive"
    result = opscope.compare(reference, record_training(tmp_path / "longer", step_count=3))
    assert (result.verdict, result.notes[0]) == ("identical", "Only the suspect has 2 steps from 2 to 3.")
    verdicts = [opscope.compare(reference, tmp_path / "longer", steps=steps).verdict for steps in ("0-", "0-2")]
    assert verdicts == ["identical", "inconclusive"]


def test_the_steps_option_limits_the_comparison(tmp_path):
    runs = record_training(tmp_path / "reference", 6), record_training(tmp_path / "suspect", 6, fault_step=3)
    result = opscope.compare(*runs, steps=range(1, 3))
    assert (result.verdict, result.coverage.steps) == ("identical", [1, 2])
    assert set(result.table()["step"].to_pylist()) == {1, 2}
    assert opscope.compare(*runs, steps=3).culprit.step == 3
    assert opscope.compare(*runs, steps="5").verdict in ("diverged", "inconclusive")
    for selection, message in (("9-", "selects no step"), ("3-1", "ends before it starts")):
        with pytest.raises(opscope.UsageError, match=message):
            opscope.compare(*runs, steps=selection)


@pytest.mark.parametrize(
    ("reference_program", "suspect_program", "passes"),
    [
        (lambda net, x: net(x).softmax(-1).tolist(), lambda net, x: net(x).tolist(), False),
        (lambda net, x: net(x).softmax(-1), lambda net, x: net(x), False),
        (lambda net, x: net[2](net[0](x)).sum().item(), lambda net, x: net[0](x).sum().item(), False),
        (lambda net, x: net(x).sum().item(), lambda net, x: net(x), True),
    ],
    ids=["read", "unread", "second_model", "extra_logging"],
)
def test_work_after_the_last_shared_step_needs_a_counterpart(tmp_path, reference_program, suspect_program, passes):
    runs = tmp_path / "reference", tmp_path / "suspect"
    for run, program in zip(runs, (reference_program, suspect_program), strict=True):
        net, inputs = build_small_net(), torch.randn(6, 4)
        with record_strictly(run), torch.no_grad():
            program(net, inputs)
    assert [opscope.compare(*pair).verdict in PASSING_VERDICTS for pair in (runs, runs[::-1])] == [passes, passes]


def test_time_major_and_batch_major_layouts_pass(tmp_path):
    def record_layout(output_directory, is_time_major, **options):
        torch.manual_seed(0)
        model, inputs = nn.GRU(8, 8, batch_first=not is_time_major), torch.randn(4, 6, 8)
        with record_strictly(output_directory, overwrite=True, **options), torch.no_grad():
            outputs = model(inputs.transpose(0, 1).contiguous() if is_time_major else inputs)[0]
            outputs.mean(0 if is_time_major else 1).tolist()
        return output_directory

    result = opscope.compare(record_layout(tmp_path / "a", False), record_layout(tmp_path / "b", True))
    assert result.verdict in PASSING_VERDICTS
    runs = record_layout(tmp_path / "a", False, tensors=True), record_layout(tmp_path / "b", True, tensors=True)
    assert opscope.compare(*runs).verdict in PASSING_VERDICTS


def test_unobserved_work_is_inconclusive(tmp_path):
    for name in ("reference", "suspect"):
        with opscope.record(tmp_path / name) as recording:
            train_steps(build_small_net(), 1)
            recording.start().add_unobserved_work_note("A kernel was not observed.")
    result = opscope.compare(tmp_path / "reference", tmp_path / "suspect", steps=0)
    assert (result.verdict, result.reason) == ("inconclusive", "In the reference: A kernel was not observed.")


def test_a_float16_result_with_nan_diverges_whatever_its_zeros(tmp_path):
    for dtype in (torch.float32, torch.float16):
        torch.manual_seed(0)
        scores, mask = torch.zeros(6, 8, dtype=dtype), torch.full((6, 8), -1e10).tril(3)
        with record_strictly(tmp_path / str(dtype)):
            scores += mask
            (scores.float().softmax(-1).to(dtype) @ torch.randn(8, 4).to(dtype)).sum().item()
    assert opscope.compare(tmp_path / "torch.float32", tmp_path / "torch.float16").verdict == "diverged"


def test_overwritten_uninitialized_memory_is_ignored(tmp_path):
    inputs, order = torch.randn(40, 32), torch.randperm(40)
    for dtype in (torch.float32, torch.float16):
        values = inputs.to(dtype)
        with record_strictly(tmp_path / str(dtype)):
            torch.empty_like(values).index_copy_(0, order, values.tanh()).tolist()
    assert opscope.compare(tmp_path / "torch.float32", tmp_path / "torch.float16").verdict == "rounding"


RMS_NORM = """
<ir_version: 10, opset_import: ["" : 17]>
rms_norm (float[4, 64] x) => (float[4, 64] y) <float two = {2}> {
    [narrow] narrowed = Cast<to = TYPE>(x)
    [exponent] power = Cast<to = TYPE>(two)
    [square] squared = Pow(narrowed, power)
    [mean] variance = ReduceMean<axes = [-1]>(squared)
    [root] root = Sqrt(variance)
    [normalize] normalized = Div(narrowed, root)
    [widen] y = Cast<to = 1>(normalized)
}
"""


def test_a_float16_overflow_absorbed_by_a_division_is_the_culprit(tmp_path):
    inputs = np.random.default_rng(0).standard_normal((4, 64), dtype=np.float32) * 10
    inputs[1, 7] = 500
    for element_type in (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16):
        path = tmp_path / f"{element_type}.onnx"
        onnx.save(onnx.parser.parse_model(RMS_NORM.replace("TYPE", str(element_type))), path)
        opscope.record_model(path, out=path.with_suffix(""), on="reference", inputs={"x": inputs})
    culprit = opscope.compare(tmp_path / "1", tmp_path / "10").culprits[0]
    assert (culprit.op.name, culprit.cause) == ("square", "overflow")


class TwoHeads(nn.Module):
    def __init__(self, finish):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.finish = nn.Linear(16, 12), nn.Linear(16, 12), finish

    def forward(self, inputs):
        return self.finish(self.first(inputs), self.second(inputs))


def record_export(directory, exported_finish, postprocess=None):
    """Record a model whose first output is a sigmoid, and a script that runs an export with `exported_finish`."""
    model, inputs = TwoHeads(lambda first, second: (first.sigmoid(), second)), torch.randn(3, 16)
    torch.onnx.export(TwoHeads(exported_finish), (inputs,), directory / "model.onnx", input_names=["x"], dynamo=False)
    feeds = {"x": inputs.numpy()}
    with record_strictly(directory / "reference"), torch.no_grad():
        outputs = model(inputs)[0]
        (postprocess(outputs) if postprocess else outputs).tolist()
    with record_strictly(directory / "suspect"):
        onnxruntime.InferenceSession(directory / "model.onnx").run(None, feeds)
    return directory / "reference", directory / "suspect"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("exported_finish", "postprocess", "expected_verdicts"),
    [
        (lambda first, second: (first.sigmoid(), second), None, PASSING_VERDICTS),
        (lambda first, second: (first, second), None, ["diverged"]),
        (lambda first, second: (second, first.sigmoid()), None, ["diverged"]),
        (lambda first, second: (first.sigmoid(), second), lambda outputs: outputs.mean(1), ["inconclusive"]),
    ],
    ids=["healthy", "dropped_last_operator", "swapped_outputs", "unobserved_postprocessing"],
)
def test_an_export_must_give_the_output_of_its_model(tmp_path, exported_finish, postprocess, expected_verdicts):
    runs = record_export(tmp_path, exported_finish, postprocess)
    assert all(opscope.compare(*pair).verdict in expected_verdicts for pair in (runs, runs[::-1]))


@pytest.mark.parametrize("sign", [1, -1])
def test_a_moving_average_is_a_result_in_every_step(tmp_path, sign):
    for is_suspect in (False, True):
        net = build_small_net()
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        averages = [parameter.detach().clone() for parameter in net.parameters()]
        with record_strictly(tmp_path / str(is_suspect)):
            for _ in range(5):
                train_steps(net, 1, optimizer)
                for average, parameter in zip(averages, net.parameters(), strict=True):
                    weight = parameter.detach()
                    average.add_((weight - average) * 0.1 * sign) if is_suspect else average.lerp_(weight, 0.1)
    assert (opscope.compare(tmp_path / "False", tmp_path / "True", steps="0-3").verdict in PASSING_VERDICTS) == (
        sign > 0
    )


def test_the_loss_of_a_micro_batch_is_not_that_of_the_batch(tmp_path):
    class Regressor(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs).square().mean()

    for part_count in (1, 2):
        torch.manual_seed(0)
        model, inputs = Regressor(4, 4), torch.randn(8, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with record_strictly(tmp_path / str(part_count)):
            for part in inputs.chunk(part_count):
                (model(part) / part_count).backward()
            optimizer.step()
    assert opscope.compare(tmp_path / "1", tmp_path / "2").verdict == "rounding"
