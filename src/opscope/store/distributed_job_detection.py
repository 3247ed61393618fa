"""Detect the distributed job that a process belongs to, and its rank, without communication between ranks."""

import hashlib
import os
import re
import sys
import threading
import traceback
import uuid
from typing import Any, NamedTuple

from opscope.store.process_identity import get_host_id, get_unique_process_id

# A task of these launchers may start one worker for each device, and the workers inherit the task's rank.
_TASK_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("NODE_RANK", "WORLD_SIZE"),
)
_NODE_VARIABLES = ("GROUP_RANK", *(name for name, _ in _TASK_VARIABLES))
_JOB_VARIABLES = ("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "PMIX_NAMESPACE", "MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE")
_inherited_groups: list[Any] = []


class JobLaunch(NamedTuple):
    """The identity of the job that started this process, and the process's rank in it."""

    id: str
    """Shared by the ranks of one job. A later launch with the same environment has the same id."""
    rank: int
    rank_source: str | None = "environment"
    """The source of the rank: `process_group`, `environment`, `local` (an index on this node), `task`, or None."""
    world_size: int | None = None
    launcher: str | None = None
    """The same for all workers that one torchrun agent or one `spawn` call starts, and for no others."""
    node: str = ""
    """The key under which the manifest stores `launcher`."""
    is_elastic: bool = False
    job: str | None = None
    """The scheduler's or the rendezvous's name for the job, which a restart keeps."""
    requeue_count: int = 0


def _read_integer_variable(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0


def _get_default_process_group() -> Any:
    distributed = sys.modules.get("torch.distributed")
    return distributed.group.WORLD if distributed and getattr(distributed, "is_initialized", bool)() else None


def _record_fork_inherited_process_group() -> None:
    if (group := _get_default_process_group()) is not None:
        _inherited_groups.append(group)


os.register_at_fork(after_in_child=_record_fork_inherited_process_group)


def get_process_group_rank_and_size() -> tuple[int, int] | None:
    """Return the rank and the size of the default process group, if this process has joined one with other ranks."""
    group = _get_default_process_group()
    if group is None or group.size() < 2 or any(group is inherited for inherited in _inherited_groups):
        return None
    return int(group.rank()), int(group.size())


def _find_torch_spawn_index_on_stack() -> int | None:
    """Return this process's index in `torch.multiprocessing.spawn`, which is available only as an argument on the
    stack.
    """
    for frame, _ in traceback.walk_stack(sys._current_frames().get(threading.main_thread().ident or 0)):
        function = frame.f_globals.get("__name__"), frame.f_code.co_name
        if function == ("torch.multiprocessing.spawn", "_wrap"):
            return int(frame.f_locals["i"])
        if function == ("multiprocessing.process", "_bootstrap"):  # The frames beyond it are the parent's.
            break
    return None


def _detect_rank_and_world_size(spawn_index: int | None, reads_environment: bool) -> tuple[int, str | None, int | None]:
    """Return the rank, its source and the world size."""
    if group_rank := get_process_group_rank_and_size():
        return group_rank[0], "process_group", group_rank[1]
    environment = os.environ if reads_environment else {}
    if (world_size := _read_integer_variable("WORLD_SIZE")) > 1:
        if environment.get("RANK", "").isdecimal():
            return _read_integer_variable("RANK"), "environment", world_size
        if environment.get("LOCAL_RANK", "").isdecimal() and spawn_index is None:  # Lightning sets no RANK.
            return _read_integer_variable("LOCAL_RANK"), "local", world_size
    if spawn_index is not None:
        return spawn_index, "local", None
    for rank_name, size_name in _TASK_VARIABLES:
        if environment.get(rank_name, "").isdecimal() and _read_integer_variable(size_name) > 1:
            return _read_integer_variable(rank_name), "task", _read_integer_variable(size_name)
    return 0, None, None


def _compute_launcher_id(spawn_index: int | None, source: str | None) -> str | None:
    if "TORCHELASTIC_RESTART_COUNT" in os.environ:
        # The agent makes one temporary log directory for all its attempts, unless its logs go to /dev/null.
        match = re.match(r"(.+)/attempt_[0-9]+/", os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
        return match[1] if match else get_unique_process_id(os.getppid())
    process_module = sys.modules.get("multiprocessing.process")
    if process_module is None or (parent := process_module.parent_process()) is None:
        return None
    if spawn_index is None or os.environ.get("TORCH_MP_PARALLEL_START") == "1":
        return get_unique_process_id(parent.pid) if source in ("task", "local") else None
    # multiprocessing numbers a parent's children consecutively, so this difference identifies one `spawn` call.
    return f"{get_unique_process_id(parent.pid)}-{process_module.current_process()._identity[-1] - spawn_index}"


def _hash_values(*values: object) -> str:
    return hashlib.sha256(repr(list(values)).encode()).hexdigest()[:32]


def hash_rank_environment_variables() -> str:
    """Hash the rank and job environment variables. A child with its parent's hash has only inherited the parent's
    rank.
    """
    return _hash_values(*map(os.environ.get, ("RANK", "LOCAL_RANK", *_NODE_VARIABLES, *_JOB_VARIABLES)))


def detect_distributed_job_and_rank(reads_environment: bool = True) -> JobLaunch:
    """Describe this process's job. A rank in the environment is ignored unless `reads_environment` is set."""
    spawn_index = _find_torch_spawn_index_on_stack()
    rank, source, world_size = _detect_rank_and_world_size(spawn_index, reads_environment)
    rendezvous_id = os.environ.get("TORCHELASTIC_RUN_ID", "none")
    return JobLaunch(
        id=_hash_values(*map(os.environ.get, _JOB_VARIABLES)) if source else uuid.uuid4().hex,
        rank=rank,
        rank_source=source,
        world_size=world_size,
        launcher=_compute_launcher_id(spawn_index, source),
        node=_hash_values(get_host_id(), *map(os.environ.get, _NODE_VARIABLES)),
        is_elastic="TORCHELASTIC_RESTART_COUNT" in os.environ,
        job=os.environ.get("SLURM_JOB_ID") or (None if rendezvous_id == "none" else rendezvous_id),
        requeue_count=_read_integer_variable("SLURM_RESTART_COUNT"),
    )
