"""The `opscope import` command."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from opscope.text.plurals_and_suggestions import format_count
from opscope.text.warnings_and_progress import print_warning


def run_import_command(
    dump: Annotated[Path, typer.Argument(metavar="DUMP", help="Another tool's dump.", show_default=False)],
    out: Annotated[Path, typer.Option("-o", "--out", metavar="RUN", help="The output directory for the run.")],
    tensors: Annotated[bool, typer.Option(help="Copy the tensors as well as their statistics.")] = True,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace an existing run in the output directory.")
    ] = False,
    ieb_numbering: Annotated[
        str | None, typer.Option(metavar="RELEASE", help="The OpenVINO release that wrote the .ieb files: 2024.6.")
    ] = None,
    device_layout: Annotated[
        bool, typer.Option("--device-layout", help="Keep tensors in the device's layout, padding included.")
    ] = False,
    skip_damaged: Annotated[
        bool, typer.Option("--skip-damaged", help="Skip damaged files instead of failing.")
    ] = False,
) -> None:
    """Convert a dump of MindSpore, Ascend, OpenVINO or msprobe, or a directory of arrays, into a run."""
    from opscope.formats.importer import api

    run = api.import_dump(
        dump, out, tensors=tensors, overwrite=overwrite, ieb_numbering=ieb_numbering, device_layout=device_layout,
        skip_damaged=skip_damaged,
    )  # fmt: skip
    for note in run.notes:
        print_warning(note)
    operator_count, quoted_path = sum(map(len, run.iter_table_chunks("ops", ["id"]))), shlex.quote(str(out))
    formatted_count = format_count(operator_count, "operator")
    print_warning(
        f"imported {formatted_count} of a {run.metadata['dump']} into {quoted_path}. Next: opscope show {quoted_path}"
    )
