"""Run read-only SQL queries on the tables of a run with DuckDB."""

import json
import tempfile
from collections.abc import Sequence
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from opscope.errors import UsageError
from opscope.store import schema
from opscope.store.duckdb_file_system import TableFileSystem
from opscope.store.local_and_remote_paths import RemotePath
from opscope.store.parallel_map import map_in_threads
from opscope.store.stream_reader import MAX_CACHED_JOURNALS, SegmentReader

_OFFLINE_CONFIG = dict.fromkeys(
    ("autoinstall_known_extensions", "autoload_known_extensions", "python_enable_replacements"), "false"
)
_MEMORY_LIMIT_CONFIG = {"memory_limit": "1GB"}
_DYNAMIC_SQL_FUNCTIONS = ("query", "json_execute_serialized_sql")
_USAGE_MESSAGE = "a query is one SELECT statement, such as: select type, count(*) from ops group by 1"


def _register_segment_table_urls(
    file_system: TableFileSystem, temporary_directory: Path, segment: SegmentReader
) -> dict[str, str]:
    """Return the URL of each table's Parquet file.

    The tables of a journal or of a renumbered rank are first written to `temporary_directory`.
    """
    if not segment.is_sealed or segment.is_renumbered:
        directory = Path(tempfile.mkdtemp(dir=temporary_directory))
        for name in schema.TABLE_SCHEMAS:
            pq.write_table(segment.read_table(name), directory / name)
        return {name: file_system.register_local_file_url(directory / name) for name in schema.TABLE_SCHEMAS}
    if isinstance(segment.stream_directory, RemotePath):
        return {name: file_system.register_remote_table_url(segment, name) for name in schema.TABLE_SCHEMAS}
    return {
        name: file_system.register_local_file_url(segment.verify_table_file_checksum(name))
        for name in schema.TABLE_SCHEMAS
    }


def _read_parquet_files(
    connection: duckdb.DuckDBPyConnection, table_name: str, paths: list[str]
) -> duckdb.DuckDBPyRelation:
    """Return the table `table_name` from the files `paths`, with null for the optional columns that a file lacks."""
    optional_columns = schema.OPTIONAL_COLUMNS.get(table_name, ())
    relation = connection.read_parquet(paths, hive_partitioning=False, union_by_name=bool(optional_columns))
    expressions = (
        f'null::varchar as "{name}"' if name in optional_columns and name not in relation.columns else f'"{name}"'
        for name in schema.TABLE_SCHEMAS[table_name].names
    )
    return relation.project(", ".join(expressions)) if optional_columns else relation


def _create_views_and_restrict_access(
    connection: duckdb.DuckDBPyConnection, segment_urls: list[dict[str, str]], unsealed_segments: list[SegmentReader]
) -> None:
    """Create a view for each table, and then deny `connection` access to all other files."""
    allowed_paths = []
    for name, table_schema in schema.TABLE_SCHEMAS.items():
        paths = [table_urls[name] for table_urls in segment_urls]
        relation = _read_parquet_files(connection, name, paths) if paths else None
        if unsealed_segments or relation is None:
            tables = [table_schema.empty_table(), *(segment.read_table(name) for segment in unsealed_segments)]
            in_memory_relation = connection.from_arrow(pa.concat_tables(tables))
            relation = in_memory_relation if relation is None else relation.union(in_memory_relation)
        relation.create_view(name)
        allowed_paths += paths
    connection.execute(files("opscope.store").joinpath("views.sql").read_text())
    connection.execute("set allowed_paths = ?::varchar[]", [allowed_paths])
    connection.execute("set enable_external_access = false; set lock_configuration = true")


def _reject_unsafe_sql_syntax_node(node: dict[str, Any]) -> dict[str, Any]:
    if str(node.get("type")).endswith("_QUERY_NODE"):
        raise UsageError(f"a query cannot contain {node['type'].removesuffix('_QUERY_NODE')}: {_USAGE_MESSAGE}")
    if (function_name := str(node.get("function_name")).lower()) in _DYNAMIC_SQL_FUNCTIONS:
        raise UsageError(f"a query cannot call {function_name}(): {_USAGE_MESSAGE}")
    return node


def _require_read_only_select(connection: duckdb.DuckDBPyConnection, sql: str) -> None:
    """DuckDB 2 accepts COPY inside a SELECT, and always lets it write to the directory for spilled data."""
    statements = connection.extract_statements(sql)
    if len(statements) != 1 or statements[0].type != duckdb.StatementType.SELECT:
        raise UsageError(_USAGE_MESSAGE)
    [(syntax_tree,)] = connection.execute("select json_serialize_sql(?::varchar)", [statements[0].query]).fetchall()
    if message := json.loads(syntax_tree, object_hook=_reject_unsafe_sql_syntax_node).get("error_message"):
        raise UsageError(f"the query failed: {message}")


def _execute_query(
    sql: str,
    segment_urls: list[dict[str, str]],
    unsealed_segments: list[SegmentReader],
    file_system: TableFileSystem,
    config: dict[str, str],
) -> pa.Table:
    with duckdb.connect(config={**_OFFLINE_CONFIG, **config}) as connection:
        connection.register_filesystem(file_system)
        _create_views_and_restrict_access(connection, segment_urls, unsealed_segments)
        _require_read_only_select(connection, sql)
        return pa.table(connection.sql(sql))


def run_query(segments: Sequence[SegmentReader], sql: str) -> pa.Table:
    """Run the SELECT statement `sql` on the tables of `segments`."""
    file_system = TableFileSystem()
    in_memory_segments = [segment for segment in segments if not segment.is_sealed][:MAX_CACHED_JOURNALS]
    with tempfile.TemporaryDirectory(prefix="opscope-") as temporary_directory:
        file_segments = (segment for segment in segments if segment not in in_memory_segments)
        segment_urls = list(
            map_in_threads(partial(_register_segment_table_urls, file_system, Path(temporary_directory)), file_segments)
        )
        execute_query = partial(_execute_query, sql, segment_urls, in_memory_segments, file_system)
        try:
            try:
                return execute_query({"temp_directory": f"{temporary_directory}/spill", **_MEMORY_LIMIT_CONFIG})
            except duckdb.OutOfMemoryException:  # Some queries cannot spill to the disk.
                return execute_query({"temp_directory": f"{temporary_directory}/spill"})
        except duckdb.Error as error:
            raise file_system.failure or UsageError(f"the query failed: {error}") from error
