"""The `opscope compare` command."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from opscope.cli import model_options, output, table_output
from opscope.errors import UsageError

_EXIT_STATUSES = {"diverged": output.EXIT_FOUND, "inconclusive": output.EXIT_INCONCLUSIVE}
_TERMINAL_COLUMNS = [
    *("step", "op", "type", "module", "name", "shape"),
    *("max_abs", "max_rel", "rel_l2", "cosine", "sqnr_db", "max_ulps", "worst"),
]


def run_compare_command(
    reference: Annotated[
        str,
        typer.Argument(
            metavar="REFERENCE",
            help="The reference run, a model file, or a script: 'train.py --port'.",
            show_default=False,
        ),
    ],
    rest: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SUSPECT]", help="The suspect run or script. After --, a script's arguments.", show_default=False
        ),
    ] = None,
    on: Annotated[
        list[str] | None,
        typer.Option(metavar="TARGET", help="For a model or a script, twice: the reference, then the suspect."),
    ] = None,
    inputs: model_options.ModelInputsOption = None,
    sizes: model_options.InputSizesOption = None,
    seed: Annotated[int, typer.Option(min=0, help="The initial seed of scripts, or the seed of random inputs.")] = 0,
    out: Annotated[
        Path | None,
        typer.Option("-o", "--out", metavar="DIR", help="Keep the runs that compare records in this directory."),
    ] = None,
    tensors: Annotated[
        bool, typer.Option("--tensors", help="For a model: record tensors, for an exact table.")
    ] = False,
    weights: Annotated[
        bool | None,
        typer.Option(help="For two scripts: --no-weights stores only activations.", show_default=False),
    ] = None,
    max_size: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help="For two scripts: the size limit of each.", show_default="a quarter of the free space"
        ),
    ] = None,
    rtol: Annotated[float | None, typer.Option(help="Judge by this relative tolerance, not by error budgets.")] = None,
    atol: Annotated[float | None, typer.Option(help="Judge by this absolute tolerance, not by error budgets.")] = None,
    mapping: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A TOML or JSON file that maps names between the runs.")
    ] = None,
    rerun: Annotated[
        bool | None,
        typer.Option(help="Rerun operators even after the first culprit, or never.", show_default="until a culprit"),
    ] = None,
    steps: Annotated[str | None, typer.Option(metavar="LIST", help="Compare only these steps: 0,5-8 or 100-.")] = None,
    exact: Annotated[bool, typer.Option("--exact", help="Name the first operator whose bits differ.")] = False,
    ranks: Annotated[bool, typer.Option("--ranks", help="Compare the replicas on the ranks of one run.")] = False,
    table: table_output.TableOption = False,
    csv: table_output.CsvOption = None,
    parquet: table_output.ParquetOption = None,
    html: output.HtmlOption = None,
    ray: output.RayOption = None,
    as_json: output.JsonOption = False,
) -> None:
    """Report whether two runs or scripts are identical, differ by rounding or diverge, and name the faulty operator.

    Exits with 2 if the comparison is inconclusive.
    """
    from opscope.session.script_launcher import parse_script_command

    is_script = bool(on) and Path(reference).suffix.lower() not in (".onnx", ".xml") and not Path(reference).is_dir()
    if is_script and "inductor" in (on or ()) and (table or csv or parquet):
        raise UsageError("there is no table for a script: the values inside a compiled graph are not recorded")
    # No spinner for a script, which prints its own output.
    runs_script = is_script or any(map(parse_script_command, [reference, *(rest or ())[:1]]))
    with nullcontext() if runs_script else output.show_spinner("Comparing the runs"):
        from opscope.analysis.compare.api import compare as compare_runs
        from opscope.report.compare import render_report

        model_keywords = {
            "on": on,
            "out": out,
            "tensors": tensors,
            **model_options.build_model_input_kwargs(inputs, sizes, seed),
        }
        suspect = None if is_script or not rest else rest.pop(0)
        model_keywords["args"] = rest or None
        options: dict[str, Any] = {
            "rtol": rtol,
            "atol": atol,
            "mapping": mapping,
            "rerun": rerun,
            "steps": steps,
            "exact": exact,
            "weights": weights,
            "max_size": max_size,
        }
        result = compare_runs(reference, suspect, ranks=ranks, ray=ray, **options, **model_keywords)
    output.write_html_if_requested(result, html)
    table_output.print_result_and_write_tables(
        result, lambda: render_report(result), _TERMINAL_COLUMNS, as_json, table, csv, parquet
    )
    raise typer.Exit(_EXIT_STATUSES.get(result.verdict, output.EXIT_CLEAN))
