"""The `SessionContext` that runs queries on the GPU."""

from __future__ import annotations

import copy
import re
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import datafusion
import pyarrow as pa
from datafusion import (
    CsvReadOptions,
    DataFrame,
    RuntimeEnvBuilder,
    SessionConfig,
    SQLOptions,
)

from . import _native
from ._foreign_library import initialize_rule
from ._table_copy import Partitions, copy_table
from ._table_functions import create_table_functions

if TYPE_CHECKING:
    import pandas as pd
    import polars as pl

_LEADING_COMMENTS = r"(?is)(\s|--[^\n]*\n|/\*([^*]|\*(?!/))*\*/)*"
_EXPLAIN_STATEMENT = re.compile(_LEADING_COMMENTS + r"explain\b")
_RUNTIME_STATEMENT = re.compile(_LEADING_COMMENTS + r"(re)?set\s+datafusion\.runtime\.")
_TERMINATOR_OPTION = re.compile(r"(?is)\bexternal\b.*terminator")


class _GpuOptionsExtension:
    def __datafusion_extension_options__(self) -> object:
        return _native.create_settings_capsule()


class SessionContext(datafusion.SessionContext):
    """A `datafusion.SessionContext` whose queries use the GPU where that is faster.

    It adds the `gpu.*` settings, and the table functions `gpu_explain('SELECT …')`,
    `gpu_devices()` and `gpu_cache()`. Without a usable GPU, queries run on the CPU.
    """

    def __init__(
        self,
        config: SessionConfig | None = None,
        runtime: RuntimeEnvBuilder | None = None,
        *,
        copy_tables: bool = True,
    ) -> None:
        """`config` and `runtime` are as in `datafusion.SessionContext`. The GPU is opened on first use.

        With `copy_tables`, registering a memory table copies it, so that its columns can stay
        on the GPU. Otherwise the table shares the caller's memory and every query uploads it.
        """
        config = copy.copy(config) or SessionConfig().with_information_schema(True)
        super().__init__(config.with_extension(_GpuOptionsExtension()), runtime)
        self._copies_tables = copy_tables
        self._rule = _native.SessionRule(
            self, partial(initialize_rule, copy.copy(runtime))
        )
        self.add_physical_optimizer_rule(self._rule)
        for function in create_table_functions(self._rule):
            self.register_udtf(function)

    def _wrap_derived(self, context: datafusion.SessionContext) -> SessionContext:
        """Wraps `context`, which inherits this session's rule, in this class."""
        derived = copy.copy(self)
        derived.ctx = context.ctx
        return derived

    def enable_url_table(self) -> SessionContext:
        """As in `datafusion.SessionContext`."""
        return self._wrap_derived(super().enable_url_table())

    def with_extensions(self, *args: Any, **kwargs: Any) -> SessionContext:
        """As in `datafusion.SessionContext`."""
        return self._wrap_derived(super().with_extensions(*args, **kwargs))

    def with_logical_extension_codec(self, *args: Any, **kwargs: Any) -> SessionContext:
        """As in `datafusion.SessionContext`."""
        return self._wrap_derived(super().with_logical_extension_codec(*args, **kwargs))

    def with_physical_extension_codec(
        self, *args: Any, **kwargs: Any
    ) -> SessionContext:
        """As in `datafusion.SessionContext`."""
        return self._wrap_derived(
            super().with_physical_extension_codec(*args, **kwargs)
        )

    def with_python_udf_inlining(self, *args: Any, **kwargs: Any) -> SessionContext:
        """As in `datafusion.SessionContext`."""
        return self._wrap_derived(super().with_python_udf_inlining(*args, **kwargs))

    def sql(
        self,
        query: str,
        options: SQLOptions | None = None,
        param_values: dict[str, Any] | None = None,
        **named_params: Any,
    ) -> DataFrame:
        """As in `datafusion.SessionContext`, but an `EXPLAIN` is executed immediately."""
        # Only CREATE TABLE AS runs a plan before DataFusion's method returns.
        if self._copies_tables:
            _native.set_planning_mode(_native.PlanningMode.STORE)
        try:
            frame = super().sql(query, options, param_values, **named_params)
            if _EXPLAIN_STATEMENT.match(query):
                _native.set_planning_mode(_native.PlanningMode.EXPLAIN)
                frame = super().read_batches(frame.collect())
        finally:
            _native.set_planning_mode(_native.PlanningMode.QUERY)
        if _RUNTIME_STATEMENT.match(query):
            self._rule.apply_runtime_setting(self, query)
        if _TERMINATOR_OPTION.search(query):
            self._rule.record_custom_terminator()
        return frame

    def register_csv(self, *args: Any, **kwargs: Any) -> None:
        """As in `datafusion.SessionContext`."""
        self._record_csv_options(*args, *kwargs.values())
        super().register_csv(*args, **kwargs)

    def read_csv(self, *args: Any, **kwargs: Any) -> DataFrame:
        """As in `datafusion.SessionContext`."""
        self._record_csv_options(*args, *kwargs.values())
        return super().read_csv(*args, **kwargs)

    def _record_csv_options(self, *arguments: object) -> None:
        if any(
            isinstance(argument, CsvReadOptions) and argument.terminator
            for argument in arguments
        ):
            self._rule.record_custom_terminator()

    def register_object_store(
        self, schema: str, store: Any, host: str | None = None
    ) -> None:
        """As in `datafusion.SessionContext`. Queries that read the store stay on the CPU."""
        super().register_object_store(schema, store, host)
        if schema.lower().startswith("file:"):
            self._rule.record_custom_file_store()

    def _prepare_table(
        self,
        partitions: Iterable[Iterable[pa.RecordBatch]],
        private_columns: Sequence[int] = (),
        copy_memory_maps: bool = False,
    ) -> Partitions:
        """Returns the batches to register. See `copy_table` for the parameters."""
        if self._copies_tables:
            return copy_table(partitions, private_columns, copy_memory_maps)
        return [list(batches) for batches in partitions]

    def _register_stream(
        self,
        stream: Any,
        name: str | None,
        private_columns: Sequence[int] = (),
        copy_memory_maps: bool = False,
    ) -> DataFrame:
        reader = pa.RecordBatchReader.from_stream(stream)
        [batches] = self._prepare_table([reader], private_columns, copy_memory_maps)
        return super().from_arrow(pa.Table.from_batches(batches, reader.schema), name)

    def from_arrow(self, data: Any, name: str | None = None) -> DataFrame:
        """As in `datafusion.SessionContext`, but see `copy_tables`."""
        pandas = sys.modules.get("pandas")
        if pandas and isinstance(data, pandas.DataFrame):
            return self.from_pandas(data, name)
        if hasattr(data, "__arrow_c_stream__"):
            return self._register_stream(data, name)
        if hasattr(data, "__arrow_c_array__"):
            return self._register_stream(pa.table(pa.record_batch(data)), name)
        return super().from_arrow(data, name)

    def from_pandas(self, data: pd.DataFrame, name: str | None = None) -> DataFrame:
        """As in `datafusion.SessionContext`, but see `copy_tables`."""
        # pyarrow converts Python objects into new buffers, and may share any other column.
        private_columns = [
            index for index, dtype in enumerate(data.dtypes) if dtype == object
        ]
        table = pa.Table.from_pandas(data)
        return self._register_stream(
            table, name, private_columns, copy_memory_maps=True
        )

    def from_polars(self, data: pl.DataFrame, name: str | None = None) -> DataFrame:
        """As in `datafusion.SessionContext`, but see `copy_tables`."""
        return self._register_stream(data.to_arrow(), name)

    def from_pydict(
        self, data: dict[str, list[Any]], name: str | None = None
    ) -> DataFrame:
        """As in `datafusion.SessionContext`, but see `copy_tables`."""
        # pyarrow converts a list into new buffers, and may share a NumPy or Arrow array.
        columns = enumerate(data.values())
        private_columns = [index for index, values in columns if type(values) is list]
        return self._register_stream(pa.Table.from_pydict(data), name, private_columns)

    def from_pylist(
        self, data: list[dict[str, Any]], name: str | None = None
    ) -> DataFrame:
        """As in `datafusion.SessionContext`. The columns may stay on the GPU."""
        table = pa.Table.from_pylist(data)
        return self._register_stream(table, name, range(table.num_columns))

    def create_dataframe(
        self,
        partitions: list[list[pa.RecordBatch]],
        name: str | None = None,
        schema: pa.Schema | None = None,
    ) -> DataFrame:
        """As in `datafusion.SessionContext`, but see `copy_tables`."""
        return super().create_dataframe(self._prepare_table(partitions), name, schema)

    def register_record_batches(
        self, name: str, partitions: list[list[pa.RecordBatch]]
    ) -> None:
        """As in `datafusion.SessionContext`, but see `copy_tables`."""
        super().register_record_batches(name, self._prepare_table(partitions))

    def register_batch(self, name: str, batch: pa.RecordBatch) -> None:
        """As in `datafusion.SessionContext`, but see `copy_tables`."""
        self.register_record_batches(name, [[batch]])

    def read_batches(self, batches: Iterable[pa.RecordBatch]) -> DataFrame:
        """As in `datafusion.SessionContext`, but see `copy_tables`."""
        return super().read_batches(self._prepare_table([batches])[0])
