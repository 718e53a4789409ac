"""The objects of the `datafusion` package (the foreign library) that the native module uses."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import datafusion
from datafusion import (
    AggregateUDF,
    Expr,
    LogicalPlan,
    RuntimeEnvBuilder,
    ScalarUDF,
    WindowUDF,
)

Function = ScalarUDF | AggregateUDF | WindowUDF

# Maps a capsule name to the function's class and the `SessionContext` method that looks it up.
_FUNCTION_TYPES: dict[str, tuple[type[Function], str]] = {
    "datafusion_scalar_udf": (ScalarUDF, "udf"),
    "datafusion_aggregate_udf": (AggregateUDF, "udaf"),
    "datafusion_window_udf": (WindowUDF, "udwf"),
}

_RUNTIME_SETTINGS = """
    SELECT name, value FROM information_schema.df_settings
    WHERE name IN ('datafusion.runtime.memory_limit', 'datafusion.runtime.temp_directory')
      AND value <> 'unlimited'
"""


def _create_scan_context(batch_size: int) -> datafusion.SessionContext:
    config = datafusion.SessionConfig().with_batch_size(batch_size)
    # Work stealing would consume a file scan's queue, which its later execution needs.
    config.set("datafusion.execution.enable_file_stream_work_stealing", "false")
    return datafusion.SessionContext(config)


class ForeignLibrary:
    """The sessions and functions that `foreign_library.rs` reads by attribute name."""

    sample_row_count = 64

    def __init__(self) -> None:
        # Scans memory tables without slicing their batches.
        self.scan_context = _create_scan_context(1 << 40)
        self.sample_context = _create_scan_context(self.sample_row_count)
        self._built_in_calls: dict[tuple[str, str], Expr] = {}
        self.reserved_names: set[str] = set()
        spark_context = datafusion.SessionContext()
        spark_context.enable_spark_functions()
        for _, method_name in _FUNCTION_TYPES.values():
            self.reserved_names.update(getattr(spark_context, f"{method_name}s")())
            functions = {
                (method_name, name): getattr(self.scan_context, method_name)(name)()
                for name in getattr(self.scan_context, f"{method_name}s")()
            }
            self._built_in_calls.update(functions)
            # Each scan's task context would copy the function registry.
            for _, name in functions:
                for context in self.scan_context, self.sample_context:
                    getattr(context, f"deregister_{method_name}")(name)
        self._empty_frame = self.scan_context.empty_table()

    def find_shadowing_function(
        self, functions: list[tuple[str, str, Any]]
    ) -> str | None:
        """Returns the name of one of `functions` that shadows a built-in one, like Spark's `round`.

        Each function is a tuple of its capsule's name, its own name, and the capsule.
        """
        actual_calls, expected_calls = [], []
        for capsule_name, name, capsule in functions:
            function_class, method_name = _FUNCTION_TYPES[capsule_name]
            if (method_name, name) not in self._built_in_calls:
                return name
            actual_calls.append(function_class.from_pycapsule(capsule)())
            expected_calls.append(self._built_in_calls[method_name, name])
        if self._create_plan(actual_calls) == self._create_plan(expected_calls):
            return None
        if len(functions) == 1:
            return functions[0][1]
        return next(
            filter(
                None,
                (self.find_shadowing_function([function]) for function in functions),
            )
        )

    def _create_plan(self, calls: list[Expr]) -> LogicalPlan:
        """Wraps `calls` in a plan without type-checking them. Unlike functions, plans support `==`."""
        return self._empty_frame.repartition_by_hash(*calls, num=1).logical_plan()


_get_foreign_library = cache(ForeignLibrary)


def _read_runtime_settings(runtime: RuntimeEnvBuilder) -> list[str]:
    """Returns the `SET` statements that give another session the settings of `runtime`."""
    # A query of one partition needs no worker thread; they may all be waiting for this one.
    config = datafusion.SessionConfig().with_target_partitions(1)
    context = datafusion.SessionContext(config.with_information_schema(True), runtime)
    statements = []
    for setting in context.sql(_RUNTIME_SETTINGS).to_pylist():
        value = setting["value"].replace("'", "''")
        statements.append(f"SET {setting['name']} = '{value}'")
    return statements


def initialize_rule(
    runtime: RuntimeEnvBuilder | None,
) -> tuple[ForeignLibrary, list[str]]:
    """The `initialize` argument of `_native.SessionRule`, for a session created with `runtime`."""
    if runtime is None:
        return _get_foreign_library(), []
    # DataFusion cannot plan a query on a thread that is planning another.
    with ThreadPoolExecutor(1) as pool:
        settings = pool.submit(_read_runtime_settings, runtime).result()
    return _get_foreign_library(), settings
