"""Tests of runs stored in a bucket of an S3 server on the loopback interface."""

import json
import shutil
import urllib.request
from pathlib import Path

import pytest
import s3fs
import torch
from support.local_services import MockS3Server
from support.run_helpers import build_small_net, parse_strict_json, record_strictly, run_cli, train_steps

import opscope
from opscope.analysis.run_overview import compute_run_overview


@pytest.fixture(scope="module")
def server():
    server = MockS3Server()
    with server.run_server() as env, pytest.MonkeyPatch.context() as patch:
        for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
            patch.delenv(name, raising=False)
        for name, value in env.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        s3fs.S3FileSystem().mkdir("bucket")
        yield server


@pytest.fixture
def s3(server):
    server.requests.clear()
    yield server
    server.should_reject = lambda method, path: False


def read_files(run):
    return {file.relative_to(run): file.read_bytes() for file in run.rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def local_runs(server, tmp_path_factory):
    """A directory of runs, each of which is also copied to the bucket under its name."""
    directory = tmp_path_factory.mktemp("local")
    for name, nan_step in (("healthy", None), ("spoilt", 59)):
        net, x = build_small_net(), torch.randn(1000, 1000)
        with record_strictly(directory / name, tensors=True):
            opscope.summary.scalar("rate", 0.5)
            x.exp().tanh()
            train_steps(net, 60, nan_step=nan_step)
        opscope.copy_run(directory / name, f"s3://bucket/{name}")
    return directory


def test_compare_fetches_a_small_fraction_of_the_runs(local_runs, s3):
    completed = run_cli("compare", "s3://bucket/healthy", "s3://bucket/spoilt", "--no-rerun", "--json")
    assert completed.returncode == 1, completed.stderr
    actual, expected = (
        parse_strict_json(completed.stdout),
        opscope.compare(local_runs / "healthy", local_runs / "spoilt", rerun=False),
    )
    assert actual["culprit"]["type"] == "aten.log"
    assert (actual["reason"], actual["coverage"]) == (expected.reason, expected.as_json()["coverage"])
    assert "s3://bucket/spoilt" in actual["replay"]
    assert 0 < s3.downloaded_bytes < 0.25 * sum(map(len, read_files(local_runs).values()))


def test_only_requested_columns_and_tensors_are_fetched(local_runs, s3):
    local_run, remote_run = opscope.open_run(local_runs / "spoilt"), opscope.open_run("s3://bucket/spoilt/")
    scans_file_size = (local_runs / "spoilt/streams/rank-0/000000.scans.parquet").stat().st_size
    assert remote_run.find_non_finite_scan_ids().tolist() == local_run.find_non_finite_scan_ids().tolist()
    assert s3.downloaded_bytes < scans_file_size / 4
    sql = "select op, nan from tensors where nan > 0 order by id"
    s3.requests.clear()
    assert remote_run.query(sql).equals(local_run.query(sql))
    assert sum(size for _, path, size in s3.requests if path.endswith("scans.parquet")) < scans_file_size / 2
    value_id = local_run.query("select max(id) from tensors where shape = [8, 8] and stored and nan = 0")[0][0].as_py()
    tensor = remote_run.tensor(value_id)
    s3.requests.clear()
    assert tensor.numpy().tolist() == local_run.tensor(value_id).numpy().tolist()
    assert s3.downloaded_bytes == 8 * 8 * 4


def test_read_only_commands_accept_a_url(local_runs, s3, tmp_path):
    url = "s3://bucket/spoilt"
    origin = opscope.find_nan(Path(url)).origin
    assert origin == opscope.find_nan(local_runs / "spoilt").origin
    assert vars(compute_run_overview(opscope.open_run(url))) == vars(
        compute_run_overview(opscope.open_run(local_runs / "spoilt"))
    ) | {"path": url}
    assert opscope.watch(url, "nan").hits[0].op == origin.id
    assert opscope.replay(url, origin.id).verdict == "identical"
    assert opscope.open_run(url).summaries[0].values == [0.5]
    opscope.write_html(opscope.find_nan(url), tmp_path / "page.html")
    assert "aten.log" in (tmp_path / "page.html").read_text()
    with opscope.view(url) as viewer:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor())
        assert opener.open(viewer.url).status == 200


def test_a_copy_round_trips_and_never_overwrites_files(local_runs, s3, out):
    opscope.copy_run("s3://bucket/healthy", "s3://bucket/again")
    assert [path for method, path, _ in s3.requests if method == "PUT"][-1] == "/bucket/again/opscope.json"
    assert run_cli("copy", "s3://bucket/again", out).returncode == 0
    assert read_files(out) == read_files(local_runs / "healthy")
    s3fs.S3FileSystem().pipe("bucket/notes/a.txt", b"mine")
    for nonempty_target in (out, "s3://bucket/again", "s3://bucket/notes", "s3://bucket/notes/a.txt", "s3://bucket"):
        with pytest.raises(opscope.UsageError, match="is not empty"):
            opscope.copy_run(local_runs / "spoilt", nonempty_target)
    assert read_files(out) == read_files(local_runs / "healthy")


def test_a_failed_copy_writes_no_manifest_and_leaks_no_secret(local_runs, s3):
    s3.should_reject = lambda method, path: method == "PUT" and path.endswith("values.parquet")
    with pytest.raises(opscope.RunError, match="cannot write s3://bucket/half") as caught:
        opscope.copy_run(local_runs / "healthy", "s3://bucket/half")
    assert MockS3Server.SECRET not in str(caught.value)
    assert not any(path.endswith("half/opscope.json") for _, path, _ in s3.requests)
    with pytest.raises(opscope.RunError, match="does not exist"):
        opscope.open_run("s3://bucket/half")


def test_a_live_run_and_a_link_are_not_copied(s3, out, tmp_path):
    with record_strictly(out):
        train_steps(build_small_net(), 1)
        with pytest.raises(opscope.UsageError, match="still being recorded"):
            opscope.copy_run(out, "s3://bucket/live")
    (tmp_path / "private").write_text("mine")
    (out / "streams" / "rank-0" / "000000.9.bin").symlink_to(tmp_path / "private")
    with pytest.raises(opscope.RunError, match="is a link"):
        opscope.copy_run(out, "s3://bucket/live")


@pytest.mark.parametrize("part", ["nan", "_footer", "unlisted"])
def test_corruption_in_a_fetched_range_is_detected(local_runs, s3, out, part):
    """Older runs list no checksums of byte ranges, so their tables are fetched in full."""
    stream = shutil.copytree(local_runs / "spoilt", out) / "streams" / "rank-0"
    checksums = json.loads((stream / "000000.json").read_text())
    start, end, _ = checksums["parts"]["scans"].get(part, [0, 100, 0])
    if part == "unlisted":
        (stream / "000000.json").write_text(json.dumps({"crc32": checksums["crc32"]}))
    content = bytearray((stream / "000000.scans.parquet").read_bytes())
    content[(start + end) // 2] ^= 1
    (stream / "000000.scans.parquet").write_bytes(content)
    run = opscope.copy_run(out, f"s3://bucket/damaged{part}")
    assert len(run.read_table("ops"))
    for read in (run.find_non_finite_scan_ids, lambda: run.query("select sum(nan) from tensors")):
        with pytest.raises(opscope.RunError, match="fails its checksum"):
            read()


def test_invalid_urls_raise_without_leaking_credentials(local_runs, s3):
    for url, message in {
        "s3://bucket/nothing": "does not exist",
        "s3://no-such-bucket/run": "does not exist",
        "s3://bucket/healthy/streams": "not an opscope run",
        "s3://key:hush/hush@bucket/healthy": "contains a password",
        "s3://bucket/healthy?signature=hush": "contains a password",
        "nonsense://bucket/run": "Protocol not known",
    }.items():
        with pytest.raises(opscope.OpscopeError, match=message) as caught:
            opscope.open_run(url)
        assert "hush" not in str(caught.value)
    with pytest.raises(opscope.UsageError, match="local directory"), opscope.record("s3://bucket/new"):
        pass
    with pytest.raises(opscope.UsageError, match="the query failed"):
        opscope.open_run("s3://bucket/healthy").query(f"from read_text('{local_runs}/healthy/opscope.json')")
