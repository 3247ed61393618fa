"""Executors that run the tasks of an analysis on local threads or on a Ray cluster."""

import logging
import os
import socket
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from urllib.parse import urlsplit

from opscope.errors import OpscopeError, UsageError, require_packages
from opscope.store.parallel_map import map_in_threads, start_tasks_with_bounded_lookahead

_MAX_TASK_RETRIES = 3
_CONNECT_TIMEOUT_SECONDS = 10


class TaskExecutor:
    """Runs tasks in this process."""

    def map_tasks[Task, Result](
        self, function: Callable[[Task], Result], tasks: Iterable[Task], *, use_threads: bool = True
    ) -> Iterator[Result]:
        """Yield `function(task)` for each of `tasks`, in order. Only a few results are buffered at a time.

        `function` must be a module-level function, or a `partial` of one. It, the tasks and the results must be
        picklable, and a task may run twice. With `use_threads=False`, a process runs one task at a time. Use that for
        work that holds the GIL, which threads only slow down, and for reruns, which change a framework's global
        settings.
        """
        return map_in_threads(function, tasks) if use_threads else map(function, tasks)


LOCAL_EXECUTOR = TaskExecutor()


def _run_task_capturing_error(function: Callable[[Any], Any], task: Any) -> tuple[Any, OpscopeError | None]:
    """Return `(result, None)` or `(None, error)`. Ray would wrap the message of a raised error in a traceback."""
    try:
        return function(task), None
    except OpscopeError as error:
        return None, error


def _check_cluster_reachable(address: str) -> None:
    """Raise OSError if nothing listens at `address`, where Ray would retry for minutes."""
    if address != "auto":
        url_parts = urlsplit(address if "://" in address else f"//{address}")
        if not (url_parts.hostname and url_parts.port):  # Ray would interpret `local` as a request to start a cluster.
            raise ValueError("the address must be auto, HOST:PORT or ray://HOST:PORT")
        socket.create_connection((url_parts.hostname, url_parts.port), _CONNECT_TIMEOUT_SECONDS).close()


class RayExecutor(TaskExecutor):
    """Runs tasks on a Ray cluster. The connection lasts until the process exits, and an existing one is reused."""

    def __init__(self, address: str) -> None:
        require_packages("--ray", "ray")
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        import ray

        if not ray.is_initialized():
            try:
                _check_cluster_reachable(address)
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            except (OSError, ValueError, RuntimeError) as error:
                raise UsageError(f"cannot join the Ray cluster at {address}: {error}") from error

    def map_tasks[Task, Result](
        self, function: Callable[[Task], Result], tasks: Iterable[Task], *, use_threads: bool = True
    ) -> Iterator[Result]:
        import ray

        remote_function, function_ref = (
            ray.remote(max_retries=_MAX_TASK_RETRIES)(_run_task_capturing_error),
            ray.put(function),
        )
        max_pending = 2 * int(ray.cluster_resources().get("CPU", 1))
        try:
            for result_ref in start_tasks_with_bounded_lookahead(
                lambda task: remote_function.remote(function_ref, task), tasks, max_pending
            ):
                result, error = ray.get(result_ref)
                if error:
                    raise error
                yield result
        except ray.exceptions.RayError as error:
            raise OpscopeError(f"a task failed on the Ray cluster: {error}") from error


def create_executor(ray_address: str | None) -> TaskExecutor:
    """Return an executor for the cluster at `ray_address` (as for `ray.init`), or the local executor for None."""
    if ray_address is not None and not (isinstance(ray_address, str) and ray_address):
        raise UsageError(f"ray cannot be {ray_address!r}: pass a cluster address, such as auto or HOST:6379")
    return RayExecutor(ray_address) if ray_address else LOCAL_EXECUTOR
