"""Tests of recorded summaries and of the TensorBoard event files that are written from them."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from support.run_helpers import build_small_net, record_strictly, run_cli, train_steps
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray
from torch import nn

import opscope
from opscope import summary


class SummaryModule(nn.Module):
    def forward(self, x):
        for offset in range(2):
            summary.scalar("mean", (x + offset).mean())
        summary.histogram("mean", x)
        opscope.summary.image("picture", x.sigmoid())
        summary.tensor("row", x[0].bfloat16())
        summary.scalar("constant", 2.5)
        return x.sin()


def run_steps(net, step_count=2):
    inputs = [torch.randn(5, 6) for _ in range(step_count)]
    for x in inputs:
        net(x)
    return inputs


@pytest.mark.parametrize("backend", [None, "inductor"])
def test_summaries_are_grouped_by_step_tag_and_kind(out, backend):
    net, callback_batches = nn.Sequential(nn.Sequential(SummaryModule())), []
    net = torch.compile(net, backend=backend, fullgraph=True) if backend else net
    run_steps(net)
    with record_strictly(out) as recording:
        recording.on_summaries(callback_batches.append)
        inputs = run_steps(net)
    run_steps(net)
    stored = opscope.open_run(out).summaries
    names = [("mean", "scalar"), ("mean", "histogram"), ("picture", "image"), ("row", "tensor"), ("constant", "scalar")]
    assert [(entry.step, entry.tag, entry.kind) for entry in stored] == [
        (step, *name) for step in (0, 1) for name in names
    ]
    assert [[(entry.step, entry.tag, len(entry.values)) for entry in step] for step in callback_batches] == [
        [(entry.step, entry.tag, len(entry.values)) for entry in stored[start_index : start_index + 5]]
        for start_index in (0, 5)
    ]
    np.testing.assert_allclose(stored[5].values, [inputs[1].mean(), inputs[1].mean() + 1], atol=1e-6)
    assert (stored[1].values[0][:, 2].sum(), stored[2].values[0].shape) == (30, (1, 5, 6, 1))
    assert stored[3].values[0].dtype.name == "bfloat16"


def test_a_summary_is_a_no_op_without_a_recording_and_an_invalid_value_adds_a_note(out):
    summary.image("nothing", object())
    with record_strictly(out, paused=True):
        summary.scalar("two", torch.ones(2))
        summary.image("five", np.ones((5, 5, 5)))
        summary.tensor("text", "words")
        summary.histogram("extremes", np.array([np.nan, -1e308, 1e308, np.inf]))
    recorded_run = opscope.open_run(out)
    assert [note.split("'")[1] for note in recorded_run.notes] == ["two", "five", "text"]
    assert recorded_run.summaries[0].values[0][:, 2].sum() == 2


def test_a_truncated_line_is_ignored_and_a_corrupted_byte_is_an_error(out):
    with record_strictly(out):
        summary.scalar("a", 1.0)
        summary.scalar("b", 2.0)
    lines, data = (out / "streams/rank-0" / name for name in ("events.jsonl", "events.bin"))
    lines.write_bytes(lines.read_bytes()[:-9])
    assert [entry.tag for entry in opscope.open_run(out).summaries] == ["a"]
    data.write_bytes(b"\1" + data.read_bytes()[1:])
    with pytest.raises(opscope.RunError, match="checksum"):
        _ = opscope.open_run(out).summaries


def test_tensorboard_reads_the_events_written_live_and_afterwards(tmp_path, out):
    net = build_small_net().append(SummaryModule())
    with record_strictly(out, tensorboard=tmp_path / "live", tensorboard_ops="type tanh"):
        train_steps(net, 3)
    assert run_cli("tensorboard", out, tmp_path / "later", "--ops", "type tanh").returncode == 0
    recorded_run = opscope.open_run(out)
    means = [
        float(value)
        for entry in recorded_run.summaries
        if (entry.tag, entry.kind) == ("mean", "scalar")
        for value in entry.values
    ]
    maxima = recorded_run.query("select max from tensors join ops on op = ops.id where type = 'aten.tanh' order by op")[
        "max"
    ]
    for directory in ("live", "later"):
        events = EventAccumulator(str(tmp_path / directory), {"images": 0, "histograms": 0}).Reload()
        assert [(entry.step, entry.value) for entry in events.Scalars("mean")] == list(
            zip([0, 0, 1, 1, 2, 2], means, strict=True)
        )
        assert [entry.histogram_value.num for entry in events.Histograms("mean/histogram")] == [12] * 3
        assert Image.open(io.BytesIO(events.Images("picture/image")[0].encoded_image_string)).size == (2, 6)
        assert make_ndarray(events.Tensors("row/tensor")[0].tensor_proto).shape == (2,)
        (tag,) = (
            tag for tag in events.Tags()["scalars"] if tag.startswith("2.1/forward/aten.tanh") and tag.endswith("/max")
        )
        assert [entry.value for entry in events.Scalars(tag)] == maxima.to_pylist()
