import _thread
import signal
import threading

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
import pytest
from datafusion import Accumulator, col, lit, udaf, udf
from datafusion import functions as f
from helpers import (
    TOTALS_SQL,
    assert_gpu_matches_baseline,
    assert_matches_baseline,
    collect_sorted_rows,
    explain_placement,
)


@pytest.fixture(autouse=True)
def register_tables(gpu_context, baseline, sales_table):
    for context in gpu_context, baseline:
        context.from_arrow(sales_table.slice(0, 2000), "t")


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT a.id, b.id AS other FROM t a JOIN t b ON a.id = b.amount WHERE a.id < 50",
        "SELECT id FROM t WHERE amount NOT IN (SELECT amount FROM t WHERE id < 20)",
        "SELECT id FROM t WHERE amount > (SELECT max(amount) - 5 FROM t)",
        "SELECT upper(city), avg(amount) FROM t WHERE city ~ 'à [12]$' GROUP BY 1",
        "SELECT id, rank() OVER (PARTITION BY city ORDER BY amount) FROM t",
        "SELECT id FROM t ORDER BY amount DESC NULLS LAST, id LIMIT 7",
        "SELECT id FROM t ORDER BY amount, id LIMIT 7 OFFSET 3",
        "SELECT lag(amount) OVER (ORDER BY id DESC), sum(id) OVER () FROM t",
        "SELECT n, count(*) FROM (SELECT 1 AS n FROM t UNION ALL SELECT amount FROM t) GROUP BY n",
    ],
)
def test_sql_query_matches_baseline(gpu_context, baseline, sql):
    gpu_context.sql("SET gpu.fallback = 'cpu'")
    assert_gpu_matches_baseline(gpu_context, baseline, sql)


@pytest.mark.parametrize(
    "sql",
    [
        "DESCRIBE t",
        "SHOW TABLES",
        "SELECT id, city FROM t WHERE false",
        "SELECT unnest(array_transform([id, 1], x -> x + 1)) FROM t WHERE id < 3",
        "WITH RECURSIVE r AS (SELECT 1 n UNION ALL SELECT n + 1 FROM r WHERE n < 4) SELECT * FROM r",
    ],
)
def test_cpu_only_statement_matches_baseline(gpu_context, baseline, sql):
    gpu_context.sql("SET gpu.fallback = 'cpu'")
    for context in gpu_context, baseline:
        context.sql("SET datafusion.sql_parser.dialect = 'duckdb'")
    assert_matches_baseline(gpu_context, baseline, sql)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT sum(amount) FILTER (WHERE id > 5) OVER (ORDER BY id) FROM t",
        "SELECT lag(amount) IGNORE NULLS OVER (ORDER BY id) FROM t",
        "SELECT lag(id, 2) OVER (ORDER BY id), lag(id) OVER (ORDER BY id DESC) FROM t",
        "SELECT sum(id + 1) FROM t WHERE id > 5 GROUP BY GROUPING SETS (())",
        "SELECT id + 1 FROM t WHERE id > 5 LIMIT 4294967296",
        "SELECT id + 1 FROM t WHERE id > 5 LIMIT 4294967299",
        "SELECT id + 1 FROM t WHERE id > 5 OFFSET 4294967296",
        "SELECT sum(id) FROM t, range(3)",
        "SELECT sum(id) FROM t, (SELECT 1 FROM t LIMIT 2)",
        "SELECT sum(id) FROM t WHERE arrow_cast(id, 'Float16') > arrow_cast(1, 'Float16')",
    ],
)
def test_unserializable_plan_matches_baseline(gpu_context, baseline, sql):
    gpu_context.sql("SET gpu.fallback = 'cpu'")
    assert_matches_baseline(gpu_context, baseline, sql)


def test_sort_order_is_preserved(gpu_context, baseline):
    sql = "SELECT id, amount FROM t ORDER BY amount DESC NULLS LAST, id"
    assert_gpu_matches_baseline(gpu_context, baseline, sql)
    assert gpu_context.sql(sql).to_pylist() == baseline.sql(sql).to_pylist()


def test_dataframe_query_matches_baseline(gpu_context, baseline, tmp_path):
    def create_totals_frame(context):
        filtered = context.table("t").filter(col("amount") > lit(10))
        return filtered.aggregate([col("city")], [f.sum(col("amount")).alias("total")])

    assert collect_sorted_rows(create_totals_frame(gpu_context)) == collect_sorted_rows(
        create_totals_frame(baseline)
    )
    assert (
        "GpuAggregateExec"
        in create_totals_frame(gpu_context).execution_plan().display_indent()
    )
    create_totals_frame(gpu_context).write_parquet(tmp_path / "totals.parquet")
    written = baseline.read_parquet(tmp_path / "totals.parquet")
    assert (
        collect_sorted_rows(written)[0]
        == collect_sorted_rows(create_totals_frame(baseline))[0]
    )


def test_dataframe_as_sql_parameter_matches_baseline(gpu_context, baseline):
    gpu_context.sql("SET gpu.fallback = 'cpu'")

    def create_outer_frame(context):
        inner = context.sql("SELECT * FROM t WHERE id > 9 ORDER BY id DESC LIMIT 900")
        sql = "SELECT t.city, max(t.id) FROM $inner i JOIN t USING (id) GROUP BY t.city"
        return context.sql(sql, inner=inner)

    assert collect_sorted_rows(create_outer_frame(gpu_context)) == collect_sorted_rows(
        create_outer_frame(baseline)
    )
    assert (
        "GpuSortExec"
        in create_outer_frame(gpu_context).execution_plan().display_indent()
    )


class Product(Accumulator):
    def __init__(self):
        self.value = 1

    def update(self, values):
        for value in values.to_pylist():
            self.value *= value

    def merge(self, states):
        self.update(states[0])

    def state(self):
        return [self.evaluate()]

    def evaluate(self):
        return pa.scalar(self.value)


def test_python_udf_and_udaf_match_baseline(gpu_context, baseline):
    gpu_context.sql("SET gpu.fallback = 'cpu'")
    call_semaphore = threading.Semaphore(0)  # Cannot be pickled.

    def double_values(values):
        call_semaphore.release()
        return pc.multiply(values, 2)

    int64_type = pa.int64()
    for context in gpu_context, baseline:
        context.register_udf(
            udf(double_values, [int64_type], int64_type, "immutable", "twice")
        )
        context.register_udaf(
            udaf(Product, int64_type, int64_type, [int64_type], "immutable")
        )
    udf_sql = "SELECT city, sum(twice(amount)) FROM t WHERE id > 5 GROUP BY city"
    assert_gpu_matches_baseline(gpu_context, baseline, udf_sql)
    assert_gpu_matches_baseline(
        gpu_context, baseline, "SELECT product(id) FROM t WHERE id % 500 = 1"
    )
    assert call_semaphore.acquire(blocking=False)


def test_shadowing_udf_is_not_replaced_with_the_built_in_function(
    gpu_context, baseline
):
    gpu_context.sql("SET gpu.fallback = 'cpu'")
    for context in gpu_context, baseline:
        context.register_udf(udf(pc.negate, [pa.int64()], pa.int64(), "stable", "abs"))
    assert_matches_baseline(gpu_context, baseline, "SELECT sum(abs(amount)) FROM t")
    assert (
        "abs is not"
        in explain_placement(gpu_context, "SELECT abs(amount) FROM t")[0]["reason"]
    )

    # Spark's concat returns NULL if any argument is NULL.
    spark_concat = f.spark.concat(col("city"), lit("!")).alias("joined")
    assert collect_sorted_rows(
        gpu_context.table("t").select(spark_concat)
    ) == collect_sorted_rows(baseline.table("t").select(spark_concat))


def test_row_error_has_the_baseline_message(gpu_context):
    gpu_context.sql("SET gpu.fallback = 'cpu'")
    with pytest.raises(Exception, match="Divide by zero"):
        gpu_context.sql("SELECT 1 / id FROM t").collect()


def test_ctrl_c_stops_a_query(gpu_context, baseline):
    long_running_frame = gpu_context.sql(
        "SELECT sum(value % 7) FROM range(9000000000000000)"
    )
    assert "GpuAggregateExec" in long_running_frame.execution_plan().display_indent()
    # A process that was started in the background ignores the signal.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(1, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        long_running_frame.collect()
    assert_gpu_matches_baseline(gpu_context, baseline, TOTALS_SQL)
