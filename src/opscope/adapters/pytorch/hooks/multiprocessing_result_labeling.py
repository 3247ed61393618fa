"""Label each tensor that a child process sends through multiprocessing as a result of that process, like a printed
one.
"""

from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from opscope.adapters.pytorch.tracing.dispatch_tracer import DispatchTracer
from opscope.recording.reversible_monkey_patches import PatchStack
from opscope.store.schema import AnnotationRow


def install_multiprocessing_send_hook(tracer: DispatchTracer, patches: PatchStack) -> None:
    reducers = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
    original, recorder = reducers[torch.Tensor], tracer.recorder

    def label_tensor_sent_to_other_process(tensor: torch.Tensor) -> None:
        recorder.record_tensor_read_outside_operator(
            tracer.tensor_resolver.resolve_tensor_to_storage_ref(tensor), AnnotationRow("read", "send")
        )

    def label_and_pickle_sent_tensor(tensor: torch.Tensor) -> Any:
        if not recorder.is_recording:
            return original(tensor)
        with tracer.suspend_tracing():  # Moving the tensor to shared memory is not part of the program.
            recorder.call_locked_with_error_handling(label_tensor_sent_to_other_process, tensor)
            return original(tensor)

    ForkingPickler.register(torch.Tensor, label_and_pickle_sent_tensor)
    patches.callback(ForkingPickler.register, torch.Tensor, original)
