"""Tests of recording options: their four sources, and the steps and operators that they select."""

import gc
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.run_helpers import (
    build_small_net,
    find_operators,
    query_column,
    query_rows,
    record_strictly,
    run_cli,
    train_steps,
    write_script,
)

import opscope
from opscope.formats.exporter.post_recording_export_config import resolve_options_without_export
from opscope.recording.options import RecordingOptions


def record_training(out, **options):
    net = build_small_net()
    with record_strictly(out, **options):
        train_steps(net, 10)
    return opscope.open_run(out)


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"steps": "0,5-8"}, [0, 5, 6, 7, 8]),
        ({"steps": "8-"}, [8, 9]),
        ({"steps": [2, 3]}, [2, 3]),
        ({"steps": 0}, [0]),
        ({"every": 4}, [0, 4, 8]),
        ({"last": 2}, [8, 9]),
        ({"last": 2, "every": 3}, [6, 9]),
    ],
)
def test_selected_steps_match_those_of_a_full_run(tmp_path, options, steps):
    def read_step(run, step):
        ids = run.query(f"select id from ops where step = {step}")["id"].to_pylist()
        ops = [op for op in map(run.op, ids) if op.kind != "view"]
        return [
            (
                op.type,
                op.module,
                [tensor.numpy().tobytes() for tensor in op.inputs + op.outputs if tensor.stats and not op.unread],
            )
            for op in ops
        ]

    full_run, filtered_run = (
        record_training(tmp_path / "full", tensors=True),
        record_training(tmp_path / "part", tensors=True, **options),
    )
    assert query_column(filtered_run, "select distinct step from ops order by 1") == steps
    for step in steps:
        assert read_step(filtered_run, step) == read_step(full_run, step)


def test_unselected_steps_run_without_the_dispatch_mode(out):
    net, depths = build_small_net(), []
    net.register_forward_pre_hook(lambda *_: depths.append(torch._C._len_torch_dispatch_stack()))
    with record_strictly(out, steps="1"):
        train_steps(net, 4)
    assert depths == [0, 1, 0, 0]


@pytest.mark.parametrize(
    ("options", "condition"),
    [
        ({"type": "add"}, "type in ('aten.add', 'aten.add_')"),
        ({"type": "ADDMM,aten.tanh.*"}, "type in ('aten.addmm', 'aten.tanh', 'aten.tanh_backward')"),
        ({"module": r"^2\."}, "module like '2.%'"),
        ({"name": "Relu"}, "name = 'ReluBackward0'"),
        ({"phase": ["backward", "optimizer"]}, "phase in ('backward', 'optimizer')"),
        ({"ids": "3,100-104"}, "id = 3 or id between 100 and 104"),
        ({"type": "mm", "module": "3", "phase": "backward"}, "type = 'aten.mm' and module = '3'"),
    ],
)
def test_operator_filters(tmp_path, options, condition):
    full_run, filtered_run = record_training(tmp_path / "full"), record_training(tmp_path / "part", **options)
    ids = query_column(full_run, f"select id from ops where {condition} order by 1")
    assert ids and query_column(filtered_run, "select id from ops order by 1") == ids
    for filtered_op, full_op in zip(map(filtered_run.op, ids), map(full_run.op, ids), strict=True):
        assert (filtered_op.module, filtered_op.line, filtered_op.forward) == (
            full_op.module,
            full_op.line,
            full_op.forward,
        )
        assert [filtered_op.inputs[slot].stats.l2 for slot in filtered_op.get_dependency_slots(0)] == pytest.approx(
            [full_op.inputs[slot].stats.l2 for slot in full_op.get_dependency_slots(0)]
        )


@pytest.mark.parametrize(
    ("io", "read"), [("inputs", [True, False]), ("outputs", [False, True]), ("both", [True, True])]
)
def test_inputs_or_outputs(out, io, read):
    run = record_training(out, tensors=True, type="tanh", io=io)
    op = find_operators(out, "aten.tanh")[3]
    assert [run.has_stored_elements(op.inputs[0]), run.has_stored_elements(op.outputs[0])] == read


def test_size_caps(tmp_path):
    with record_strictly(tmp_path / "each", tensors=True, max_tensor="1kB"):
        torch.randn(250), torch.randn(251)
    assert query_rows(
        tmp_path / "each", "select stored, std > 0 as ok from tensors where op is not null order by id"
    ) == [
        {"stored": True, "ok": True},
        {"stored": False, "ok": True},
    ]
    assert [note.code for note in opscope.open_run(tmp_path / "each").coded_notes] == ["tensor_size_limit"]
    with pytest.raises(opscope.RunError, match="only its statistics were kept"):
        find_operators(tmp_path / "each", "aten.randn")[1].outputs[0].numpy()
    for steps, state in ((1, "complete"), (200, "incomplete")):
        out = tmp_path / state
        with record_strictly(out, tensors=True, max_size="1MB"):
            [torch.randn(50_000) for _ in range(10)]
            train_steps(build_small_net(), steps)
        assert sum(file.stat().st_size for file in out.rglob("0*")) < 1e6
        assert opscope.open_run(out).state == state


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"type": "relu,tahn"}, "type='tahn' matched nothing. Nearest: aten.tanh"),
        ({"module": "2.7"}, "module='2.7' matched nothing. Nearest: 2."),
        ({"steps": "50"}, "steps=50 matched nothing: the last step was 9"),
        ({"ids": "90000"}, "ids=90000 matched nothing"),
        ({"type": "tanh", "phase": "optimizer"}, "none matched them all"),
    ],
)
def test_a_filter_that_matched_nothing_is_reported(out, capsys, options, message):
    assert message in " ".join(record_training(out, **options).notes)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.toml", 'tensors = true\nsteps = "0,5-6"\nmax_size = "2 MiB"\nphase = ["forward"]\n'),
        ("a.toml", '\ufeffTensors = "yes"\r\n\r\nsteps = [0, "5 - 6"]\r\nmax-size = 2097152\r\nphase = "Forward"'),
        ("a.JSON", "\ufeff" + json.dumps({"tensors": 1, "steps": "0; 5-6", "max_size": "2mib", "phase": "forward"})),
    ],
)
def test_config_parsing_tolerates_bom_crlf_case_and_spacing(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert resolve_options_without_export({}, tmp_path / name) == resolve_options_without_export(
        {"tensors": True, "steps": "0,5-6", "max_size": 2**21, "phase": "forward"}
    )


def test_flags_override_variables_which_override_the_config_file(tmp_path, out):
    (tmp_path / "a.toml").write_text("every = 2\nlast = 3\nsteps = '0-'\ntensors = true")
    environment = {
        "OPSCOPE_CONFIG": str(tmp_path / "a.toml"),
        "OPSCOPE_LAST": "4",
        "OPSCOPE_STEPS": "1",
        "OPSCOPE_OUT": str(out),
    }
    result = run_cli(
        "record", "--steps", "0", "--steps", "7", "--no-tensors", write_script(tmp_path, ""), env=environment
    )
    assert result.returncode == 0
    assert opscope.open_run(out).metadata["options"] == {"every": 2, "last": 4, "steps": "0,7"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor": True}, "Nearest: tensors"),
        ({"steps": "8-5"}, "ends before it starts"),
        ({"steps": -1}, "expected non-negative integers"),
        ({"every": 0}, "expected a positive integer"),
        ({"module": "("}, "invalid regular expression"),
        ({"phase": "fwd"}, "choose from setup"),
        ({"max_size": "lots"}, "such as 500MB"),
    ],
)
def test_invalid_options_are_rejected_before_the_run_is_created(out, options, message):
    with pytest.raises(opscope.UsageError, match=message):
        opscope.record(out, **options)
    assert not out.exists()


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 9)), min_size=1))
def test_step_lists_round_trip(ranges):
    steps = resolve_options_without_export(
        {"steps": ",".join(f"{start}-{start + length}" for start, length in ranges)}
    ).steps
    assert {n for n in range(80) if n in steps} == {start + i for start, length in ranges for i in range(length + 1)}
    assert resolve_options_without_export({"steps": str(steps)}).steps == steps


@given(
    st.sampled_from(list(RecordingOptions.__dataclass_fields__)),
    st.text() | st.floats() | st.lists(st.text()) | st.integers(),
)
def test_any_option_value_is_parsed_or_rejected(name, value):
    try:
        json.dumps(resolve_options_without_export({name: value}).as_json())
    except opscope.UsageError as error:
        assert name in str(error)


def test_an_unreachable_optimizer_does_not_change_the_steps(out):
    cycle = [torch.optim.SGD(build_small_net().parameters(), lr=0.1)]
    cycle.append(cycle)
    net = build_small_net()
    gc.disable()
    try:
        del cycle
        with record_strictly(out):
            net(torch.ones(4)).sum()
    finally:
        gc.enable()
    assert opscope.open_run(out).read_table("steps")["ended_by"].to_pylist() == ["model"]
