"""The `opscope view` command."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from opscope.cli import output

PortOption = Annotated[int, typer.Option(min=0, max=65535, help="The page's port.", show_default="any free port")]


def print_viewer_url(url: str) -> None:
    print(f"Open {url}", flush=True)


def run_view_command(
    run: output.RunPathArgument,
    other: Annotated[
        Path | None, typer.Argument(metavar="[SUSPECT]", help="A second run, to compare with the first.")
    ] = None,
    port: PortOption = 0,
    host: Annotated[
        str,
        typer.Option(help="The address to listen on. Except on loopback, others on the network can read the traffic."),
    ] = "127.0.0.1",
    mapping: Annotated[Path | None, typer.Option(metavar="FILE", help="As for compare.")] = None,
    rtol: Annotated[float | None, typer.Option(help="As for compare.")] = None,
    atol: Annotated[float | None, typer.Option(help="As for compare.")] = None,
) -> None:
    """Serve a page that shows where a NaN originated, or where two runs diverge. Press Ctrl-C to stop."""
    from opscope.viewer import server

    with server.view(run, other, host=host, port=port, mapping=mapping, rtol=rtol, atol=atol) as viewer:
        print_viewer_url(viewer.url)
        with contextlib.suppress(KeyboardInterrupt):
            viewer.wait()
