import datafusion
import datafusion_cuda
import pytest
from helpers import (
    TOTALS_SQL,
    assert_matches_baseline,
    explain_placement,
    list_resident_columns,
)


def test_session_subclasses_datafusion_session(auto_context):
    assert isinstance(auto_context, datafusion.SessionContext)
    assert auto_context.sql("SHOW gpu.mode").to_pydict()["value"] == ["auto"]


def test_invalid_setting_is_rejected(auto_context):
    with pytest.raises(Exception, match="gpu.mode cannot be 'fast'"):
        auto_context.sql("SET gpu.mode = 'fast'")
    with pytest.raises(Exception, match="there is no setting gpu.speed"):
        auto_context.sql("SET gpu.speed = 1")


def test_set_in_a_string_literal_is_not_executed(auto_context):
    string = "\nSET datafusion.runtime.memory_limit"
    auto_context.from_pydict({"a": [1]}, "t")
    assert auto_context.sql(f"SELECT '{string}' AS a FROM t").to_pydict() == {
        "a": [string]
    }


def test_explain_and_table_functions_report_gpu_use(gpu_context, sales_table):
    gpu_context.from_arrow(sales_table, "t")
    devices = {
        row["operator"]: row["device"]
        for row in explain_placement(gpu_context, TOTALS_SQL)
    }
    assert devices["GpuAggregateExec"] == "gpu"
    assert (
        "kernels_launched"
        in gpu_context.sql(f"EXPLAIN ANALYZE {TOTALS_SQL}").to_pydict()["plan"][0]
    )
    assert (
        "GpuFilterExec: id@0 % 3 = 1"
        in gpu_context.sql(f"EXPLAIN {TOTALS_SQL}").to_pydict()["plan"][1]
    )
    assert "output_rows=20.00 K" in str(
        gpu_context.sql(f"EXPLAIN ANALYZE {TOTALS_SQL}").to_pydict()
    )
    assert None in gpu_context.sql("SELECT * FROM gpu_devices()").to_pydict()["problem"]


def test_gpu_explain_rejects_ddl_and_dml(gpu_context, sales_table):
    gpu_context.from_arrow(sales_table, "t")
    for statement in "DELETE FROM t", "DROP TABLE t":
        with pytest.raises(Exception, match="not supported"):
            explain_placement(gpu_context, statement)
    assert gpu_context.table("t").count() == sales_table.num_rows


def test_auto_mode_warms_up_a_repeated_query(auto_context, baseline, sales_table):
    sales_table = sales_table.rename_columns(["id", "amount", "repeated"])
    for context in auto_context, baseline:
        context.from_arrow(sales_table, "t")
    sql = "SELECT count(*) FROM t WHERE repeated ~ 'c.*[13]'"
    assert "first run" in explain_placement(auto_context, sql)[0]["reason"]
    for _ in range(2):
        assert_matches_baseline(auto_context, baseline, sql)
        datafusion_cuda.wait_for_warm_ups()
    assert "repeated" in list_resident_columns(auto_context)


def test_missing_device_falls_back_to_the_cpu(gpu_context, baseline, sales_table):
    gpu_context.sql("SET gpu.device = 99")
    gpu_context.sql("SET gpu.fallback = 'cpu'")
    for context in gpu_context, baseline:
        context.from_arrow(sales_table, "t")
    assert_matches_baseline(gpu_context, baseline, TOTALS_SQL)
    assert {row["device"] for row in explain_placement(gpu_context, TOTALS_SQL)} == {
        "cpu"
    }
