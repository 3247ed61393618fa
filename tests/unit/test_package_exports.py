"""The lazy exports of `opscope`, and the callbacks that importing it installs."""

import subprocess
import sys

import opscope


def test_every_export_resolves():
    assert {"record", "summary", "OpscopeError"} <= set(opscope.__all__)
    assert all(getattr(opscope, name) for name in opscope.__all__)


def test_a_child_session_has_the_callbacks_without_loading_higher_layers():
    code = """
import sys
import opscope.session.child_process_session
from opscope.recording.watchpoint_injected_dependencies import WatchpointCallbacks
assert callable(WatchpointCallbacks.find_harmful_nan_hit) and callable(WatchpointCallbacks.pause_at_hit)
assert not {"numpy", "opscope.analysis", "opscope.debugger", "opscope.report"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
