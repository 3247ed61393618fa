"""The hook that runs a callback before `os._exit`."""

import os

import pytest

from opscope.recording.reversible_monkey_patches import PatchStack
from opscope.session.os_exit_hook import install_exit_hook


@pytest.mark.parametrize(("status", "failed"), [(0, False), (3, True)])
def test_the_callback_runs_before_the_exit(monkeypatch, status, failed):
    calls = []
    monkeypatch.setattr(os, "_exit", lambda status: calls.append(("exit", status)))
    with PatchStack() as patches:
        install_exit_hook(patches, lambda failed: calls.append(("callback", failed)))
        os._exit(status)
    assert calls == [("callback", failed), ("exit", status)]


def test_the_process_exits_if_the_callback_raises(monkeypatch):
    statuses = []
    monkeypatch.setattr(os, "_exit", lambda status: statuses.append(status))
    with PatchStack() as patches, pytest.raises(ZeroDivisionError):
        install_exit_hook(patches, lambda failed: 1 / 0)
        os._exit(0)
    assert statuses == [0]
