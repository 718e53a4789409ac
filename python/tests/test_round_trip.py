"""A plan is imported only if serialization preserves it."""

import pyarrow as pa
import pyarrow.parquet
import pytest
from datafusion import CsvReadOptions, udf, udwf
from datafusion.user_defined import WindowEvaluator
from helpers import (
    assert_gpu_matches_baseline,
    assert_matches_baseline,
    explain_placement,
)


class PeerGroupCount(WindowEvaluator):
    def include_rank(self):
        return True

    def evaluate_all_with_rank(self, row_count, peer_groups):
        return pa.array([len(peer_groups)] * row_count)


@pytest.fixture(autouse=True)
def register_tables(gpu_context, baseline, sales_table, tmp_path):
    table = sales_table.slice(0, 300)
    for index, tag in enumerate(["x", "y z"]):
        directory = tmp_path / "hive" / f"tag={tag}"
        directory.mkdir(parents=True)
        pa.parquet.write_table(table.slice(150 * index, 150), directory / "0.parquet")
    (tmp_path / "quoted.csv").write_text("#comment\na|b\n1|'x\n\\'y'\n2\n3|z\n")
    int64_type = pa.int64()
    tagged_field = pa.field("tagged", int64_type, metadata={"unit": "m"})
    gpu_context.sql("SET gpu.fallback = 'cpu'")
    for context in gpu_context, baseline:
        context.sql("SET datafusion.execution.target_partitions = 4")
        context.from_arrow(table, "t")
        context.register_udf(
            udf(lambda array: array, [int64_type], tagged_field, "immutable", "tag")
        )
        context.register_udwf(
            udwf(PeerGroupCount, [int64_type], int64_type, "immutable", "peers")
        )
        context.sql(f"""
            CREATE EXTERNAL TABLE hive STORED AS PARQUET PARTITIONED BY (tag) WITH ORDER (id)
            LOCATION '{tmp_path}/hive/' OPTIONS ('pushdown_filters' 'true')
        """)
        context.sql(rf"""
            CREATE EXTERNAL TABLE quoted(a INT, b VARCHAR) STORED AS CSV
            LOCATION '{tmp_path}/quoted.csv' OPTIONS (
                'delimiter' '|', 'quote' '''', 'escape' '\', 'comment' '#',
                'newlines_in_values' 'true', 'truncated_rows' 'true'
            )
        """)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT tag, sum(amount) FROM hive WHERE id > 3 GROUP BY tag",
        "SELECT sum(id) OVER (PARTITION BY tag ORDER BY id) FROM hive WHERE tag = 'x'",
        "SELECT id FROM hive ORDER BY amount DESC, id LIMIT 3",
        "SELECT a, b FROM quoted WHERE a > 0",
        "SELECT sum(amount + (SELECT max(id) FROM hive WHERE amount > 5)) FROM t",
        "SELECT id, peers(id) OVER (ORDER BY amount) FROM t WHERE id > 3",
        "SELECT id, [1, NULL], {'a': 1}, INTERVAL '1 month' FROM t WHERE id > 297",
    ],
)
def test_a_serializable_plan_runs_on_the_gpu(gpu_context, baseline, sql):
    assert_gpu_matches_baseline(gpu_context, baseline, sql)


@pytest.mark.parametrize(
    ("series", "direction"),
    [("range(30000)", "ASC"), ("range(30000, 0, -1)", "DESC NULLS LAST")],
)
def test_a_series_keeps_its_ordering(gpu_context, baseline, series, direction):
    sql = f"SELECT value FROM {series} WHERE value % 7 = 0 ORDER BY value {direction}"
    assert "SortExec" not in baseline.sql(sql).execution_plan().display_indent()
    assert_gpu_matches_baseline(gpu_context, baseline, sql)
    assert gpu_context.sql(sql).to_pylist() == baseline.sql(sql).to_pylist()


def assert_runs_in_foreign_library(gpu_context, baseline, sql, expected_reason):
    assert_matches_baseline(gpu_context, baseline, sql)
    assert "Gpu" not in gpu_context.sql(sql).execution_plan().display_indent()
    reason = explain_placement(gpu_context, sql)[0]["reason"]
    assert reason.startswith("the query stays in the datafusion package")
    assert expected_reason in reason


@pytest.mark.parametrize(
    ("expression", "expected_reason"),
    [
        ("arrow_metadata(tag(id), 'unit')", "a type or metadata in"),
        ("arrow_metadata(with_metadata(id, 'a', 'b'), 'a')", "a type or metadata in"),
        ("tag(id)", "the schema of ProjectionExec"),
        ("first_value(amount) IGNORE NULLS OVER (ORDER BY id)", "ignore NULLs"),
    ],
)
def test_an_expression_that_serialization_changes_is_not_imported(
    gpu_context, baseline, expression, expected_reason
):
    sql = f"SELECT {expression} FROM t WHERE id > 290"
    assert_runs_in_foreign_library(gpu_context, baseline, sql, expected_reason)


def test_an_undecodable_plan_is_not_imported(gpu_context, baseline):
    sql = "SELECT sum(file_row_index()) FROM hive WHERE amount > 3"
    assert_runs_in_foreign_library(gpu_context, baseline, sql, "")


@pytest.mark.parametrize(
    ("compression", "expected_reason"),
    [(None, "first 64 rows"), ("gzip", "compressed")],
)
def test_a_csv_table_with_unserialized_options_is_not_imported(
    gpu_context, baseline, tmp_path, compression, expected_reason
):
    path = tmp_path / "t.csv"
    with pa.output_stream(path, compression) as file:
        file.write(b"a;1;2;")
    options = CsvReadOptions(schema=pa.schema([("a", pa.int64())])).with_terminator(";")
    options = options.with_file_compression_type(compression or "")
    for context in gpu_context, baseline:
        context.register_view("c", baseline.read_csv(path, options=options))
    assert_runs_in_foreign_library(
        gpu_context, baseline, "SELECT sum(a) FROM c", expected_reason
    )
