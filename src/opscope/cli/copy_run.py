"""The `opscope copy` command."""

import shlex
from typing import Annotated

import typer

from opscope.text.warnings_and_progress import print_warning


def run_copy_command(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A run's directory or URL.", show_default=False)],
    destination: Annotated[
        str, typer.Argument(metavar="DESTINATION", help="A new or empty directory or URL.", show_default=False)
    ],
) -> None:
    """Copy a run to or from object storage, such as s3://bucket/runs/a."""
    from opscope.store.run_copy import copy_run

    quoted_path = shlex.quote(str(copy_run(source, destination).path))
    print_warning(f"copied the run to {quoted_path}. Next: opscope show {quoted_path}")
