"""Session setup, plan metrics and assertions that the tests share."""

import os

import datafusion_cuda

DEVICE = os.environ.get("DATAFUSION_CUDA_TEST_DEVICE", "emulator")
TOTALS_SQL = "SELECT city, sum(amount), count(*) FROM t WHERE id % 3 = 1 GROUP BY city"


def create_context(mode="auto", **arguments):
    """Creates a session on the test device. `arguments` are those of `SessionContext`."""
    context = datafusion_cuda.SessionContext(**arguments)
    context.sql(f"SET gpu.device = '{DEVICE}'")
    context.sql(f"SET gpu.mode = '{mode}'")
    return context


def collect_sorted_rows(frame):
    """Returns the sorted rows of `frame`, and its schema."""
    table = frame.to_arrow_table()
    return sorted(map(repr, table.to_pylist())), table.schema


def measure_metric(context, sql, name):
    """Runs `sql`, and sums the metric `name` over the nodes of its plan."""
    plan = context.sql(sql).execution_plan()
    for partition in range(plan.partition_count):
        list(context.execute(plan, partition))
    return sum(metrics.sum_by_name(name) or 0 for _, metrics in plan.collect_metrics())


def assert_matches_baseline(gpu_context, baseline, sql):
    assert collect_sorted_rows(gpu_context.sql(sql)) == collect_sorted_rows(
        baseline.sql(sql)
    )


def assert_gpu_matches_baseline(gpu_context, baseline, sql):
    assert_matches_baseline(gpu_context, baseline, sql)
    assert measure_metric(gpu_context, sql, "kernels_launched") > 0
    assert measure_metric(gpu_context, sql, "redos") == 0


def list_resident_columns(context):
    return sorted(context.sql("SELECT * FROM gpu_cache()").to_pydict()["column"])


def explain_placement(context, sql):
    escaped_sql = sql.replace("'", "''")
    return context.sql(f"SELECT * FROM gpu_explain('{escaped_sql}')").to_pylist()
