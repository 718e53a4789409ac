import datafusion
import pyarrow as pa
import pytest
from helpers import create_context


@pytest.fixture
def auto_context():
    """A session with the default settings."""
    return create_context()


@pytest.fixture
def gpu_context(auto_context):
    """A session in which a query fails if an operator would run on the CPU."""
    auto_context.sql("SET gpu.mode = 'force'")
    auto_context.sql("SET gpu.fallback = 'error'")
    return auto_context


@pytest.fixture
def baseline():
    return datafusion.SessionContext()


@pytest.fixture
def sales_table():
    row_indices = range(60_000)
    return pa.table(
        {
            "id": list(row_indices),
            "amount": [
                None if row % 11 == 0 else row * 7 % 1000 for row in row_indices
            ],
            "city": [
                None if row % 13 == 0 else f"città {row % 5}" for row in row_indices
            ],
        }
    )
