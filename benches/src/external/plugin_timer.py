"""Times statements in the plugin's Python package."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from timer import serve_requests

try:
    import datafusion_cuda
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError as error:
    sys.exit(f"{error}: install the wheel that `maturin build` builds in python/")

context = datafusion_cuda.SessionContext()


def register_memory(name: str, directory: str, batch_size: str) -> None:
    """Loads Parquet files, with the types of the Arrow schema that they were written from."""

    def read_file(path: Path) -> pa.Table:
        file = pq.ParquetFile(path)
        batches = file.iter_batches(int(batch_size), use_threads=False)
        return pa.Table.from_batches(batches, file.schema_arrow)

    with ThreadPoolExecutor() as pool:
        tables = pool.map(read_file, sorted(Path(directory).glob("*.parquet")))
    context.from_arrow(pa.concat_tables(tables), name)


serve_requests(
    sql=lambda statement: context.sql(statement).collect(),
    register_memory=register_memory,
    register_parquet=context.register_parquet,
    wait_for_warm_ups=datafusion_cuda.wait_for_warm_ups,
)
