"""Control the viewer in a real headless Chromium."""

import contextlib
import shutil
import signal
import subprocess
import sys

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM_PATH = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
needs_chromium = pytest.mark.skipif(not CHROMIUM_PATH, reason="there is no chromium on PATH")
LAPTOP_VIEWPORT = {"width": 1366, "height": 768}


@contextlib.contextmanager
def launch_chromium():
    with (
        sync_playwright() as playwright,
        contextlib.closing(playwright.chromium.launch(executable_path=CHROMIUM_PATH)) as browser,
    ):
        yield browser


@contextlib.contextmanager
def open_page(browser, url, **options):
    """Yield the page at `url`. On exit, fail if it logged an error or requested anything outside `url`."""
    with browser.new_context(viewport=LAPTOP_VIEWPORT, **options) as context:
        page, problems, base_url = context.new_page(), [], url.partition("#")[0]
        page.on("console", lambda message: message.type in ("error", "warning") and problems.append(message.text))
        page.on("pageerror", problems.append)
        page.on("dialog", problems.append)
        page.on(
            "request",
            lambda request: request.url.startswith((base_url, "data:", "blob:")) or problems.append(request.url),
        )
        page.goto(url)
        yield wait_until_rendered(page)
        assert not problems


def wait_until_rendered(page):
    """Wait until `page` has rendered its current URL and every chart, and return it."""
    page.evaluate(
        """async () => {
            do await new Promise((resolve) => setTimeout(resolve, 40));
            while (document.querySelector("[aria-busy], .loading"));
        }"""
    )
    return page


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)
        wait_until_rendered(page)


@contextlib.contextmanager
def start_viewer_process(*arguments, **options):
    """Start `opscope view` or `opscope debug --view`. Yield the process and the URL that it printed."""
    command_line = [sys.executable, "-m", "opscope", *map(str, arguments)]
    # A shell starts a background job with SIGINT ignored, and the viewer would inherit that disposition.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command_line, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process, process.stdout.readline().split()[-1]
        finally:
            process.kill()
