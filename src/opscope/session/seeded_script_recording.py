"""Record a script whose global random number generators start from a given seed.

This module is run as a program. Its arguments are OPTIONS_JSON SEED SCRIPT [ARGS]...
"""

import atexit
import json
import random
import sys
from pathlib import Path

from opscope.adapters.random_seeds import seed_framework
from opscope.backend.adapter_protocol import Adapter
from opscope.recording.options import RecordingOptions, deserialize_options
from opscope.recording.script_runner import ScriptRunner
from opscope.session.api import Recording


class SeededRecording(Recording):
    """Seeds each library when it is imported, so that a seed that the script sets takes precedence."""

    def __init__(self, options: RecordingOptions, main_path: Path, seed: int) -> None:
        super().__init__(options, main_path)
        self._seed = seed

    def attach_frameworks(self) -> None:
        random.seed(self._seed)
        self.patches.call_after_import("numpy.random", lambda: sys.modules["numpy.random"].seed(self._seed))
        super().attach_frameworks()

    def _install_additional_hooks(self, framework: str, adapter: Adapter) -> None:
        seed_framework(framework, self._seed)


def _record_script(options_json: str, seed: str, *command: str) -> None:
    program = ScriptRunner(list(command))
    recording = SeededRecording(deserialize_options(json.loads(options_json)), program.user_code_path, int(seed))
    atexit.register(lambda: recording.close(failed=program.has_failed))
    recording.__enter__()
    program.run_program()


if __name__ == "__main__":
    # The script replaces __main__, so use an imported copy of this module.
    from opscope.session import seeded_script_recording

    seeded_script_recording._record_script(*sys.argv[1:])
