"""The `opscope export` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from opscope.cli import output
from opscope.recording.options import EXPORT_FORMATS
from opscope.text.warnings_and_progress import print_warning


def _create_typer_option(metavar: str, help_text: str) -> Any:
    return typer.Option(metavar=metavar, help=help_text, show_default=False)


def run_export_command(
    run: output.RunPathArgument,
    out: Annotated[Path, typer.Option("-o", "--out", metavar="DIR", help="The output directory.")],
    format: Annotated[str, _create_typer_option("FORMAT", f"One of {', '.join(EXPORT_FORMATS)}.")],
    steps: Annotated[list[str] | None, _create_typer_option("LIST", "These steps: 0,5-8 or 100-.")] = None,
    rank: Annotated[list[str] | None, _create_typer_option("LIST", "These ranks: 0,2-3.")] = None,
    type: Annotated[
        list[str] | None, _create_typer_option("LIST", "These operator types: addmm,relu or conv.*")
    ] = None,
    name: Annotated[list[str] | None, _create_typer_option("REGEX", "Operators whose node name matches.")] = None,
    module: Annotated[list[str] | None, _create_typer_option("REGEX", "Operators whose module path matches.")] = None,
    ids: Annotated[list[str] | None, _create_typer_option("LIST", "The operators with these ids: 120-130.")] = None,
    phase: Annotated[list[str] | None, _create_typer_option("LIST", "These phases: forward,backward.")] = None,
    io: Annotated[str | None, _create_typer_option("SIDE", "Operators' inputs, outputs or both.")] = None,
    content: Annotated[
        str | None, _create_typer_option("WHAT", "For mindspore and csv: tensors, statistics or both.")
    ] = None,
    statistics: Annotated[
        list[str] | None, _create_typer_option("LIST", "For mindspore: the columns, as max,min,md5.")
    ] = None,
    layout: Annotated[
        str | None, _create_typer_option("NAME", "For mindspore: a device layout, such as NC1HWC0.")
    ] = None,
    net_name: Annotated[
        str | None, _create_typer_option("NAME", "For mindspore: the network's directory name. The default is Net.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an existing export in the output directory.")
    ] = False,
    as_json: output.JsonOption = False,
) -> None:
    """Write a run, or another tool's dump, as a MindSpore dump, OpenVINO blobs, arrays or CSV."""
    from opscope.formats.exporter.api import export as export_run

    result = export_run(
        run, out, format=format, steps=steps, rank=rank, type=type, name=name, module=module, ids=ids, phase=phase,
        io=io, content=content, statistics=statistics, layout=layout, net_name=net_name, overwrite=overwrite,
    )  # fmt: skip
    if as_json:
        output.print_json(result.as_json())
    else:
        for line in result.lines():
            print_warning(line)
