"""Recording with `weights=False`, and the analyses of such a run."""

import contextlib

import numpy as np
import pytest
import torch
from support import onnx_models
from support.run_helpers import find_operators, query_rows, record_strictly, run_cli, write_script
from torch import nn

import opscope

WIDTH = 48
WEIGHT_SIZE = WIDTH * WIDTH


def record_training(output_directory, context=contextlib.nullcontext, activation=nn.Tanh, **options):
    torch.manual_seed(0)
    with record_strictly(output_directory, tensors=True, **options):
        model = nn.Sequential(
            nn.Embedding(WIDTH, WIDTH),
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, WIDTH),
            activation(),
            nn.Linear(WIDTH, WIDTH),
        )
        model[4].weight = model[0].weight
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            optimizer.zero_grad()
            for _ in range(2):
                with context():
                    loss = model(torch.randint(WIDTH, (2, 5))).float().square().mean()
                loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    return opscope.open_run(output_directory)


def list_stored_shapes(run):
    """Return the shapes of the stored tensors, except for generator states."""
    return [
        row["shape"] for row in run.query("select shape from tensors where stored and dtype != 'uint8'").to_pylist()
    ]


@pytest.mark.parametrize("context", [contextlib.nullcontext, lambda: torch.autocast("cpu")], ids=["plain", "autocast"])
def test_only_activations_and_their_gradients_are_stored(out, context):
    run = record_training(out, context, weights=False)
    assert WEIGHT_SIZE not in map(np.prod, list_stored_shapes(run))
    named_tensors = query_rows(
        out, "select distinct role, stored, l2 is not null as scanned from tensors where role is not null"
    )
    assert {tuple(row.values()) for row in named_tensors} == {
        (role, False, True) for role in ("parameter", "gradient", "state")
    }
    activations = query_rows(
        out,
        """select distinct phase, stored from tensors join ops on ops.id = tensors.op
        where origin = 'output' and list_product(shape) = 10 * 48""",
    )
    assert {tuple(row.values()) for row in activations} == {("forward", True), ("backward", True)}


def test_a_script_stores_its_inputs_but_not_the_checkpoint_that_it_loads(tmp_path, out):
    torch.save(nn.Linear(WIDTH, WIDTH).state_dict(), tmp_path / "checkpoint.pt")
    source = f"""
        import torch
        model = torch.nn.Linear({WIDTH}, {WIDTH})
        model.load_state_dict(torch.load("checkpoint.pt"))
        model.double()(torch.randn(3, {WIDTH}, dtype=torch.float64))
    """
    process = run_cli("record", "-o", out, "--tensors", "--no-weights", write_script(tmp_path, source), cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert list_stored_shapes(opscope.open_run(out)) == [[3, WIDTH]] * 2


def test_a_checkpoint_that_transformers_converts_on_its_threads_is_not_stored(tmp_path, out):
    from transformers import LlamaConfig, LlamaModel

    sizes = {"vocab_size": WIDTH, "hidden_size": WIDTH, "intermediate_size": WIDTH}
    LlamaModel(LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)).save_pretrained(tmp_path / "model")
    with opscope.record(out, tensors=True, weights=False):
        LlamaModel.from_pretrained(tmp_path / "model", dtype=torch.bfloat16)(torch.arange(3)[None])
    shapes = list_stored_shapes(opscope.open_run(out))
    assert [1, 3, WIDTH] in shapes
    assert WEIGHT_SIZE not in map(np.prod, shapes)


def test_the_initializers_of_a_model_file_are_not_stored(tmp_path, out):
    graph = onnx_models.make_onnx_graph(
        [onnx_models.make_onnx_node("MatMul", "x,w", "y")],
        [onnx_models.make_value_info("x", [6, 4])],
        [onnx_models.make_value_info("y")],
        w=onnx_models.make_random_array(4, 8),
    )
    opscope.record_model(
        onnx_models.save_onnx_model(tmp_path / "model.onnx", graph), out=out, tensors=True, weights=False
    )
    assert sorted(list_stored_shapes(opscope.open_run(out))) == [[6, 4], [6, 8]]


def test_analyses_are_correct_or_say_that_the_weights_are_missing(tmp_path):
    run = record_training(tmp_path / "activations", weights=False)
    result = opscope.compare(record_training(tmp_path / "full"), run)
    assert result.verdict == "identical"
    assert any("--no-weights" in note for note in result.notes)
    faulty_run = record_training(tmp_path / "faulty", activation=nn.Sigmoid, weights=False)
    assert opscope.compare(run, faulty_run).culprit.type == "aten.sigmoid"

    check_result = opscope.check(run)
    assert check_result.verdict == "inconclusive"
    assert all("--check" in gap.remedy for gap in check_result.gaps)

    assert opscope.replay(run, find_operators(run, "aten.tanh")[0].id).verdict == "identical"
    linear = find_operators(run, "aten.addmm")[0]
    replay_result = opscope.replay(run, linear.id)
    assert replay_result.verdict == "ran"
    assert "--no-weights" in str(replay_result)
    with pytest.raises(opscope.RunError, match="--no-weights"):
        linear.inputs[2].numpy()


def test_the_option_requires_tensors(out):
    with pytest.raises(opscope.UsageError, match="set tensors too"):
        opscope.record(out, weights=False)
