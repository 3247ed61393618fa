"""Describe what a recording lacks (an early end, unobserved work), which rules out a clean verdict."""

from opscope.store.coded_user_notes import make_early_stop_note
from opscope.store.run_reader import Run
from opscope.store.stream_reader import StreamReader

_STATE_DESCRIPTIONS = {
    "live": "The recording is still in progress.",
    "killed": "The process was killed before the recording ended.",
    "incomplete": "The recording stopped early.",
}


def describe_incomplete_recording(run: Run, ignores_early_end: bool = False) -> list[str]:
    """Return one sentence for each part of the program that `run` lacks, unless the user's filters excluded it."""
    gaps = []
    for stream in run.process_streams:
        gaps += ([] if ignores_early_end else _describe_early_end(stream)) + stream.unobserved_work
    return list(dict.fromkeys(gaps))


def _describe_early_end(stream: StreamReader) -> list[str]:
    if reason := stream.metadata.get("reason"):
        return [make_early_stop_note(reason).text]
    if stream.state in _STATE_DESCRIPTIONS:
        return [_STATE_DESCRIPTIONS[stream.state]]
    if stream.metadata.get("failed"):
        return [f"The program failed in step {stream.metadata.get('last_step', 0)}."]
    return []
