"""Tests of threads that start before the recording or outlive it."""

import queue
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.run_helpers import build_small_net, find_operators, list_coverage_gaps, record_strictly

import opscope


@pytest.fixture
def pool():
    with ThreadPoolExecutor(1, "old") as executor:
        executor.submit(int).result()
        yield executor


def test_a_nan_on_a_preexisting_thread_is_found(out, pool):
    with record_strictly(out):
        pool.submit(lambda source: (source - 9).log().sum().item(), torch.randn(4)).result()
    origin = opscope.find_nan(out).origin
    assert (origin.type, origin.thread) == ("aten.log", "old_0")


def test_a_preexisting_thread_is_recorded_from_the_middle_of_a_line(out):
    requests, is_waiting = queue.SimpleQueue(), threading.Event()
    thread = threading.Thread(target=lambda: is_waiting.set() or requests.get().cos())
    thread.start()
    is_waiting.wait()
    with record_strictly(out):
        requests.put(torch.ones(2))
        thread.join()
    assert len(find_operators(out, "aten.cos")) == 1


def test_a_preexisting_thread_that_exits_inference_mode_stays_recorded(out):
    requests, is_waiting = queue.SimpleQueue(), threading.Event()

    def process_request():
        with torch.inference_mode():
            is_waiting.set()
            source = requests.get().cos()
        source.sin()

    thread = threading.Thread(target=process_request)
    thread.start()
    is_waiting.wait()
    with record_strictly(out):
        requests.put(torch.ones(2))
        thread.join()
    assert len(find_operators(out, "aten.cos")) == len(find_operators(out, "aten.sin")) == 1


def test_the_step_filter_applies_to_a_preexisting_thread(out, pool):
    net, source = build_small_net(), torch.ones(2, 4)
    with record_strictly(out, steps="1,3", manual_steps=True) as recording:
        for _ in range(5):
            net(pool.submit(source.cos).result())
            recording.step()
    assert [op.step for op in find_operators(out, "aten.cos")] == [1, 3]


def test_an_idle_thread_is_not_a_gap_and_an_active_thread_pops_the_dispatch_mode(out, pool):
    is_finished = threading.Event()
    idle_thread = threading.Thread(target=is_finished.wait)
    idle_thread.start()
    with record_strictly(out):
        pool.submit(torch.ones, 2).result().sum().item()
    assert pool.submit(torch._C._len_torch_dispatch_stack).result() == 0
    is_finished.set()
    idle_thread.join()
    result = opscope.find_nan(out)
    assert (result.origin, list_coverage_gaps(out)) == (None, [])


RELEASES_TOOL_ID = """
import sys, threading, torch, opscope
from concurrent.futures import ThreadPoolExecutor
threading.Thread(target=threading.Event().wait, daemon=True).start()
pool = ThreadPoolExecutor(1)
pool.submit(int).result()
with opscope.record(sys.argv[1]):
    pool.submit(torch.ones, 2).result()
pool.submit(int).result()
assert "opscope" not in map(sys.monitoring.get_tool, range(6))
"""


def test_the_monitoring_tool_id_is_released(out):
    """Runs in a subprocess, because a thread from another test may still have the dispatch mode on its stack."""
    subprocess.run([sys.executable, "-c", RELEASES_TOOL_ID, out], check=True)
