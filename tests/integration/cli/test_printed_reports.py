"""The text of reports: `print(result)`, and the source lines of an operator in library code."""

import importlib.util
import shutil

import pytest
import torch
from support.run_helpers import DATA_DIRECTORY, find_operators, run_cli, write_script

import opscope
from opscope.viewer.api.query_parameters import QueryParameters
from opscope.viewer.api.routes import ROUTES
from opscope.viewer.run_snapshot import RunSnapshot

LIBRARY_LINE = "return (x - 12345).log()"


@pytest.fixture
def library_run(tmp_path, out):
    """A run with a NaN that originates in an installed package, which is then deleted."""
    (directory := tmp_path / "site-packages").mkdir()
    file = write_script(directory, f"def transform(x):\n    {LIBRARY_LINE}\n", "layers.py")
    specification = importlib.util.spec_from_file_location("layers", file)
    library = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(library)
    with opscope.record(out, tensors=True):
        library.transform(torch.ones(3)).sum().item()
    shutil.rmtree(directory)
    return opscope.open_run(out)


def test_print_shows_what_the_command_shows(library_run, out):
    operator_id = find_operators(out, "aten.log")[0].id
    for arguments, result in [
        (["nan", out], opscope.find_nan(out)),
        (["compare", out, out], opscope.compare(out, out)),
        (["check", out], opscope.check(out)),
        (["replay", out, operator_id], opscope.replay(out, operator_id)),
    ]:
        assert f"{result}\n" == run_cli(*arguments).stdout
        assert "\n" not in repr(result)
    assert str(library_run) == repr(library_run)
    assert str(library_run.op(0)) == repr(library_run.op(0))


def test_a_report_leads_with_the_library_line(library_run):
    result = opscope.find_nan(library_run)
    text = " ".join(str(result).split())
    assert f"Source layers.py:2 {LIBRARY_LINE} called from" in text
    assert "library.transform(torch.ones(3))" in text.partition("called from")[2]
    assert (result.origin.as_json()["file"], result.origin.as_json()["library_source"]) == (__file__, LIBRARY_LINE)


def test_the_viewer_leads_with_the_library_line(library_run):
    snapshot = RunSnapshot(library_run, None, {})
    culprit = ROUTES["answer"](snapshot, QueryParameters({}))["culprit"]
    assert (culprit["file"], culprit["line"]) == ("layers.py", 2)
    assert "".join(text for _, text in culprit["source"]) == LIBRARY_LINE
    assert __file__.endswith(culprit["caller"]["file"])
    rows = ROUTES["operators"](snapshot, QueryParameters({"q": "12345"}))["rows"]
    assert {(row["file"], row["line"]) for row in rows} == {("layers.py", 2)}


def test_shared_reports_redact_the_library_line(library_run, tmp_path):
    result = opscope.find_nan(library_run)
    assert "return (x - …).log()" in result._repr_mimebundle_()["text/plain"]
    opscope.write_html(result, tmp_path / "report.html")
    assert '"12345"' not in (tmp_path / "report.html").read_text()


def test_runs_of_earlier_releases_have_no_library_source(tmp_path):
    shutil.unpack_archive(DATA_DIRECTORY / "stored_runs" / "version-1.zip", tmp_path)
    runs = [opscope.open_run(path) for path in tmp_path.iterdir() if path.is_dir()]
    assert runs
    for run in runs:
        assert set(run.ops["library_source"].to_pylist()) == {None}
        assert run.query("select distinct library_source from ops").column(0).to_pylist() == [None]
