"""Tests of recording with asynchronous scans. CPU tensors are routed through the device code path, including
batching.
"""

import contextlib
import ctypes
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from support.device_scan import assert_scans_match
from support.run_helpers import (
    build_small_net,
    find_operators,
    get_current_line,
    get_tensor_bits,
    list_coverage_gaps,
    query_column,
    query_rows,
    record_strictly,
    train_steps,
    write_script,
)
from torch.utils._python_dispatch import TorchDispatchMode

import opscope
from opscope.adapters.pytorch.device import scan_launcher, scan_scheduler, tensor_scan_without_triton, transfer_channel
from opscope.adapters.pytorch.tracing import tensor_storage_resolver


@contextlib.contextmanager
def use_device_code_path(method="operators", unscanned_transfer_limit=40):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensor_storage_resolver, "HOST_READABLE_DEVICES", ())
        patch.setattr(transfer_channel, "BATCH_BYTES", 4096)
        patch.setitem(scan_launcher.MAX_HOST_SCAN_LENGTHS, method, unscanned_transfer_limit)
        patch.setenv(scan_launcher.SCAN_METHOD_VARIABLE, method)
        yield patch


def raise_out_of_memory(*_, **__):
    raise RuntimeError("out of memory")


def record_on_host_and_device(directory, program, **options):
    """Record `program` through the host code path and the device code path, and return both runs."""
    for name, context in (("host", contextlib.nullcontext()), ("device", use_device_code_path())):
        torch.manual_seed(0)
        with context, record_strictly(directory / name, **options):
            program()
    host, device = opscope.open_run(directory / "host"), opscope.open_run(directory / "device")
    assert host.notes == device.notes
    return host, device


def assert_same_scans(host, device):
    """Assert that both runs have the same scans, including whether and how the tensor bytes are stored."""
    device_scans, host_scans = (run.query("from scans order by id").to_pylist() for run in (device, host))
    assert [(scan["id"], scan["data"]) for scan in device_scans] == [(scan["id"], scan["data"]) for scan in host_scans]
    assert device_scans
    for pair in zip(device_scans, host_scans, strict=True):
        filled = [{key: np.nan if cell is None else cell for key, cell in scan.items()} for scan in pair]
        assert_scans_match(*(scan | {"sketch": np.frombuffer(scan["sketch"], np.float32)} for scan in filled))


def assert_same_elements(host, device):
    for value_id in device.query("select id from values where scan in (select id from scans)")["id"].to_pylist():
        assert device.tensor(value_id).numpy().tobytes() == host.tensor(value_id).numpy().tobytes()


@pytest.mark.parametrize("options", [{}, {"tensors": True}, {"tensors": True, "last": 1}], ids=str)
def test_training_gives_the_same_run(tmp_path, options):
    host, device = record_on_host_and_device(tmp_path, lambda: train_steps(build_small_net(), 2), **options)
    assert_same_scans(host, device)
    assert opscope.compare(host, device).verdict == "identical"
    stored = "select count(distinct (file, position)) from scans"
    assert host.query(stored) == device.query(stored)


def test_stored_elements_are_unaffected_by_later_writes_in_any_layout(tmp_path):
    def run_program():
        x = torch.randn(40, 70)
        x.mul_(2)[::2, 3:].add_(1).T.sin()
        x[0].expand(9, 70).exp()
        torch.complex(x, x).conj().T.abs()
        x[:3].relu().to_sparse().neg()
        torch.empty(0, 3).cos()
        with torch.inference_mode():
            (x > 0).long().zero_()

    host, device = record_on_host_and_device(tmp_path, run_program, tensors=True)
    assert_same_scans(host, device)
    assert_same_elements(host, device)


def test_a_recorded_shard_is_scanned_at_its_global_indices(tmp_path):
    def run_program():
        shard, recording = torch.randn(30, 20), opscope.session.active_recordings.active_recordings[0]
        recording.start().dataflow.record_shard_position(
            recording._adapters[0].tracer.tensor_resolver.resolve_tensor_to_storage_ref(shard), 2030, (50, 1)
        )

    host, device = record_on_host_and_device(tmp_path, run_program)
    assert_same_scans(host, device)
    # The third hash is that of the generator state.
    assert len(set(device.query("select hash from scans")["hash"].to_pylist())) == 3


def test_a_write_through_a_pointer_on_a_device(out):
    with use_device_code_path(), record_strictly(out):
        source, target = torch.full((99,), -1.0).log(), torch.zeros(99)
        ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)
        target.sum().item()
    assert [entry.op.type for entry in opscope.find_nan(out).path] == ["aten.log", "native.pointer_write", "aten.sum"]


class FakeCudaGraph:
    """A stub of `torch.cuda.CUDAGraph`. test_cuda.py tests the real class, which needs a GPU."""

    def capture_begin(self):
        pass

    def capture_end(self):
        pass

    def replay(self):
        pass


@pytest.mark.parametrize(("steps", "gap_count"), [("0-1", 1), ("0", 0)])
def test_the_replay_of_a_graph_in_a_selected_step_is_a_gap(out, monkeypatch, steps, gap_count):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", FakeCudaGraph)
    with opscope.record(out, steps=steps) as recording:
        torch.ones(2).sum()
        recording.step()
        _, line = FakeCudaGraph().replay(), get_current_line()
    assert [f"CUDA graph at test_device_recording.py:{line}" in gap for gap in list_coverage_gaps(out)] == [
        True
    ] * gap_count


def test_the_device_is_not_accessed_during_graph_capture(out, monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", FakeCudaGraph)
    with use_device_code_path() as patch, record_strictly(out) as recording:
        torch.ones(99)
        (graph := FakeCudaGraph()).capture_begin()
        with patch.context() as capture_patch:
            capture_patch.setattr(transfer_channel.TransferChannel, "collect_batches", raise_out_of_memory)
            recording.start().capture.collect_finished_device_scans()
            recording.step()
        graph.capture_end()
    assert not opscope.open_run(out).notes
    assert query_column(out, "select l2 * l2 from scans") == [pytest.approx(99)]


def test_the_size_cap_counts_bytes_of_pending_transfers(out):
    with use_device_code_path() as patch, record_strictly(out, tensors=True, max_size="1MB"):
        patch.setattr(transfer_channel, "BATCH_BYTES", 8 << 20)
        for _ in range(8):
            torch.randn(50_000)
    assert query_column(out, "select count(data) from scans where l2 between 200 and 250") == [4]


def test_nan_origin_and_rule_hits_match_the_host(tmp_path):
    host, device = record_on_host_and_device(
        tmp_path, lambda: train_steps(build_small_net(), 2, nan_step=1), watch=["harmful_nan", "max > 1.5"]
    )
    hit_summaries = [[(hit.rule, hit.step, hit.op, hit.count, hit.saved) for hit in run.hits] for run in (host, device)]
    assert hit_summaries[0] == hit_summaries[1] and len({hit[0] for hit in hit_summaries[1]}) == 2
    origins = [opscope.find_nan(run).origin for run in (host, device)]
    assert origins[0].id == origins[1].id and origins[1].type == "aten.log"


def test_the_flight_recorder_has_the_scans_of_the_step_that_crashed(out):
    with use_device_code_path(), pytest.raises(ZeroDivisionError), opscope.record(out, flight=1):
        train_steps(build_small_net(), 2)
        torch.full((99,), 7.0).neg()
        raise ZeroDivisionError
    assert find_operators(out, "aten.neg")[0].outputs[0].stats.max == -7


def test_a_write_through_numpy_is_detected(out):
    with use_device_code_path(), record_strictly(out):
        x = torch.ones(99)
        shared = x.numpy()
        x.sin()
        shared[5] = 3
        x.cos()
    assert [find_operators(out, name)[0].inputs[0].origin for name in ("aten.sin", "aten.cos")] == ["output", "changed"]


def test_only_step_ends_and_host_reads_wait_for_scans(out):
    waits = []
    with use_device_code_path() as patch:
        original_wait = scan_scheduler.DeviceScanScheduler.wait_for_scans
        patch.setattr(
            scan_scheduler.DeviceScanScheduler,
            "wait_for_scans",
            lambda *args: (waits.append(args), original_wait(*args)),
        )
        with record_strictly(out, tensors=True):
            train_steps(build_small_net(), 2)
    assert len(waits) == 5  # two steps, two calls of `item`, and the end


def test_a_slow_device_uses_a_bounded_number_of_buffers(monkeypatch):
    class PendingEvent(torch.cpu.Event):
        def query(self):
            return False

    monkeypatch.setattr(torch.cpu, "Event", PendingEvent)
    monkeypatch.setattr(transfer_channel, "BATCH_BYTES", 256)
    waits, received, sent = [], [], torch.randint(256, (3, 5 * 256), dtype=torch.uint8)
    device_channel = transfer_channel.TransferChannel(
        torch.device("cpu"), torch.cpu.current_stream(), waits.append, contextlib.nullcontext
    )
    for data_bytes in sent:
        transfer = transfer_channel.TensorTransfer(lambda _, elements: received.append(elements.tolist()))
        device_channel.copy_tensor_to_staging_buffer(transfer.element_chunks, data_bytes)
        device_channel.append_transfer_to_open_batch(transfer)
    assert (len(waits), len(received)) == (15 - transfer_channel.MAX_IN_FLIGHT_BATCHES, 1)
    device_channel.submit_batch()
    device_channel.collect_batches(0)
    assert received == sent.tolist()
    assert len(set(waits)) == transfer_channel.MAX_IN_FLIGHT_BATCHES


def test_scan_operators_are_invisible_to_other_dispatch_modes(out):
    class OperatorLoggingMode(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            dispatched_ops.append(op)
            return op(*args, **(kwargs or {}))

    def run_program():
        torch.manual_seed(0)
        with OperatorLoggingMode(), torch.autocast("cpu"), torch.device("cpu"):
            return get_tensor_bits(torch.randn(9, 9) @ torch.randn(9, 9) + torch.rand(9))

    dispatched_ops = []
    expected, unrecorded_count = run_program(), len(dispatched_ops)
    with use_device_code_path(), record_strictly(out):
        assert run_program() == expected
    assert dispatched_ops[unrecorded_count:] == dispatched_ops[:unrecorded_count]


@pytest.mark.filterwarnings("ignore::FutureWarning", "error::torch.jit.TracerWarning")
def test_a_jit_trace_contains_no_scan_operators(out):
    def trace_node_kinds():
        return [
            node.kind() for node in torch.jit._trace.trace(build_small_net(), torch.ones(30, 4)).inlined_graph.nodes()
        ]

    with use_device_code_path(), record_strictly(out):
        kinds = trace_node_kinds()
    assert kinds == trace_node_kinds()


def test_triton_scans_a_recorded_operator(out):
    x = torch.arange(2000.0).view(40, 50)
    with use_device_code_path("triton"), record_strictly(out):
        x.T.neg()
    (op,) = find_operators(out, "aten.neg")
    assert (op.outputs[0].stats.min, op.inputs[0].stats.mean) == (-1999, pytest.approx(999.5))
    assert not opscope.open_run(out).notes
    assert not query_rows(out, "from values where origin = 'changed'")


def test_a_device_without_float64_transfers_integer_tensors_to_the_host(tmp_path, monkeypatch):
    monkeypatch.setattr(scan_launcher, "DEVICES_WITHOUT_FLOAT64", ("cpu",))
    monkeypatch.delitem(tensor_scan_without_triton.FLOAT_DTYPES_BY_SIZE, 8)
    assert_same_scans(
        *record_on_host_and_device(tmp_path, lambda: (torch.arange(1 << 40, (1 << 40) + 999) * 3).float())
    )


@pytest.mark.parametrize(
    "method, patched_path, expected_text",
    [
        ("triton", "opscope.scan.device.triton_kernel.scan_chunk.run", "so plain operators scan there"),
        (
            "operators",
            "opscope.adapters.pytorch.device.tensor_scan_without_triton._compute_block_statistics_and_hash",
            "are copied to the host",
        ),
    ],
)
def test_a_scan_failure_falls_back_without_data_loss(out, method, patched_path, expected_text):
    with use_device_code_path(method) as patch, record_strictly(out, tensors=True):
        patch.setattr(patched_path, raise_out_of_memory)
        torch.ones(3).neg()
        torch.ones(999).neg()
    (note,) = opscope.open_run(out).notes
    assert expected_text in note and "out of memory" in note
    for op in find_operators(out, "aten.neg"):
        assert op.outputs[0].stats.mean == op.outputs[0].numpy().mean() == -1


def test_a_device_failure_drops_only_pending_scans(out):
    with use_device_code_path() as patch, record_strictly(out) as recording:
        patch.setattr(transfer_channel.TransferChannel, "submit_batch", raise_out_of_memory)
        torch.ones(3).neg()
        recording.step()
        torch.ones(3).neg()
    assert [op.outputs[0].stats is None for op in find_operators(out, "aten.neg")] == [True, False]
    assert any("have no statistics" in note for note in opscope.open_run(out).notes)


def test_a_job_that_forks_and_hangs_and_is_killed_has_its_scans(tmp_path, out):
    program = """
        import os, sys, time, torch, opscope
        from opscope.adapters.pytorch.tracing import tensor_storage_resolver
        tensor_storage_resolver.HOST_READABLE_DEVICES = ()
        with opscope.record(sys.argv[1], tensors=True):
            torch.full((9,), 2.0).neg()
            if not os.fork():
                sys.exit()
            os.wait()
            time.sleep(1.5)
            assert "triton" not in sys.modules
            os.kill(os.getpid(), 9)
    """
    assert subprocess.run([sys.executable, write_script(tmp_path, program), out]).returncode == -signal.SIGKILL
    assert query_column(out, "select max from scans order by id") == [2, -2]
    assert find_operators(out, "aten.neg")[0].outputs[0].numpy().sum() == -18
