"""Record a script or a function with torch.compile disabled, or with each compiled graph checked.

Run as a module, this records a script on one target. The arguments are TARGET RUN REPRODUCER SEED SCRIPT [ARGS]...
"""

import atexit
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from opscope.backend.adapter_protocol import Adapter
from opscope.recording.options import RecordingOptions
from opscope.recording.script_runner import ScriptRunner
from opscope.session.api import Recording

if TYPE_CHECKING:
    from opscope.adapters.pytorch.compiler.eager_and_inductor_target_hooks import (
        CompileTargetHooks,
        RepeatableFunctionCall,
    )


class CompileTargetRecording(Recording):
    """A recording of a PyTorch program on one target, such as eager or inductor."""

    records_children = False  # Child processes would run without this target's compiler settings.

    def __init__(
        self,
        target: str,
        output_directory: Path,
        reproducer_path: Path | None,
        seed: int | None,
        main_path: Path | None,
    ) -> None:
        super().__init__(RecordingOptions(out=str(output_directory)), main_path)
        self._target_arguments, self._seed = (target, reproducer_path), seed
        self.compile_target: CompileTargetHooks | None = None

    def _install_additional_hooks(self, framework: str, adapter: Adapter) -> None:
        if framework == "torch":
            from opscope.adapters.pytorch.adapter import PyTorchAdapter
            from opscope.adapters.pytorch.compiler import eager_and_inductor_target_hooks

            assert isinstance(adapter, PyTorchAdapter)
            self.compile_target = eager_and_inductor_target_hooks.CompileTargetHooks(
                adapter.tracer, self.patches, *self._target_arguments
            )
            if self._seed is not None:
                eager_and_inductor_target_hooks.seed_all_random_generators(self._seed)

    def close(self, failed: bool = False) -> bool:
        if self.compile_target and self.is_on:
            self.compile_target.write_results()
        return super().close(failed)


def record_function(
    call: "RepeatableFunctionCall", target: str, output_directory: Path, reproducer_path: Path | None
) -> None:
    recording = CompileTargetRecording(target, output_directory, reproducer_path, None, None)
    with call.preserve_state(), recording:
        assert recording.compile_target
        call.run_forward_and_backward(recording.compile_target)


def _record_script(target: str, output_directory: str, reproducer_path: str, seed: str, *script_arguments: str) -> None:
    program = ScriptRunner(list(script_arguments))
    recording = CompileTargetRecording(
        target,
        Path(output_directory),
        Path(reproducer_path) if reproducer_path else None,
        int(seed),
        program.user_code_path,
    )
    atexit.register(lambda: recording.close(failed=program.has_failed))
    recording.__enter__()
    program.run_program()


if __name__ == "__main__":
    # The script replaces __main__, so use an imported copy of this module.
    from opscope.session import compile_target_recording

    compile_target_recording._record_script(*sys.argv[1:])
