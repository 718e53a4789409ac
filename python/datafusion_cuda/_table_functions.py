"""The table functions `gpu_explain`, `gpu_devices` and `gpu_cache`."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import datafusion
import pyarrow as pa
from datafusion import DataFrame, Expr, SQLOptions, TableFunction

from ._native import PlanningMode, SessionRule, set_planning_mode


def create_table_functions(rule: SessionRule) -> list[TableFunction]:
    return [
        TableFunction(
            name, partial(_call_table_function, rule, name), with_session=True
        )
        for name in ("gpu_explain", "gpu_devices", "gpu_cache")
    ]


def _call_table_function(
    rule: SessionRule, name: str, *arguments: Expr, session: datafusion.SessionContext
) -> DataFrame:
    values = [argument.python_value().as_py() for argument in arguments]
    if name != "gpu_explain":
        if values:
            raise ValueError(f"{name} takes no arguments, but got {values}")
        values = ["SELECT 1"]
    if len(values) != 1 or not isinstance(values[0], str):
        raise ValueError(
            f"gpu_explain takes one string, as in gpu_explain('SELECT 1'), but got {values}"
        )

    def evaluate_function() -> pa.RecordBatch:
        # DataFusion executes DDL, DML and SET statements while it plans them.
        options = SQLOptions().with_allow_ddl(False).with_allow_dml(False)
        frame = session.sql(values[0], options.with_allow_statements(False))
        set_planning_mode(PlanningMode.CAPTURE)
        frame.execution_plan()
        return pa.record_batch(rule.evaluate_table_function(name))

    # DataFusion cannot plan a query on a thread that is planning another.
    with ThreadPoolExecutor(1) as pool:
        batch = pool.submit(evaluate_function).result()
    return session.read_batch(batch)
