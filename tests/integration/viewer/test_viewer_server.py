"""Tests of the viewer server's responses and access control."""

import http.client
import json
import socket
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.browser import start_viewer_process
from support.run_helpers import (
    build_small_net,
    parse_strict_json,
    query_column,
    record_strictly,
    run_cli,
    train_steps,
    write_script,
)

import opscope
from opscope.viewer.api import chunked_tensor
from opscope.viewer.api import tensor_inspector as inspector
from opscope.viewer.api.query_parameters import QueryParameters
from opscope.viewer.api.routes import ROUTES
from opscope.viewer.run_snapshot import SnapshotSource


def send_request(url, path="", method="GET", **headers):
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.hostname, parts.port)
    connection.request(method, path if path.startswith("/") else parts.path + path, headers=headers)
    response = connection.getresponse()
    result = response.status, response.read()
    connection.close()
    return result


def fetch_json(url, path):
    status, body = send_request(url, f"api/{path}")
    assert status == 200
    return parse_strict_json(body)


@pytest.fixture(scope="module")
def served_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    with record_strictly(out, tensors=True):
        train_steps(build_small_net(), 2, nan_step=1)
    with opscope.view(out) as viewer:
        yield viewer.url, out


def test_the_api_returns_the_same_result_as_the_command(served_run):
    url, out = served_run
    assert fetch_json(url, "answer")["result"] == parse_strict_json(run_cli("nan", out, "--json").stdout)


def test_the_server_listens_on_loopback_and_validates_token_host_and_origin(served_run):
    url, _ = served_run
    port, token = urlsplit(url).port, urlsplit(url).path.strip("/")
    listening = [
        line.split()[1]
        for line in Path("/proc/net/tcp").read_text().splitlines()
        if f":{port:04X} 00000000:0000" in line
    ]
    assert listening == [f"0100007F:{port:04X}"] and len(token) >= 32
    for path in ("/", "/api/answer", "/static/main.js", f"/{token[:-1]}/api/answer", f"/x/../{token}/"):
        assert send_request(url, path)[0] == 403
    rejected_headers = [
        {"Host": name} for name in (f"example.test:{port}", "localhost.example.test", "example.test@localhost", "")
    ]
    rejected_headers += [{"Origin": name} for name in ("http://example.test", "null", f"http://127.0.0.1:{port + 1}")]
    assert {send_request(url, "api/answer", **headers)[0] for headers in rejected_headers} == {403}
    assert send_request(url, "api/answer", Host="localhost:9", Origin="http://localhost:9")[0] == 200
    assert send_request(url, "debug/continue", "POST")[0] == 404


def test_nothing_outside_the_run_is_served(served_run, tmp_path, out):
    for path in (
        "static/../html_page.py",
        "static/..%2fhtml_page.py",
        "static/%2fetc%2fpasswd",
        "../../etc/passwd",
        "static/index.html",
    ):
        assert send_request(served_run[0], path)[0] == 404
    program = write_script(tmp_path, "import torch\nsecret = 'swordfish'\nprint(torch.zeros(2).log().sum())\n")
    run_cli("record", "-o", out, "--tensors", program)
    program.write_text("swordfish\n" * 9)
    with opscope.view(out) as viewer:
        pages = [fetch_json(viewer.url, path) for path in ("answer", "operators", "operator?id=1")]
    assert "zeros" in json.dumps(pages) and "swordfish" not in json.dumps(pages)
    data = next(out.glob("streams/*/*.bin"))
    data.unlink()
    data.symlink_to(program)
    result = run_cli("view", out)
    assert result.returncode == 2 and "leads out" in result.stderr


def test_invalid_arguments_are_reported(served_run, tmp_path):
    with (
        socket.create_server(("127.0.0.1", 0)) as bound_socket,
        pytest.raises(opscope.UsageError, match="cannot listen"),
    ):
        opscope.view(served_run[1], port=bound_socket.getsockname()[1])
    with pytest.raises(opscope.RunError, match="does not exist"):
        opscope.view(tmp_path / "none")
    with pytest.raises(opscope.UsageError, match="cannot write"):
        opscope.write_html(opscope.find_nan(served_run[1]), tmp_path / "none" / "report.html")


@pytest.fixture(scope="module")
def snapshot(served_run):
    return SnapshotSource(served_run[1]).snapshot


QUERY_VALUES = st.sampled_from(
    [
        "0",
        "1",
        "7",
        "30",
        "0,1",
        "1,0",
        "5,3",
        "0,2,1,4",
        "reference",
        "values",
        "worst",
        "flaw",
        "type",
        "-1",
        "9" * 30,
        "",
        "é",
    ]
)


@settings(max_examples=4 * settings().max_examples)
@given(
    st.sampled_from(sorted(ROUTES)),
    st.sampled_from(["1", "25", "40", "61"]),
    st.dictionaries(
        st.sampled_from(
            [
                "id",
                "rank",
                "side",
                "at",
                "axes",
                "window",
                "what",
                "sort",
                "from",
                "q",
                "step",
                "module",
                "tag",
                "layer",
            ]
        ),
        QUERY_VALUES,
        max_size=3,
    ),
)
def test_any_query_returns_a_response_or_a_descriptive_error(snapshot, route, number, query):
    try:
        assert ROUTES[route](snapshot, QueryParameters({"id": number} | query))
    except opscope.OpscopeError as error:
        assert len(str(error)) > 15


@pytest.mark.parametrize("axes", [(0, 2), (3, 1), (2,)])
def test_a_plane_computed_in_chunks_matches_the_full_plane(out, monkeypatch, axes):
    monkeypatch.setattr(chunked_tensor, "MAX_CHUNK_ELEMENTS", 50)
    monkeypatch.setattr(inspector, "MAX_CHUNK_ELEMENTS", 50)
    monkeypatch.setattr(inspector, "_MAX_CELLS_PER_AXIS", 4)
    source = torch.randn(9, 11, 7, 10).permute(3, 1, 0, 2)
    source[2, 1, 4, 3], source[9, 10, 8, 6] = torch.nan, -1e30
    with record_strictly(out, tensors=True):
        values = (source * 1).numpy()
    snapshot, element_index = SnapshotSource(out).snapshot, [2, 1, 4, 3]
    query = {
        "id": query_column(out, "select id from tensors where op is not null")[0],
        "at": "2,1,4,3",
        "axes": ",".join(map(str, axes)),
    }
    result = inspector.compute_tensor_heat_map(snapshot, QueryParameters(query))
    expected_plane = values[tuple(slice(None) if axis in axes else index for axis, index in enumerate(element_index))]
    expected_plane = np.atleast_2d(expected_plane.T if axes != tuple(sorted(axes)) else expected_plane)
    parts = [np.split(rows, result["columns"][1:-1], 1) for rows in np.split(expected_plane, result["rows"][1:-1])]
    expected = [[part.flat[np.abs(part).argmax()] for part in row] for row in parts]
    np.testing.assert_array_equal(result["cells"]["values"], expected)
    assert (
        inspector.find_extreme_or_non_finite_element(snapshot, QueryParameters(query | {"what": "flaw"}))["at"]
        == element_index
    )
    assert inspector.find_extreme_or_non_finite_element(snapshot, QueryParameters(query | {"what": "largest"}))[
        "at"
    ] == [9, 10, 8, 6]
    bars = inspector.get_magnitude_histogram(snapshot, QueryParameters(query))["layers"]["values"]
    assert sum(bars["counts"]) == values.size - 1 and bars["exponents"][-1] == 99


@pytest.mark.parametrize(
    ("values", "shown"),
    [
        (torch.tensor(2**62 + 1), "4611686018427387905"),
        (torch.tensor([0.1], dtype=torch.float64), "0.1"),
        (torch.tensor([0.1], dtype=torch.bfloat16), "0.100097656"),
        (torch.tensor([[448.0]]).to(torch.float8_e4m3fn), "448.0"),
        (torch.tensor([1 - 2j]), "(1-2j)"),
        (torch.tensor([True]), "True"),
    ],
)
def test_values_are_exact_in_every_dtype(out, values, shown):
    with record_strictly(out, tensors=True):
        values.clone()
    snapshot, query = SnapshotSource(out).snapshot, QueryParameters({"id": 1})
    assert inspector.format_elements_around_index(snapshot, query)["tables"] == {"values": [[shown]]}
    assert (
        inspector.compute_tensor_heat_map(snapshot, query)["cells"]
        and sum(inspector.get_magnitude_histogram(snapshot, query)["layers"]["values"]["counts"]) == 1
    )


def test_a_gigabyte_is_browsed_without_being_loaded_or_sent(out):
    data = torch.ones(16384, 16384)
    data[12345, 678] = -1
    with record_strictly(out, tensors=True, io="outputs"):
        data.sqrt_()
    del data
    [value_id] = query_column(out, "select id from tensors where nan = 1")
    with start_viewer_process("view", out) as (process, url):
        paths = [
            f"{route}?id={value_id}&at=12345,678&what=flaw"
            for route in ("tensor", "plane", "values", "histogram", "find")
        ]
        bodies = [send_request(url, f"api/{path}")[1] for path in paths]
        status = Path(f"/proc/{process.pid}/status").read_text()
    _, plane, values, histogram, result = map(parse_strict_json, bodies)
    assert (result["at"], plane["cells"]["values"][12345 // 128][678 // 128]) == ([12345, 678], "nan")
    assert values["tables"]["values"][3][3] == "nan" and histogram["layers"]["values"]["counts"] == [16384**2 - 1]
    assert sum(map(len, bodies)) < 1 << 20 and int(status.partition("VmHWM:")[2].split()[0]) < 400_000
    for file in out.glob("streams/*/*.bin"):
        file.unlink()
