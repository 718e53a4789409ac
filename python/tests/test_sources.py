import gc
import gzip
import time

import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset
import pyarrow.parquet
import pytest
from datafusion import CsvReadOptions
from datafusion.object_store import LocalFileSystem
from helpers import (
    TOTALS_SQL,
    assert_gpu_matches_baseline,
    assert_matches_baseline,
    explain_placement,
    list_resident_columns,
    measure_metric,
)

REGISTER_FUNCTIONS = {
    "arrow": lambda context, table: context.from_arrow(table, "t"),
    "sliced": lambda context, table: context.from_arrow(table.slice(3), "t"),
    "small batches": lambda context, table: context.from_arrow(
        pa.Table.from_batches(
            table.set_column(
                2, "city", table["city"].cast(pa.string_view())
            ).to_batches(501)
        ),
        "t",
    ),
    "batch": lambda context, table: context.register_batch("t", table.to_batches()[0]),
    "partitions": lambda context, table: context.register_record_batches(
        "t", [[batch] for batch in table.to_batches(25_000)]
    ),
    "anonymous": lambda context, table: context.register_view(
        "t", context.read_batches(table.to_batches())
    ),
    "dictionary": lambda context, table: context.from_arrow(
        table.set_column(2, "city", table["city"].dictionary_encode()), "t"
    ),
    "pydict": lambda context, table: context.from_pydict(table.to_pydict(), "t"),
    "pandas": lambda context, table: context.from_pandas(table.to_pandas(), "t"),
    "polars": lambda context, table: context.from_polars(pl.from_arrow(table), "t"),
    "polars stream": lambda context, table: context.from_arrow(
        pl.from_arrow(table), "t"
    ),
}


@pytest.mark.parametrize(
    "register", REGISTER_FUNCTIONS.values(), ids=REGISTER_FUNCTIONS
)
def test_a_memory_table_becomes_resident(gpu_context, baseline, sales_table, register):
    for context in gpu_context, baseline:
        register(context, sales_table)
    assert_gpu_matches_baseline(gpu_context, baseline, TOTALS_SQL)
    assert measure_metric(gpu_context, TOTALS_SQL, "input_bytes") == 0
    assert measure_metric(gpu_context, TOTALS_SQL, "resident_bytes") > 0


def test_a_file_scan_without_columns_matches_baseline(
    auto_context, baseline, sales_table, tmp_path
):
    path = tmp_path / "t.parquet"
    pa.parquet.write_table(sales_table, path)
    for context in auto_context, baseline:
        context.register_parquet("t", path)
        context.from_pydict({"x": [1, 2]}, "pair")
    sql = "SELECT sum(x) FROM t, pair"
    # On the first run, the plugin imports the plan, but the foreign library executes it.
    assert_matches_baseline(auto_context, baseline, sql)
    auto_context.sql("SET gpu.mode = 'force'")
    assert_gpu_matches_baseline(auto_context, baseline, sql)


def test_a_parquet_file_becomes_resident(gpu_context, baseline, sales_table, tmp_path):
    path = tmp_path / "t.parquet"
    pa.parquet.write_table(sales_table, path)
    for context in gpu_context, baseline:
        context.register_parquet("t", path)
    # A file is not cached until its ctime is older than the clock's resolution.
    deadline = time.monotonic() + 60
    while measure_metric(gpu_context, TOTALS_SQL, "resident_bytes") == 0:
        assert time.monotonic() < deadline, f"{path} was never cached"
    assert measure_metric(gpu_context, TOTALS_SQL, "host_decoded_columns") == 0
    assert_gpu_matches_baseline(gpu_context, baseline, TOTALS_SQL)
    assert measure_metric(gpu_context, TOTALS_SQL, "input_bytes") == 0
    assert_gpu_matches_baseline(
        gpu_context, baseline, "SELECT sum(a.id) FROM t a, t b WHERE a.id = 7"
    )


def test_a_join_on_the_cpu_still_prunes_its_scan(
    gpu_context, baseline, sales_table, tmp_path
):
    pa.parquet.write_table(sales_table, tmp_path / "t.parquet", row_group_size=1000)
    gpu_context.sql("SET gpu.fallback = 'cpu'")
    for context in gpu_context, baseline:
        context.register_parquet("t", tmp_path / "t.parquet")
        context.from_pydict({"k": [5, 6]}, "few")
    # A list as a key keeps the join on the CPU.
    sql = "SELECT sum(amount) FROM few JOIN t ON k = id AND [k] = [id]"
    assert_gpu_matches_baseline(gpu_context, baseline, sql)
    assert measure_metric(gpu_context, sql, "output_rows") < 5000


def test_a_csv_query_runs_on_the_gpu(gpu_context, baseline, sales_table, tmp_path):
    path = tmp_path / "t.csv"
    pa.csv.write_csv(sales_table, path, pa.csv.WriteOptions(delimiter=";"))
    for context in gpu_context, baseline:
        context.register_csv("t", path, delimiter=";")
    assert_gpu_matches_baseline(gpu_context, baseline, TOTALS_SQL)
    assert_gpu_matches_baseline(gpu_context, baseline, "SELECT count(*) FROM t")


@pytest.mark.parametrize("option", ["compression", "terminator", "terminator in SQL"])
def test_unserialized_csv_options_are_applied(gpu_context, tmp_path, option):
    path = tmp_path / "t.csv"
    is_compressed = option == "compression"
    path.write_bytes(gzip.compress(b"a\n1\n2\n") if is_compressed else b"a;1;2;")
    options = CsvReadOptions(schema=pa.schema([("a", pa.int64())]))
    gpu_context.sql("SET gpu.fallback = 'cpu'")
    if is_compressed:
        gpu_context.register_csv(
            "t", path, options=options.with_file_compression_type("gzip")
        )
    elif option == "terminator":
        gpu_context.register_csv("t", path, options=options.with_terminator(";"))
    else:
        gpu_context.sql(
            f"CREATE EXTERNAL TABLE t(a BIGINT) STORED AS CSV LOCATION '{path}'"
            " OPTIONS ('format.terminator' ';', 'format.has_header' 'true')"
        )
    assert gpu_context.sql("SELECT sum(a) AS total FROM t").to_pydict() == {
        "total": [3]
    }


def test_a_created_table_becomes_resident_and_reflects_dml(
    gpu_context, baseline, sales_table
):
    for context in gpu_context, baseline:
        context.from_arrow(sales_table, "source")
        context.sql("CREATE TABLE t AS SELECT id, abs(amount) amount, city FROM source")
    assert_gpu_matches_baseline(gpu_context, baseline, TOTALS_SQL)
    assert measure_metric(gpu_context, TOTALS_SQL, "input_bytes") == 0
    for statement in (
        "INSERT INTO t SELECT id, amount + 1, city FROM source WHERE id < 100",
        "UPDATE t SET amount = NULL WHERE id < 5000",
        "DELETE FROM t WHERE id > 50000",
    ):
        assert_matches_baseline(gpu_context, baseline, statement)
        assert_gpu_matches_baseline(gpu_context, baseline, TOTALS_SQL)


def test_columns_that_share_a_values_buffer_are_cached_separately(
    gpu_context, baseline
):
    values = pa.array(range(16))
    values_with_nulls = pa.Array.from_buffers(
        values.type, 16, [pa.py_buffer(b"\x0f\x0f"), values.buffers()[1]]
    )
    for context in gpu_context, baseline:
        context.from_arrow(pa.table({"a": values, "b": values_with_nulls}), "t")
    assert_gpu_matches_baseline(gpu_context, baseline, "SELECT sum(a), sum(b) FROM t")


def test_dropping_a_table_frees_its_memory(gpu_context):
    gc.collect()
    initial_bytes = pa.total_allocated_bytes()
    gpu_context.from_pydict({"dropped": list(range(10_000))}, "t")
    gpu_context.sql("SELECT sum(dropped) FROM t").collect()
    assert "dropped" in list_resident_columns(gpu_context)
    gpu_context.sql("DROP TABLE t")
    assert "dropped" not in list_resident_columns(gpu_context)
    assert pa.total_allocated_bytes() <= initial_bytes


def test_a_dataset_stays_on_the_cpu(gpu_context, baseline, sales_table):
    for context in gpu_context, baseline:
        context.register_dataset("t", pa.dataset.dataset(sales_table))
    with pytest.raises(Exception, match="DatasetExec runs only inside"):
        gpu_context.sql(TOTALS_SQL).collect()
    gpu_context.sql("SET gpu.fallback = 'cpu'")
    assert_matches_baseline(gpu_context, baseline, TOTALS_SQL)


def test_another_object_store_stays_on_the_cpu(
    gpu_context, baseline, sales_table, tmp_path
):
    pa.parquet.write_table(sales_table, tmp_path / "t.parquet")
    gpu_context.sql("SET gpu.fallback = 'cpu'")
    for context in gpu_context, baseline:
        context.register_object_store("file://", LocalFileSystem(str(tmp_path)))
        context.register_parquet("t", "file:///t.parquet")
    assert_matches_baseline(gpu_context, baseline, TOTALS_SQL)
    assert (
        "object store file://"
        in explain_placement(gpu_context, TOTALS_SQL)[0]["reason"]
    )
