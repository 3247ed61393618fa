"""Store this process's rank in the default process group, which may be created after the recording began."""

from collections.abc import Callable
from typing import Any

import torch

from opscope.adapters.pytorch.private_api import UPDATE_DEFAULT_PROCESS_GROUP
from opscope.recording.recorder import Recorder
from opscope.recording.reversible_monkey_patches import PatchStack
from opscope.store.distributed_job_detection import get_process_group_rank_and_size


def install_process_group_hook(recorder: Recorder, patches: PatchStack) -> None:
    def store_group_rank() -> None:
        if "group_rank" not in recorder.writer.metadata and (group_rank := get_process_group_rank_and_size()):
            recorder.writer.update_metadata(group_rank=group_rank[0], group_size=group_rank[1])

    def update_default_group_and_store_rank(update: Callable[..., None], *args: Any) -> None:
        update(*args)
        recorder.call_locked_with_error_handling(store_group_rank)

    if torch.distributed.is_available():
        # Programs import `init_process_group` by name, so a wrapper of that function would be missed.
        UPDATE_DEFAULT_PROCESS_GROUP.wrap_function(patches, update_default_group_and_store_rank)
        recorder.call_locked_with_error_handling(store_group_rank)
