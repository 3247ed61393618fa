"""Report each CUDA graph replay as unrecorded work, because no hook observes its kernels."""

import functools
from sys import _getframe

import torch

from opscope.adapters.pytorch.external.kernel_call_wrapper import should_record_launch
from opscope.adapters.pytorch.tracing.dispatch_mode_stack import skip_dynamo_recursively
from opscope.adapters.pytorch.tracing.dispatch_tracer import DispatchTracer
from opscope.recording.reversible_monkey_patches import PatchStack
from opscope.recording.source_location import format_location


def install_cuda_graph_hook(tracer: DispatchTracer, patches: PatchStack) -> None:
    original = torch.cuda.CUDAGraph.replay

    def report_unrecorded_cuda_graph_replay() -> None:
        recorder = tracer.recorder
        if recorder.will_record_next_operator:
            location = format_location(tracer.scope_tracker.get_source_site(_getframe()))
            recorder.add_unobserved_work_note(
                f"The replay of a CUDA graph{location} was not recorded. Record the program without CUDA graphs."
            )
        recorder.invalidate_dataflow()

    @skip_dynamo_recursively
    @functools.wraps(original)
    def replay_cuda_graph_and_report(graph: torch.cuda.CUDAGraph) -> None:
        original(graph)
        if should_record_launch(tracer):
            tracer.recorder.call_locked_with_error_handling(report_unrecorded_cuda_graph_replay)

    patches.patch_attribute_until_closed(torch.cuda.CUDAGraph, "replay", replay_cuda_graph_and_report)
