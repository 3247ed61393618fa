"""Time the viewer's first screen on a run of a thousand operators and on one of a million, and browse a 1 GB tensor.

The clock runs from the command's start until the verdict and its plot are drawn in Chromium, which is already open.
"""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import torch
from playwright.sync_api import sync_playwright

import opscope

MAX_LATENCY_RATIO = 2.0
REPEATS = 5


def record_nan_run(output_directory, operator_count):
    """Record a training run that produces a NaN in its second-to-last step, and return its operator count."""
    torch.manual_seed(0)
    net = torch.nn.Sequential(*(layer for _ in range(4) for layer in (torch.nn.Linear(8, 8), torch.nn.Tanh())))
    optimizer = torch.optim.Adam(net.parameters())

    def run_step(x):
        loss = net(x.log()).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    with opscope.record(output_directory) as recording:
        while recording.operators < operator_count - 300:
            run_step(torch.rand(4, 8) + 1)
        run_step(torch.rand(4, 8) - 0.5)
        run_step(torch.rand(4, 8) + 1)
    return recording.operators


@contextmanager
def start_viewer(run):
    with subprocess.Popen([sys.executable, "-m", "opscope", "view", run], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout.readline().split()[-1]
        finally:
            process.kill()


def read_peak_megabytes(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1000


def measure_start_page(browser, run):
    with browser.new_context() as context:
        page, start = context.new_page(), time.perf_counter()
        with start_viewer(run) as (process, url):
            page.goto(url)
            page.evaluate(
                """async () => {
                    while (!document.querySelector(".chart:not([aria-busy])"))
                        await new Promise((wake) => setTimeout(wake, 10));
                }"""
            )
            assert "NaN originated in aten.log" in page.inner_text("h1")
            return time.perf_counter() - start, read_peak_megabytes(process)


def measure_tensor_routes(output_directory):
    data = torch.randn(16384, 16384)
    with opscope.record(output_directory, tensors=True, io="outputs"):
        data.exp_()
    with start_viewer(output_directory) as (process, url):
        for route in ("tensor", "values", "plane", "histogram", "find"):
            start = time.perf_counter()
            size = len(urllib.request.urlopen(f"{url}api/{route}?id=1&what=largest").read())
            print(f"1 GB tensor, {route:10} {time.perf_counter() - start:6.2f} s {size / 1000:8.1f} kB")
        print(f"1 GB tensor, peak memory {read_peak_megabytes(process):.0f} MB")


def main():
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
        runs = {
            record_nan_run(Path(directory, str(size)), size): Path(directory, str(size)) for size in (1_000, 1_000_000)
        }
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        rounds = [[measure_start_page(browser, run) for run in runs.values()] for _ in range(REPEATS)]
        medians = [
            [statistics.median(samples) for samples in zip(*run_measurements, strict=True)]
            for run_measurements in zip(*rounds, strict=True)
        ]
        for operators, (seconds, megabytes) in zip(runs, medians, strict=True):
            print(f"first screen of {operators:9,} operators {seconds:6.2f} s {megabytes:6.0f} MB")
        ratio = medians[1][0] / medians[0][0]
        print(f"ratio {ratio:.2f}, target {MAX_LATENCY_RATIO}")
        measure_tensor_routes(Path(directory, "large"))
    return ratio > MAX_LATENCY_RATIO


if __name__ == "__main__":
    sys.exit(main())
