"""Tests that `opscope nan` reports the marked line of each faulty script, and no origin for a healthy one."""

import runpy

import pytest
import torch
from support.run_helpers import CASES_DIRECTORY, build_small_net, get_current_line, record_strictly, train_steps

import opscope
from opscope.formats.exporter.post_recording_export_config import resolve_options_without_export
from opscope.session.api import Recording

pytestmark = pytest.mark.filterwarnings("ignore")


def run_case(path, out, **options):
    """Record the script at `path` in this process, as `opscope record` would. Return its NaN result and its
    exception.
    """
    recording, failure = Recording(resolve_options_without_export({"out": out, **options}), path).__enter__(), None
    try:
        runpy.run_path(str(path), run_name="__main__")
    except (SystemExit, Exception) as error:
        failure = error
    finally:
        recording.close(failed=failure is not None)
        torch.use_deterministic_algorithms(False)
    assert not [note for note in opscope.open_run(out).notes if "unrecorded" in note]
    return opscope.find_nan(out), failure


def find_marked_line(path):
    (line,) = (
        line_number for line_number, text in enumerate(path.read_text().splitlines(), 1) if text.endswith("# origin")
    )
    return line


@pytest.mark.parametrize("path", sorted(CASES_DIRECTORY.glob("nan/*.py")), ids=lambda path: path.stem)
def test_a_faulty_script_reports_its_marked_line(path, out):
    origin = run_case(path, out, watch="harmful_nan")[0].origin
    assert origin and (origin.file, origin.line) == (str(path), find_marked_line(path))
    (hit,) = (hit for hit in opscope.open_run(out).hits if hit.rule == "harmful_nan")
    assert (hit.file, hit.line, hit.op) == (origin.file, origin.line, origin.id)
    if origin.kind != "load":  # A non-finite value in loaded data has no operator to replay.
        replay_result = opscope.replay(out, origin)
        assert (replay_result.verdict, replay_result.made_inputs) == ("identical", [])


@pytest.mark.parametrize("path", sorted(CASES_DIRECTORY.glob("healthy/*.py")), ids=lambda path: path.stem)
def test_a_healthy_script_is_clean(path, out):
    result, failure = run_case(path, out, watch="harmful_nan")
    assert (result.verdict, failure, opscope.open_run(out).hits) == ("clean", None, [])


@pytest.mark.parametrize(
    ("case", "cause", "harm"),
    [
        ("adam_eps_fp16", "0/0", "parameter 0.weight"),
        ("entropy_log_zero", "The logarithm of 0", "loss"),
        ("ctc_target_too_long", "No alignment", "It reached the"),
        ("checkpoint_eigh_gradient", "eigenvalues", "parameter"),
        ("scheduler_nan_rate", "`alpha` was already NaN", "parameter"),
        ("attention_masked_row", "fully masked row", "parameter embed"),
        ("batchnorm_stats_poisoned", "Overflow of float16", "buffer norm.running_mean"),
        ("focal_pow_gradient", "derivative of pow is infinite or undefined at 0", "parameter"),
        ("where_unselected_sqrt", "square root of a negative number", "parameter"),
    ],
)
def test_cause_and_harm(case, cause, harm, out):
    result, _ = run_case(CASES_DIRECTORY / "nan" / f"{case}.py", out)
    assert cause in result.cause
    assert harm in result.harm


@pytest.mark.parametrize("options", [{"steps": "1-"}, {"last": 1}, {"module": "^[23]"}, {"phase": "backward"}])
def test_filters_cause_no_false_positive(out, options):
    for name in ("causal_mask", "empty_buffer", "gradscaler_skip"):
        result, _ = run_case(CASES_DIRECTORY / "healthy" / f"{name}.py", out / name, **options)
        assert (result.origin, result.hidden) == (None, False), name


@pytest.mark.parametrize("options", [{"steps": "4-"}, {"steps": "0-1"}, {"last": 2}, {"module": "^2"}, {"every": 3}])
def test_a_filter_that_excluded_the_origin_is_reported(out, options):
    net = build_small_net()
    with record_strictly(out, **options):
        train_steps(net, 6, nan_step=2)
    result = opscope.find_nan(out)
    assert (result.origin, result.hidden) == (None, True)
    assert f"A filter ({next(iter(options))}=" in result.cause


@pytest.mark.parametrize(
    "options", [{"steps": "2"}, {"last": 4}, {"type": "log"}, {"every": 2}, {"io": "outputs"}, {"io": "inputs"}]
)
def test_an_origin_that_the_filter_included_is_found(out, options):
    net = build_small_net()
    with record_strictly(out, **options):
        train_steps(net, 6, nan_step=2)
    origin = opscope.find_nan(out).origin
    assert (origin.type, origin.step) == ("aten.log", 2)


def test_a_result_that_is_read_after_the_block(out):
    with record_strictly(out):
        torch.tensor([-1.0]).sqrt()
        result, line = (torch.zeros(3) / 0 + 1)[:2], get_current_line()
    assert result.isnan().all()
    assert opscope.find_nan(out).origin.line == line


def test_a_weight_or_an_input_from_before_the_block(tmp_path):
    net, x = build_small_net(), torch.ones(2, 4)
    x[0, 0] = torch.inf
    with record_strictly(tmp_path / "input"):
        net(x).tolist()
    origin = opscope.find_nan(tmp_path / "input").origin
    assert (origin.type, origin.id, origin.file) == ("input", None, __file__)
    net[2][0].weight.data[1, 1] = torch.nan
    with record_strictly(tmp_path / "weight"):
        net(torch.ones(2, 4))
    origin = opscope.find_nan(tmp_path / "weight").origin
    assert (origin.type, origin.name, origin.module, origin.file) == ("parameter", "2.0.weight", "2.0", __file__)


def test_a_propagation_path_longer_than_the_recursion_limit(out):
    with record_strictly(out):
        x, line = torch.zeros(1).log(), get_current_line()
        for _ in range(3000):
            x = x + 1
        x.item()
    result = opscope.find_nan(out)
    assert (result.origin.line, len(result.path)) == (line, 3001)


def test_a_grad_scaler_that_skips_every_step_is_reported(out):
    net = build_small_net()
    optimizer, scaler = torch.optim.SGD(net.parameters(), lr=0.1), torch.amp.GradScaler("cpu")
    with record_strictly(out):
        for _ in range(30):
            loss, line = (net(torch.ones(2, 4)) * 0).sqrt().sum(), get_current_line()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    result = opscope.find_nan(out)
    assert result.origin.line == line
    assert "skipped every step" in result.harm


def test_a_path_passes_through_an_opaque_operator_only_from_a_harmful_input(tmp_path):
    attend = torch.compile(lambda scores, mask: (scores + mask).exp(), backend="eager")
    mask = torch.full((3, 3), -torch.inf).triu(1)
    with record_strictly(tmp_path / "inherited"):
        attend(torch.randn(3, 3).log(), mask).tolist()
    assert opscope.find_nan(tmp_path / "inherited").origin.type == "aten.log"
    with record_strictly(tmp_path / "inside"):
        attend(torch.full((3, 3), 100.0), mask).tolist()
    assert opscope.find_nan(tmp_path / "inside").origin.type == "compiled.graph"


def test_an_empty_run_raises(out):
    with record_strictly(out):
        pass
    with pytest.raises(opscope.RunError, match="nothing to examine"):
        opscope.find_nan(out)
