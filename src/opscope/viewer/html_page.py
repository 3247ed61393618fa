"""Generate the viewer's HTML, for the server or as a single file with embedded scripts and API responses."""

import base64
import hashlib
import importlib.util
import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from string import Template
from urllib.parse import urlencode

from opscope.analysis.compare.result import CompareResult
from opscope.errors import UsageError
from opscope.report.integer_input_redaction import create_redactor
from opscope.text.strict_json import as_strict_json
from opscope.viewer.api.query_parameters import QueryParameters
from opscope.viewer.api.routes import ROUTES
from opscope.viewer.api.serializers import JsonObject
from opscope.viewer.api.verdict_page import AnalysisResult
from opscope.viewer.integer_input_response_redaction import ResponseRedactor
from opscope.viewer.run_snapshot import RunSnapshot

STATIC_DIRECTORY = Path(__file__).with_name("static")


def list_static_files() -> dict[str, Path]:
    """Return the files that the page loads, by name. Plotly is located but not imported: only its script is needed."""
    plotly = importlib.util.find_spec("plotly")
    if plotly is None or plotly.origin is None:
        raise UsageError("the viewer needs a package. Install it with: pip install plotly")
    bundled_files = {
        file.name: file for file in sorted(STATIC_DIRECTORY.iterdir()) if file.suffix in (".js", ".css", ".svg")
    }
    return bundled_files | {"plotly.js": Path(plotly.origin).with_name("package_data") / "plotly.min.js"}


def _compute_csp_hash(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def _render_viewer_page_template(get_url: Callable[[str], str], responses: JsonObject | None) -> str:
    """Fill in the page template. Its Content Security Policy forbids every request outside the server or the file."""
    imports = json.dumps(
        {"imports": {f"opscope/{name}": get_url(name) for name in list_static_files() if name.endswith(".js")}}
    )
    allowed_source, entry_script = "'self'" if responses is None else "data:", 'import "opscope/main.js";'
    policy = (
        f"default-src 'none'; script-src {allowed_source} {_compute_csp_hash(imports)} "
        f"{_compute_csp_hash(entry_script)}; style-src {allowed_source} 'unsafe-inline'; "
        f"img-src {allowed_source} data: blob:; connect-src {allowed_source}; base-uri 'none'; form-action 'none'"
    )
    embedded = as_strict_json(responses).replace("<", "\\u003c")
    fields = {"policy": policy, "imports": imports, "entry_script": entry_script, "responses": embedded}
    return Template((STATIC_DIRECTORY / "index.html").read_text("utf-8")).substitute(
        fields, style=get_url("style.css"), icon=get_url("icon.svg")
    )


def render_server_index_html() -> str:
    return _render_viewer_page_template("./static/{}".format, None)


def _collect_redacted_api_responses(snapshot: RunSnapshot, redactor: ResponseRedactor) -> JsonObject:
    """Return the redacted API responses for the verdict and the operators that it names. They contain no tensor
    elements.
    """
    responses: dict[str, JsonObject] = {}

    def call_route_and_cache_redacted(
        route: str, redact: Callable[[JsonObject], JsonObject], **parameters: object
    ) -> JsonObject:
        query = dict(sorted((name, value) for name, value in parameters.items() if value is not None))
        key = f"{route}?{urlencode(query)}"
        if key not in responses:
            responses[key] = redact(ROUTES[route](snapshot, QueryParameters(query)))
        return responses[key]

    (
        call_route_and_cache_redacted("state", redactor.redact_json_recursively),
        call_route_and_cache_redacted("profile", redactor.redact_json_recursively),
    )
    verdict = call_route_and_cache_redacted("answer", redactor.redact_verdict)
    for op in (
        verdict.get("culprit"),
        verdict.get("counterpart"),
        *verdict.get("path", ()),
        *verdict.get("further", ()),
    ):
        if op and op.get("id") is not None:
            identity = {key: op[key] for key in ("id", "rank", "side")}
            outputs = call_route_and_cache_redacted("operator", redactor.redact_json_recursively, **identity)["outputs"]
            call_route_and_cache_redacted(
                "history", partial(redactor.redact_statistics_history, output=next(iter(outputs), None)), **identity
            )
    return responses


def _create_data_url(name: str) -> str:
    mime_type = {"js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}[name.rpartition(".")[2]]
    return f"data:{mime_type};base64,{base64.b64encode(list_static_files()[name].read_bytes()).decode()}"


def write_html(result: AnalysisResult, file: str | os.PathLike[str]) -> None:
    """Write the `result` of `find_nan`, `compare` or `check` to `file` as one page that needs no server and no
    network.
    """
    if not isinstance(result, AnalysisResult):
        raise UsageError(f"write_html takes the result of find_nan, compare or check, and not {type(result).__name__}")
    run, reference = (result.suspect, result.reference) if isinstance(result, CompareResult) else (result.run, None)
    snapshot = RunSnapshot(run, reference, {})
    snapshot.get_or_compute("result", lambda: result)
    page = _render_viewer_page_template(
        _create_data_url, _collect_redacted_api_responses(snapshot, ResponseRedactor(create_redactor(result)))
    )
    try:
        Path(file).expanduser().write_text(page, "utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {file}: {error.strerror}") from error
