"""Tests of watchpoints in live and stored runs, the flight recorder and light mode."""

import signal
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from support.onnx_models import make_onnx_graph, make_onnx_node, make_value_info, save_onnx_model
from support.run_helpers import (
    build_small_net,
    get_current_line,
    get_tensor_bits,
    parse_strict_json,
    query_column,
    record_strictly,
    run_cli,
    train_steps,
    write_script,
)
from torch import nn

import opscope
from opscope.watchpoints.rule_keywords_and_types import PRESETS


def read_hits(run_path):
    return opscope.open_run(run_path).hits


def summarize_hits(hits):
    return sorted((hit.rule, hit.role, hit.step, hit.op or -1, hit.name or "", hit.count, hit.measured) for hit in hits)


def test_a_live_run_and_a_stored_one_give_the_same_hits(out):
    rules = [
        *PRESETS, "max > 0.1 in 2.*", "zeros > 30 on activations", "share(-0.1, 0.1) > 20 on inputs type addmm",
        "l2 > 0 on loss", "abs_max > 0 on state in 3", "mean > 0 during backward node Tanh*",
    ]  # fmt: skip
    net = build_small_net()
    net[0].requires_grad_(False)
    nn.init.zeros_(net[2][0].weight)
    with record_strictly(out, watch=rules, tensors=True):
        train_steps(net, 4, nan_step=3)
    live_hits = read_hits(out)
    assert summarize_hits(live_hits) == summarize_hits(opscope.watch(out, rules).hits)
    assert {hit.rule for hit in live_hits} >= set(rules[len(PRESETS) :])
    by_rule = {
        rule: {hit.name or hit.type for hit in live_hits if hit.rule == rule and hit.step < 3} for rule in PRESETS
    }
    assert (by_rule["unchanged"], by_rule["zero_init"]) == ({"0.weight", "0.bias"}, {"2.0.weight"})
    assert [hit.type for hit in live_hits if hit.rule == "overflow"] == ["aten.log"]


def test_the_column_prefilter_changes_no_hit_and_no_count(out, monkeypatch):
    with record_strictly(out):
        train_steps(build_small_net(), 4, nan_step=3)
    conditions = [
        "nonfinite",
        "overflow",
        "min < -1 and max > 1",
        "mean > 0.1 or l2 < 0.1",
        "abs_mean > 0.3",
        "abs_max > 1",
    ]
    scopes = ["", " on inputs", " on loss", " on activations in 2.*", " on gradients"]
    rules = [[condition + scope, "nan"] for condition in conditions for scope in scopes]
    prefiltered = [opscope.watch(out, rule_set) for rule_set in rules]
    monkeypatch.setattr("opscope.analysis.stored_run_watchpoints.can_prefilter_watchpoint_rules", lambda _: False)
    assert prefiltered == [opscope.watch(out, rule_set) for rule_set in rules]


def test_a_hit_saves_in_place_inputs_and_repeated_hits_are_merged(out, capfd):
    x = torch.randn(100)
    with record_strictly(out, watch="min < 0 type mul, native_dropout") as recording:
        for _ in range(5):
            x.mul_(3)
            recording.step()
        torch.native_dropout(x, 0.5, True)
    first, second = read_hits(out)
    assert (first.type, first.step, first.count, first.last_step, first.saved) == ("aten.mul_", 0, 5, 4, True)
    for hit in (first, second):
        replay_result = opscope.replay(out, hit.op)
        assert (replay_result.verdict, replay_result.made_inputs) == ("identical", [])
    assert opscope.replay(out, first.op + 2).made_inputs == ["self"]
    assert capfd.readouterr().err.count("hit aten.mul_") == 1
    completed = run_cli("watch", out, "--json")
    assert (completed.returncode, parse_strict_json(completed.stdout)["hits"][0]["count"]) == (1, 5)


@pytest.mark.parametrize(("options", "others"), [({"only_watched": True}, set()), ({"type": "relu"}, {"aten.relu"})])
def test_only_tensors_that_a_rule_or_filter_selects_are_scanned(out, options, others):
    with record_strictly(out, watch="max > 0 type tanh; l2 > 0 on gradients in 3.bias", **options):
        train_steps(build_small_net(), 2)
    assert set(query_column(out, "select type from ops")) == {"aten.tanh"} | others
    assert [(hit.type or hit.name, hit.count) for hit in read_hits(out)] == [("aten.tanh", 2), ("3.bias", 2)]
    assert query_column(out, "select distinct name from tensors where name is not null") == ["3.bias"]


def test_raise_stops_the_program_at_the_operator(out):
    with pytest.raises(opscope.WatchpointError) as error, record_strictly(out, watch="nan then raise"):
        x, line = torch.tensor([-1.0]).sqrt(), get_current_line()
    assert (error.value.hit.type, error.value.hit.line) == ("aten.sqrt", error.tb.tb_lineno)
    assert not {"x", "line"} & set(locals())
    assert read_hits(out)[0].saved


def test_predicates_and_callbacks(out):
    callback_values = []

    def handle_hit(hit):
        callback_values.append(torch.ones(1) * hit.last_step)

    rules = [opscope.Rule(lambda t: (t.numpy()[0] == 0).any(), "in 1 during forward", then=handle_hit), lambda t: 1 / 0]
    with record_strictly(out, watch=rules):
        train_steps(build_small_net(), 3)
    assert [tensor.item() for tensor in callback_values] == [0, 1, 2]
    assert "aten.ones" not in query_column(out, "select type from ops")
    assert "ZeroDivisionError" in opscope.open_run(out).notes[0]


def test_the_inputs_of_an_operator_that_raises_are_saved(out):
    indices = torch.randint(5, (100,))
    indices[7] = 99
    with pytest.raises(IndexError), record_strictly(out, watch="nan"):
        nn.Embedding(5, 30)(indices)
    (hit,) = read_hits(out)
    assert opscope.open_run(out).op(hit.op).inputs[1].numpy()[7] == 99
    assert opscope.watch(out, "raises").hits[0].op == hit.op
    with pytest.raises(opscope.TargetError, match="index out of range"):
        opscope.replay(out, hit.op)


def test_a_jump_is_found_and_healthy_training_has_none(out):
    net = build_small_net()
    optimizer = torch.optim.Adam(net.parameters())
    with record_strictly(out, watch="jump"):
        for step in range(31):
            optimizer.zero_grad()
            net(torch.randn(6, 4) * (100 if step == 30 else 1)).square().sum().backward()
            optimizer.step()
    assert {hit.step for hit in read_hits(out)} == {30}
    assert (read_hits(out)[0].type, read_hits(out)[0].module) == ("aten.mul", None)


def test_a_rule_that_matches_no_tensor_is_inconclusive(out):
    with record_strictly(out, watch="nan in 2.00"):
        train_steps(build_small_net(), 2)
    assert "matched no tensor. Nearest: 2.0" in opscope.open_run(out).notes[0]
    assert [
        run_cli("watch", out, *rules).returncode for rules in ([], ["nan"], ["change > 9"], ["nan", "nan in 9"])
    ] == [
        2,
        0,
        2,
        2,
    ]


@pytest.mark.parametrize("target", ["onnxruntime", "openvino:precision=f32", "reference", "session"])
def test_rules_work_on_graph_runtimes(tmp_path, out, target):
    onnx_graph = make_onnx_graph(
        [make_onnx_node("Hardmax", "x", "h"), make_onnx_node("Log", "h", "y")],
        [make_value_info("x", [9, 30])],
        [make_value_info("y")],
    )
    path = save_onnx_model(tmp_path / "m.onnx", onnx_graph)
    with pytest.raises(opscope.WatchpointError, match=r"onnx\.Log"):
        if target == "session":
            with record_strictly(out, watch="inf node y_* then raise"):
                onnxruntime.InferenceSession(path).run(None, {"x": np.ones((9, 30), np.float32)})
        else:
            opscope.record_model(path, out, on=target, watch="inf node y_*", on_hit="raise")
    assert opscope.replay(out, read_hits(out)[0].op).verdict == "identical"


def test_the_flight_recorder_writes_only_around_a_hit(tmp_path):
    with record_strictly(tmp_path / "quiet", flight=2, tensors=True, watch="harmful_nan"):
        train_steps(build_small_net(), 5)
        torch.full((3,), -float("inf")).exp().sum().item()
    assert not list((tmp_path / "quiet").glob("streams/*/0*"))
    out = tmp_path / "hit"
    with record_strictly(out, flight=2, tensors=True, watch="harmful_nan"):
        train_steps(build_small_net(), 12, nan_step=7)
    assert query_column(out, "select distinct step from ops order by 1") == [5, 6, 7]
    assert opscope.find_nan(out).origin.id == read_hits(out)[0].op
    assert opscope.replay(out).groups == []


def test_flight_recorder_memory_is_bounded(out):
    with pytest.raises(ZeroDivisionError), record_strictly(out, flight=50, tensors=True, max_size="1MB") as recording:
        for step in range(40):
            torch.rand(50_000)
            recording.step()
            1 / (39 - step)
    assert query_column(out, "select distinct step from ops order by 1") == [36, 37, 38, 39]


def test_signals_flush_toggle_and_terminate_a_running_job(tmp_path, out):
    path = write_script(
        tmp_path,
        """
        import sys, torch
        net = torch.nn.Linear(2, 2)
        for line in sys.stdin:
            for _ in range(4):
                net(torch.ones(2))
            print(flush=True)
        """,
    )
    command = [sys.executable, "-m", "opscope", "record", "-o", out, "--flight", "2", "--paused", path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as job:
        for signal_number in (signal.SIGUSR2, signal.SIGUSR1, None, signal.SIGTERM):
            job.stdin.write("\n")
            job.stdout.readline()
            signal_number and job.send_signal(signal_number)
            while signal_number == signal.SIGUSR1 and len(list(out.glob("streams/*/*.journal"))) < 3:
                assert job.poll() is None
        assert job.wait(30) == -signal.SIGTERM
    assert query_column(out, "select distinct step from ops order by 1") == [5, 6, 7, 13, 14, 15]


def test_recording_can_be_paused_and_resumed(out):
    net = build_small_net()
    with record_strictly(out, paused=True) as recording:
        for step in range(6):
            {2: recording.resume, 4: recording.pause}.get(step, bool)()
            net(torch.ones(4))
    assert query_column(out, "select distinct step from ops order by 1") == [2, 3]


class FaultInjectionNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.second = nn.Linear(4, 40), nn.BatchNorm1d(40), nn.Linear(40, 2)
        self.fault = None

    def forward(self, x):
        h = nn.functional.dropout(self.norm(self.first(x)), 0.2)
        h = h.log() if self.fault == "forward" else h.abs().sqrt() if self.fault == "backward" else h
        return self.second(h * 1000 if self.fault == "jump" else h)


def train_with_fault(fault, wrap, step_count=14, net=None):
    torch.manual_seed(0)
    net, generator = net or FaultInjectionNet(), torch.Generator().manual_seed(1)
    optimizer = torch.optim.SGD(net.parameters(), 1e-3)

    def train_step(x):
        optimizer.zero_grad()
        x = x.pop() + torch.randn(16, 4, generator=generator)
        opscope.summary.scalar("x", x[0, 0])
        net(x).square().mean().backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1e6)
        optimizer.step()

    train_step = wrap(train_step)
    for step_index in range(step_count):
        net.fault = fault if step_index == 8 else None
        train_step([torch.randn(16, 4)])
    return [get_tensor_bits(tensor) for tensor in (*net.state_dict().values(), torch.get_rng_state())]


def test_light_mode_records_nothing_without_a_hit(out):
    with record_strictly(out, light=True) as recording:
        assert train_with_fault(None, recording.guard)
    assert (len(opscope.open_run(out).ops), read_hits(out)) == (0, [])


@pytest.mark.parametrize(("fault", "role", "module"), [("forward", "loss", "norm"), ("backward", "gradient", "norm")])
def test_light_mode_reports_the_module_and_enables_recording(out, fault, role, module):
    with record_strictly(out, light=True):
        train_with_fault(fault, lambda step: step, step_count=30)
    first = read_hits(out)[0]
    assert (first.step, first.role, first.module) == (8, role, module)
    assert query_column(out, "select distinct step from ops order by 1") == list(range(9, 19))


@pytest.mark.parametrize(("fault", "type"), [("forward", "aten.log"), ("backward", "aten.div"), ("jump", None)])
def test_a_guarded_step_is_rerun_and_its_origin_reported(out, fault, type):
    with record_strictly(out, light=True) as recording:
        state = train_with_fault(fault, recording.guard)
    assert state == train_with_fault(fault, lambda step: step)
    assert min(query_column(out, "select step from ops")) == 8
    assert [len(summary.values) for summary in opscope.open_run(out).summaries] == [1] * 14
    if type:
        (hit,) = (hit for hit in read_hits(out) if hit.rule == "harmful_nan")
        assert (hit.step, hit.type, opscope.replay(out, hit.op).made_inputs) == (8, type, [])
        assert opscope.find_nan(out).origin.id == hit.op


@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_a_guarded_step_raises_with_finite_weights_and_reports_its_origin(out, fault):
    net = FaultInjectionNet()
    with (
        pytest.raises(opscope.WatchpointError),
        record_strictly(out, light=True, watch="harmful_nan", on_hit="raise") as recording,
    ):
        train_with_fault(fault, recording.guard, net=net)
    assert all(parameter.isfinite().all() for parameter in net.parameters())
    assert [hit.step for hit in read_hits(out) if hit.rule == "harmful_nan"] == [8]


def test_an_early_spike_does_not_prevent_recording_a_later_one(out):
    weight = nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([weight], 0)
    with record_strictly(out, light=True, flight=1, watch="jump on loss"):
        for step in range(220):
            (weight.sum() * {20: 30, 200: 1000}.get(step, 1)).backward()
            optimizer.step()
    assert [(hit.step, round(hit.measured["growth"])) for hit in read_hits(out)] == [(20, 30), (200, 33)]
    assert query_column(out, "select distinct step from ops order by 1") == [*range(21, 31), *range(201, 211)]


def test_light_mode_is_inconclusive_if_it_observed_nothing(out):
    with record_strictly(out, light=True):
        build_small_net()(torch.full((4,), torch.nan))
    assert run_cli("watch", out).returncode == 2


@pytest.mark.parametrize("options", [{"light": True}, {"watch": "nonfinite on gradients; harmful_nan"}])
@pytest.mark.parametrize("is_stuck", [False, True])
def test_a_grad_scaler_overflow_hits_only_after_too_many_skipped_steps(out, options, is_stuck):
    net, scaler = build_small_net(), torch.amp.GradScaler("cpu", init_scale=2.0**30)
    optimizer = torch.optim.AdamW(net.parameters(), fused=True)
    with record_strictly(out, **options):
        for _ in range(25):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = (net(torch.randn(16, 4)).float() * (not is_stuck)).square().mean().sqrt()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() < 2.0**25
    assert [hit.rule for hit in read_hits(out)] == ["harmful_nan"] * is_stuck


def test_the_first_manual_step_merges_the_hits_and_summaries_of_inferred_steps(out):
    net = build_small_net()
    with record_strictly(out, watch="max > -100 type addmm") as recording:
        for step in range(2):
            for inner in range(3):
                train_steps(net, 1)
                opscope.summary.scalar("at", 10 * step + inner)
            recording.step()
    run = opscope.open_run(out)
    assert [(summary.step, list(map(int, summary.values))) for summary in run.summaries] == [
        (0, [0, 1, 2]),
        (1, [10, 11, 12]),
    ]
    assert {(hit.step, hit.last_step) for hit in run.hits} == {(0, 1)}


def test_the_size_of_a_run_counts_what_hits_saved(out):
    with record_strictly(out, watch="nan"):
        torch.log(-torch.rand(500, 500))
    assert parse_strict_json(run_cli("show", out, "--json").stdout)["bytes"] > 2_000_000


def test_a_skipped_fused_optimizer_step_is_detected_without_a_rule(out):
    net = build_small_net()
    optimizer, scaler = torch.optim.Adam(net.parameters(), fused=True), torch.amp.GradScaler("cpu")
    with record_strictly(out):
        for factor in (float("inf"), 1.0):
            optimizer.zero_grad()
            scaler.scale(net(torch.randn(6, 4)).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
    assert query_column(out, "select ended_by from steps order by step") == ["skipped", "scaled"]
