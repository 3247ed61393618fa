"""Without a finding, `nan`, `check` and `watch` are inconclusive if part of the program was not examined."""

import contextlib
import json
import signal

import pytest
import torch
from support.run_helpers import (
    build_small_net,
    inject_kernel_fault,
    record_strictly,
    run_cli,
    train_steps,
    write_script,
)
from torch import nn
from typer.testing import CliRunner

import opscope
from opscope.cli.main import app

pytestmark = pytest.mark.filterwarnings("ignore")


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.stdout


def assert_inconclusive(run_path, command_name, *rules, description, remedy):
    exit_status, report = run_command(command_name, run_path, *rules)
    assert exit_status == 2
    assert report.startswith("Inconclusive: part of the program was not")
    assert description in " ".join(report.split())
    assert remedy in " ".join(report.split())
    exit_status, output = run_command(command_name, run_path, *rules, "--json")
    result = json.loads(output)
    assert (exit_status, result["verdict"]) == (2, "inconclusive")
    assert any(description in gap["description"] and remedy in gap["remedy"] for gap in result["gaps"])


def assert_all_inconclusive(run_path, description, remedy):
    for command_name, *rules in (["nan"], ["check"], ["watch", "nan"]):
        assert_inconclusive(run_path, command_name, *rules, description=description, remedy=remedy)


def test_a_capped_run_is_inconclusive(out):
    with opscope.record(out, check=True, max_size="100kB"):
        train_steps(build_small_net(), 20, nan_step=19)
    assert_all_inconclusive(out, "size limit", "--max-size")


def test_a_crashed_run_is_inconclusive(out, tmp_path):
    with contextlib.suppress(RuntimeError), opscope.record(out, check=True):
        train_steps(build_small_net(), 2)
        raise RuntimeError("simulated crash")
    assert_all_inconclusive(out, "failed in step", "opscope record")
    opscope.write_html(opscope.find_nan(out), tmp_path / "report.html")
    assert '"is_inconclusive":true' in (tmp_path / "report.html").read_text().replace(" ", "")


def test_a_live_run_is_inconclusive_until_it_ends(out):
    with opscope.record(out, check=True):
        train_steps(build_small_net(), 2)
        verdicts = opscope.find_nan(out).verdict, opscope.watch(out, "nan").verdict
    assert verdicts == ("inconclusive", "inconclusive")
    assert [run_command(*command)[0] for command in (["nan", out], ["check", out], ["watch", out, "nan"])] == [0, 0, 0]


def test_a_killed_run_is_inconclusive(out, tmp_path):
    source = f"""
        import os, time, torch
        (torch.ones(4) * 2).sum().item()
        time.sleep(1.5)  # The recorder flushes every 0.4 seconds.
        os.kill(os.getpid(), {signal.SIGKILL:d})
    """
    assert run_cli("record", "-o", out, "--check", write_script(tmp_path, source)).returncode == -signal.SIGKILL
    assert_all_inconclusive(out, "killed", "program.py")


def test_a_finding_takes_precedence_over_a_gap(out):
    with inject_kernel_fault("tanh", lambda y: y.mul_(1.05)), opscope.record(out, check=True, max_size="100kB"):
        train_steps(build_small_net(), 20, nan_step=1)
    for result in (opscope.find_nan(out), opscope.check(out), opscope.watch(out, "nan")):
        assert (result.verdict, len(result.gaps)) == ("found", 1)
    assert run_command("nan", out)[0] == 1


@pytest.mark.parametrize("options", [{"steps": "1"}, {"last": 1}, {"module": "^2"}, {"every": 2}, {"type": "mm"}])
def test_a_filter_is_not_a_gap(out, options):
    network = build_small_net()
    with record_strictly(out, check=True, **options):
        train_steps(network, 3)
    assert (opscope.find_nan(out).verdict, opscope.check(out).verdict) == ("clean", "clean")


def test_a_compiled_region_with_integer_results_is_inconclusive(out, tmp_path):
    source = """
        import torch
        predict_labels = torch.compile(lambda x: (x - 9).log().argmax(-1), backend="eager")
        print(predict_labels(torch.randn(2, 4)).tolist())
    """
    path = write_script(tmp_path, source)
    with record_strictly(out, watch="harmful_nan"):
        exec(compile(path.read_text(), path, "exec"), {})
    for command_name, *rules in (["nan"], ["watch", "harmful_nan"], ["watch"]):
        assert_inconclusive(out, command_name, *rules, description="compiled.graph (1)", remedy="TORCHDYNAMO_DISABLE=1")
    run_cli("record", "-o", tmp_path / "uncompiled", path, env={"TORCHDYNAMO_DISABLE": "1"}, check=True)
    assert opscope.find_nan(tmp_path / "uncompiled").origin.type == "aten.log"


def test_a_compiled_region_that_absorbs_an_overflow_is_inconclusive(out):
    normalize = torch.compile(lambda x, squares: x * squares.mean(-1, keepdim=True).rsqrt(), backend="eager")
    x = torch.full((2, 4), 300.0).half()
    with record_strictly(out):
        assert not normalize(x, x.square()).any()
    assert_inconclusive(out, "nan", description="compiled.graph (1)", remedy="TORCHDYNAMO_DISABLE=1")


def test_compiled_training_passes_nan_at_its_boundaries_and_is_not_checked(out):
    network = nn.Sequential(build_small_net(), nn.BatchNorm1d(2))
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
    with record_strictly(out, check=True):
        train_steps(torch.compile(lambda x: network(x), backend="aot_eager"), 2, optimizer)
    exit_status, report = run_command("nan", out)
    assert exit_status == 0
    assert "2 compiled regions or opaque kernels were examined only at the boundary" in report.splitlines()[0]
    assert_inconclusive(out, "check", description="compiled.graph (2)", remedy="--on eager --on inductor")


def test_an_unreadable_tensor_is_a_gap(out):
    class Wrapper(torch.Tensor):
        @staticmethod
        def __new__(cls, inner):
            wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
            wrapper.inner = inner
            return wrapper

        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            return cls(op(args[0].inner, *args[1:]))

    with record_strictly(out):
        result = Wrapper(-torch.ones(3)).log()
    assert result.inner.isnan().all()
    assert_inconclusive(out, "nan", description="not read: a Wrapper", remedy="plain tensors")


@torch.library.custom_op("opscope_tests::double", mutates_args=())
def double_tensor(x: torch.Tensor) -> torch.Tensor:
    return x * -7


@pytest.mark.parametrize("mode", ["check", "tensors"])
def test_a_custom_operator_is_not_passed_by_check(out, mode):
    with record_strictly(out, **{mode: True}):
        double_tensor(torch.randn(8)).sum().item()
    assert_inconclusive(out, "check", description="opscope_tests.double (1)", remedy="opscope compare")


@pytest.mark.parametrize("mode", ["check", "tensors"])
def test_samplers_and_operators_without_data_are_not_gaps(out, mode):
    with record_strictly(out, **{mode: True}):
        network = nn.Sequential(nn.Embedding(9, 8), nn.Dropout(), nn.TransformerEncoderLayer(8, 2, 8))
        network(torch.arange(6).view(2, 3)).square().mean().backward()
        (torch.hann_window(8) + torch.randperm(8)).multinomial(2)
        torch.zeros(2, device="meta") + 1
        torch._assert_async(torch.tensor(True))
    result = opscope.check(out)
    assert (result.verdict, "aten.bernoulli_" in result.unchecked) == ("clean", True)
