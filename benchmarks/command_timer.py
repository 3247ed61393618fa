"""Measure the wall time and the peak memory of a subprocess."""

import os
import statistics
import subprocess
import time


def measure_subprocess(command, repeats=1):
    """Run `command` `repeats` times. Return the median seconds, the peak megabytes, and the first line of its output.

    A child inherits its parent's peak memory, so the caller must not have imported a framework.
    """
    durations = []
    for _ in range(repeats):
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
            first_line = process.stdout.read().partition("\n")[0]
            _, status, usage = os.wait4(process.pid, 0)
        durations.append(time.perf_counter() - start)
        if os.waitstatus_to_exitcode(status) > 1:
            raise RuntimeError(f"{command} failed")
    return statistics.median(durations), usage.ru_maxrss * 1024 / 1e6, first_line
