"""A recorded program receives its signals and ends as it does without opscope."""

import pytest
from support.run_helpers import run_cli, write_script

import opscope

BLOCKS_SIGTERM = """
import os, signal, time, torch
torch.ones(4).sum().item()
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
torch.ones(1 << 16).cumsum(0).sum().item()
os.kill(os.getpid(), signal.SIGTERM)
time.sleep(0.6)
print("pending" if signal.SIGTERM in signal.sigpending() else "lost")
"""


@pytest.mark.parametrize("options", [[], ["--tensors"]], ids=["statistics", "tensors"])
def test_a_blocked_signal_stays_pending(tmp_path, out, options):
    # OMP_NUM_THREADS=1 keeps the program's libraries from starting a thread that could receive the signal.
    completed = run_cli(
        "record", "-o", out, *options, write_script(tmp_path, BLOCKS_SIGTERM), env={"OMP_NUM_THREADS": "1"}
    )
    assert (completed.returncode, completed.stdout) == (0, "pending\n")


@pytest.mark.parametrize(("status", "expected_verdict"), [(0, "clean"), (3, "inconclusive")])
def test_an_immediate_exit_closes_the_run(tmp_path, out, status, expected_verdict):
    program = write_script(tmp_path, f"import os, torch\ntorch.ones(4).sum().item()\nos._exit({status})")
    assert run_cli("record", "-o", out, program).returncode == status
    assert (opscope.open_run(out).state, opscope.find_nan(out).verdict) == ("complete", expected_verdict)
