"""An ordered map on a small thread pool, with bounded prefetching."""

import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

_THREAD_NAME_PREFIX = "opscope-reader"
DEFAULT_THREAD_COUNT = min(os.cpu_count() or 1, 4)
"""It is small because each thread holds a segment or a rank in memory, and the threads share the GIL."""


def start_tasks_with_bounded_lookahead[Task, Pending](
    start_task: Callable[[Task], Pending], tasks: Iterable[Task], max_pending: int
) -> Iterator[Pending]:
    """Yield `start_task(task)` for each task in order, after up to `max_pending` later tasks have been started."""
    pending: deque[Pending] = deque()
    for task in tasks:
        pending.append(start_task(task))
        if len(pending) > max_pending:
            yield pending.popleft()
    while pending:
        yield pending.popleft()


def map_in_threads[Task, Result](
    function: Callable[[Task], Result], tasks: Iterable[Task], thread_count: int = DEFAULT_THREAD_COUNT
) -> Iterator[Result]:
    """Yield `function(task)` for each task in order. A single task, or a nested call, runs on the caller's thread."""
    remaining_tasks = iter(tasks)
    first_tasks = list(itertools.islice(remaining_tasks, 2))
    # A recording may end during interpreter shutdown, when thread pools reject new work.
    is_exiting = not threading.main_thread().is_alive()
    if (
        min(len(first_tasks), thread_count) < 2
        or is_exiting
        or threading.current_thread().name.startswith(_THREAD_NAME_PREFIX)
    ):
        yield from map(function, itertools.chain(first_tasks, remaining_tasks))
        return
    pool = ThreadPoolExecutor(thread_count, _THREAD_NAME_PREFIX)
    try:
        for future in start_tasks_with_bounded_lookahead(
            lambda task: pool.submit(function, task), itertools.chain(first_tasks, remaining_tasks), thread_count
        ):
            yield future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
