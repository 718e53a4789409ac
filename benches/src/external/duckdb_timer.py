"""Times statements in DuckDB."""

import sys
from pathlib import Path

from timer import serve_requests

try:
    import duckdb
except ImportError:
    sys.exit("DuckDB is not installed: pip install duckdb")

# DuckDB 2 renamed the method that executes a query and materializes its result.
MATERIALIZE = "execute" if duckdb.__version__.startswith("1.") else "materialize"

connection = duckdb.connect(
    config={
        "autoinstall_known_extensions": False,
        "temp_directory": str(Path(__file__).with_name("spill")),
    }
)
connection.execute("SET enable_progress_bar = false")


def execute_sql(statement: str) -> None:
    """Runs a statement to completion, without converting rows to Python objects."""
    relation = connection.sql(statement)
    if relation is not None:
        getattr(relation, MATERIALIZE)()


serve_requests(sql=execute_sql)
