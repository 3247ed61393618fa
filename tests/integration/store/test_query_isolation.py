"""A query reads the run's tables, and can neither write a file nor read another."""

import shutil

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.run_helpers import build_small_net, run_cli, train_steps

import opscope
from opscope.store.duckdb_file_system import TableFileSystem


@pytest.fixture(scope="module")
def recorded_run(tmp_path_factory):
    run_path = tmp_path_factory.mktemp("query") / "run"
    with opscope.record(run_path):
        train_steps(build_small_net(), 1)
    return run_path


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def make_copy_query(target):
    return f"with c as (copy (select 1 as a) to '{target}' (format parquet, use_tmp_file false)) select 1"


@pytest.mark.parametrize("prefix", ["", "file://"])
def test_no_query_writes_a_file_or_reads_another(recorded_run, tmp_path, prefix):
    run_path = shutil.copytree(recorded_run, tmp_path / "run")
    table_path, other_path = next(run_path.rglob("*ops.parquet")), tmp_path / "other.csv"
    other_path.write_text("a\n1\n")
    expected_files, run = read_files(tmp_path), opscope.open_run(f"{prefix}{run_path}")
    copy_queries = [make_copy_query(target) for target in (table_path, tmp_path / "new", "opscope://0.parquet")]
    for sql in (
        *copy_queries,
        *(f"select * from ({query})" for query in copy_queries),
        *(f"select * from query($${query}$$)" for query in copy_queries),
        f"select * from query(replace($${make_copy_query('SPILL')}$$, 'SPILL', current_setting('temp_directory')))",
        f"select * from enable_logging(storage = 'file', storage_path = '{tmp_path}/log.csv')",
        f"select * from enable_profiling(save_location = '{table_path}')",
        f"select * from '{other_path}'",
        f"select * from read_blob('{run_path}/opscope.json')",
        f"select * from glob('{tmp_path}/*')",
    ):
        with pytest.raises(opscope.UsageError):
            run.query(sql)
    assert read_files(tmp_path) == expected_files
    for sql in ("describe ops", "summarize steps", "with o as (from ops) select id from o union select 1;"):
        assert len(run.query(sql))


def test_the_query_command_rejects_a_nested_copy(recorded_run):
    expected_files = read_files(recorded_run)
    assert run_cli("query", recorded_run, make_copy_query(next(recorded_run.rglob("*ops.parquet")))).returncode == 2
    assert read_files(recorded_run) == expected_files


def test_table_files_are_read_only_whatever_the_statement(tmp_path):
    path, table_files = tmp_path / "table.parquet", TableFileSystem()
    pq.write_table(pa.table({"a": range(200_000)}), path, row_group_size=2000)
    url = table_files.register_local_file_url(path)
    with duckdb.connect(config={"threads": 8}) as connection:
        connection.register_filesystem(table_files)
        with pytest.raises(duckdb.Error, match="read-only"):
            connection.execute(f"copy (select 1 as a) to '{url}' (format parquet, use_tmp_file false)")
        assert connection.sql(f"select sum(a) from '{url}'").fetchall() == [(sum(range(200_000)),)]
