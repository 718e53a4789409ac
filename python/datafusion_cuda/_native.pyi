from collections.abc import Callable
from pathlib import Path

import datafusion
import pyarrow as pa

from ._foreign_library import ForeignLibrary

class ExportedBatch:
    def __arrow_c_array__(
        self, requested_schema: object = None
    ) -> tuple[object, object]: ...

class SessionRule:
    """The GPU rule of one session."""

    def __init__(
        self,
        session: datafusion.SessionContext,
        initialize: Callable[[], tuple[ForeignLibrary, list[str]]],
    ) -> None:
        """`initialize` is called once, when the first plan is imported.

        It returns the foreign library, and `SET` statements for the session's initial runtime.
        """

    def __datafusion_physical_optimizer_rule__(self) -> object: ...
    def apply_runtime_setting(
        self, session: datafusion.SessionContext, statement: str
    ) -> None:
        """Repeats a SET or RESET of a `datafusion.runtime` setting that `session` has run."""

    def record_custom_file_store(self) -> None:
        """Makes every later query that reads files run in the foreign library."""

    def record_custom_terminator(self) -> None:
        """Makes every later query that reads CSV run in the foreign library."""

    def evaluate_table_function(self, function_name: str) -> ExportedBatch:
        """Evaluates a `gpu_*` table function for the plan that this thread has captured."""

class PlanningMode:
    """The kind of statement that a thread is planning."""

    QUERY: PlanningMode
    STORE: PlanningMode
    """The rows are copied, as by `copy_table`."""
    EXPLAIN: PlanningMode
    """The nodes display their parameters and record row counts."""
    CAPTURE: PlanningMode
    """The plan is left unchanged, and recorded for `SessionRule.evaluate_table_function`."""

def set_planning_mode(planning_mode: PlanningMode) -> None: ...
def copy_table(
    partitions: list[list[pa.RecordBatch]],
    private_columns: list[int],
    copy_memory_maps: bool,
) -> list[list[ExportedBatch]] | None:
    """See `_table_copy.copy_table`. Returns `None` if the table is not to be copied.

    Otherwise it empties the lists in `partitions`, so that each batch is released once copied.
    """

def create_settings_capsule() -> object: ...
def add_python_site(site_directory: Path) -> None: ...
def wait_for_warm_ups() -> None: ...
