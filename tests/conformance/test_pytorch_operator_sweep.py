"""Tests that recording keeps the results of PyTorch operators bitwise identical and stores their actual values."""

import itertools
import random
import warnings

import numpy as np
import pytest
import torch
import transformers
from support.run_helpers import (
    IS_FULL_SUITE,
    build_small_net,
    find_operators,
    full_suite_only,
    get_tensor_bits,
    query_column,
    record_strictly,
    sample_cases,
)
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import opscope

pytestmark = pytest.mark.filterwarnings("ignore")

# Operators with uninitialized results, and LAPACK drivers whose bits vary between two unrecorded runs.
NONDETERMINISTIC_OPERATORS = ("empty", "linalg.lstsq")
SAMPLES = 3


def collect_tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def run_samples(op, dtype, autocast):
    """Return the bits of each sample's results with gradients enabled, with gradients disabled, and in inference
    mode.
    """
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu") and dtype != torch.int64
    outcomes = []
    # `op.sample_inputs` returns the same samples, but inspects the whole call stack on each call.
    for sample in itertools.islice(op.sample_inputs_func(op, "cpu", dtype, differentiable), SAMPLES):
        for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
            try:
                with mode(), torch.autocast("cpu", enabled=autocast):
                    results = collect_tensors(op(sample.input, *sample.args, **sample.kwargs))
                outcomes += map(get_tensor_bits, results)
                leaves = [t for t in collect_tensors((sample.input, sample.args, sample.kwargs)) if t.requires_grad]
                differentiable_outputs = [t for t in results if t.requires_grad and t.layout == torch.strided]
                if differentiable_outputs and leaves and mode is torch.enable_grad:
                    gradients = torch.autograd.grad(
                        differentiable_outputs,
                        leaves,
                        list(map(torch.randn_like, differentiable_outputs)),
                        allow_unused=True,
                    )
                    outcomes += map(get_tensor_bits, collect_tensors(gradients))
            except (RuntimeError, TypeError, AssertionError) as error:
                outcomes.append(type(error))
    return outcomes


def list_supported_operators(dtype):
    return [
        op
        for op in op_db
        if dtype in op.supported_dtypes("cpu") and not any(pattern in op.name for pattern in NONDETERMINISTIC_OPERATORS)
    ]


@pytest.mark.parametrize(
    ("dtype", "autocast", "every"),
    [(torch.float32, False, 1), (torch.float32, True, 5), (torch.bfloat16, False, 4), (torch.complex64, False, 3)],
)
def test_every_operator_result_is_bitwise_identical(out, dtype, autocast, every):
    ops = list_supported_operators(dtype)
    sampled_ops = sample_cases(ops, every)
    expected = [run_samples(op, dtype, autocast) for op in sampled_ops]
    with record_strictly(out):
        changed = [
            op.full_name
            for op, unrecorded in zip(sampled_ops, expected, strict=True)
            if run_samples(op, dtype, autocast) != unrecorded
        ]
    assert len(ops) > 300
    assert changed == []


def test_autocast_applies_inside_pinv_but_not_inside_pinverse(out):
    ops = [op for op in list_supported_operators(torch.float32) if op.name in ("linalg.pinv", "pinverse")]
    expected = [run_samples(op, torch.float32, True) for op in ops]
    with record_strictly(out):
        assert [run_samples(op, torch.float32, True) for op in ops] == expected
    assert len(ops) > 1


class TensorCopyingMode(TorchDispatchMode):
    """A dispatch mode that copies the actual inputs and outputs of each operator."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def copy_tensors(self, values):
        with torch._C._DisableTorchDispatch():
            return [t.detach().clone() if t.layout == torch.strided else None for t in collect_tensors(values)]

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        inputs = self.copy_tensors((args, kwargs))
        result = op(*args, **(kwargs or {}))
        # A few backward nodes run with the recorder's dispatch mode disabled, and are recorded as one operator.
        if torch._C._len_torch_dispatch_stack():
            self.calls.append((op._schema.name.replace("::", "."), inputs, self.copy_tensors(result)))
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_every_stored_value_equals_the_actual_value(out, dtype, monkeypatch):
    monkeypatch.setattr(f"{__name__}.SAMPLES", 1)
    with record_strictly(out, tensors=True), TensorCopyingMode() as copying_mode:
        for op in sample_cases(list_supported_operators(dtype), 3):
            run_samples(op, dtype, autocast=False)
    run, calls, checked_count = opscope.open_run(out), iter(copying_mode.calls), 0
    completed_ops_sql = "select id from ops where id not in (select after from marks where role = 'raised') order by id"
    for operator_id in query_column(out, completed_ops_sql):
        op = run.op(operator_id)
        if op.kind == "opaque":
            continue
        name, inputs, outputs = next(calls)
        assert name == op.type
        pairs = [(op.inputs[slot], inputs[slot]) for slot in range(len(op.input_ids)) if slot not in op.unread]
        pairs += [] if op.kind in ("allocate", "view") else zip(op.outputs, outputs, strict=False)
        for stored, actual in pairs:
            if actual is not None and stored.stats:
                assert stored.numpy(verify=False).tobytes() == get_tensor_bits(actual)[2], op
                assert stored.shape == actual.shape
                elements = (torch.view_as_real(actual) if actual.is_complex() else actual).double()
                assert stored.stats.nan == elements.isnan().sum()
                assert stored.stats.l2 == pytest.approx(
                    np.hypot.reduce(elements[elements.isfinite()].numpy()), rel=1e-5
                )
                checked_count += 1
    assert checked_count > (8_000 if IS_FULL_SUITE else 8_000 / 3)


@full_suite_only
def test_pretrained_distilgpt2_training_is_bitwise_identical(out):
    def train_and_hash_state():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        for tokens in torch.randint(50_000, (2, 2, 24)):
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return [hash(get_tensor_bits(tensor)) for tensor in (loss, *model.parameters(), torch.get_rng_state())]

    expected = train_and_hash_state()
    with record_strictly(out):
        assert train_and_hash_state() == expected
    assert query_column(out, "select count(*) from ops where type = 'aten.bernoulli_'")[0] > 20
    assert query_column(out, "select distinct file from ops where module = 'transformer.h.3.mlp.c_fc'") == [__file__]
    assert opscope.find_nan(out).origin is None


def test_pretrained_resnet50_inference_is_bitwise_identical(out):
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    image = torch.randn(1, 3, 224, 224)
    with torch.no_grad():
        expected = model(image).logits
        with record_strictly(out, tensors=True):
            assert get_tensor_bits(model(image).logits) == get_tensor_bits(expected)
    run = opscope.open_run(out)
    logits = run.tensor(query_column(out, "select value from marks where role = 'output'")[0])
    np.testing.assert_array_equal(logits.numpy(), expected.numpy())
    assert query_column(out, "select count(*) from ops where type = 'aten.convolution'") == [53]


def collect_warnings(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        warnings.filterwarnings("ignore", module="opscope")
        function()
    return [(warning.filename, warning.lineno, str(warning.message)) for warning in caught]


def test_warnings_keep_their_location_and_are_not_repeated(out):
    class Deprecated(torch.nn.Module):
        def forward(self):
            for stacklevel in (1, 3, 4):
                warnings.warn(f"stacklevel {stacklevel}", stacklevel=stacklevel)

    def emit_warnings():
        for _ in range(2):
            torch.ones(1).std()
        torch.ones(1).std()
        torch.add(torch.ones(3), 1, out=torch.ones(2))
        torch.frombuffer(b"1234", dtype=torch.uint8)
        Deprecated()()

    torch.set_warn_always(True)
    try:
        expected = collect_warnings(emit_warnings)
        with record_strictly(out):
            assert collect_warnings(emit_warnings) == expected
    finally:
        torch.set_warn_always(False)
    assert [filename for filename, _, _ in expected].count(__file__) == 6


def test_a_traceback_shows_the_failing_line_once(out):
    with record_strictly(out), pytest.raises(RuntimeError) as raised:
        torch.ones(2) + torch.ones(3)
    assert [str(entry.path) for entry in raised.traceback].count(__file__) == 1


def test_the_profiler_counts_each_operator_once(out):
    def count_calls():
        net, source = build_small_net(), torch.ones(3, 4)
        with torch.profiler.profile() as profile:
            (net(source).softmax(-1) * 2).max(0).values.sum().backward()
        counts = {event.key: event.count for event in profile.key_averages()}
        names = ("addmm", "mm", "tanh", "mul", "_softmax", "max", "expand", "t")
        return {name: counts[f"aten::{name}"] for name in names}, get_tensor_bits(net[0].weight.grad)

    expected = count_calls()
    with record_strictly(out):
        assert count_calls() == expected
    assert len(find_operators(out, "aten.addmm")) == 3
