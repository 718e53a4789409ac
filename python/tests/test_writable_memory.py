"""The GPU and the CPU read the same values, even after a write to the source buffers of a table."""

import contextlib
import mmap

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from datafusion import udf
from helpers import assert_gpu_matches_baseline, create_context, measure_metric

ROW_COUNT = 10_000
SUM_SQL = "SELECT sum(x) AS total FROM t WHERE x >= 0"


def compute_sum(context):
    """Runs `SUM_SQL` on the GPU and on the CPU, and returns their common result."""
    assert measure_metric(context, SUM_SQL, "kernels_launched") > 0
    assert measure_metric(context, SUM_SQL, "redos") == 0
    gpu_rows = context.sql(SUM_SQL).to_pylist()
    context.sql("SET gpu.mode = 'off'")
    assert context.sql(SUM_SQL).to_pylist() == gpu_rows
    context.sql("SET gpu.mode = 'force'")
    return gpu_rows[0]["total"]


def is_resident(context):
    return measure_metric(context, SUM_SQL, "input_bytes") == 0


def create_batch(values):
    """Creates a batch that shares the memory of the NumPy array `values`."""
    batch = pa.record_batch({"x": values})
    assert batch["x"].buffers()[1].address == values.ctypes.data
    return batch


def register_foreign_buffer(context, values):
    buffer = pa.foreign_buffer(values.ctypes.data, values.nbytes, values)
    array = pa.Array.from_buffers(pa.int64(), len(values), [None, buffer])
    context.from_arrow(pa.table({"x": array}), "t")


def register_arrow_backed_pandas(context, values):
    column = pd.arrays.ArrowExtensionArray(pa.array(values))
    context.from_pandas(pd.DataFrame({"x": column}, copy=False), "t")


REGISTER_FUNCTIONS = {
    "table": lambda context, values: context.from_arrow(pa.table({"x": values}), "t"),
    "batch": lambda context, values: context.from_arrow(create_batch(values), "t"),
    "struct array": lambda context, values: context.from_arrow(
        create_batch(values).to_struct_array(), "t"
    ),
    "small batches": lambda context, values: context.from_arrow(
        pa.Table.from_batches(pa.table({"x": values}).to_batches(100)), "t"
    ),
    "foreign buffer": register_foreign_buffer,
    "pydict of NumPy": lambda context, values: context.from_pydict(
        {"y": list(values), "x": values}, "t"
    ),
    "pydict of Arrow": lambda context, values: context.from_pydict(
        {"x": pa.array(values)}, "t"
    ),
    "pandas": lambda context, values: context.from_pandas(
        pd.DataFrame({"x": values}, copy=False), "t"
    ),
    "pandas stream": lambda context, values: context.from_arrow(
        pd.DataFrame({"x": values}, copy=False), "t"
    ),
    "Arrow-backed pandas": register_arrow_backed_pandas,
    "polars": lambda context, values: context.from_polars(
        pl.DataFrame({"x": values}), "t"
    ),
    "polars stream": lambda context, values: context.from_arrow(
        pl.DataFrame({"x": values}), "t"
    ),
    "create_dataframe": lambda context, values: context.create_dataframe(
        [[create_batch(values)]], "t"
    ),
    "register_batch": lambda context, values: context.register_batch(
        "t", create_batch(values)
    ),
    "register_record_batches": lambda context, values: context.register_record_batches(
        "t", [[create_batch(values)]]
    ),
    "read_batch": lambda context, values: context.register_view(
        "t", context.read_batch(create_batch(values))
    ),
    "read_batches": lambda context, values: context.register_view(
        "t", context.read_batches([create_batch(values)])
    ),
    "derived session": lambda context, values: context.with_python_udf_inlining(
        enabled=False
    ).register_batch("t", create_batch(values)),
}


@pytest.fixture
def values():
    return np.ones(ROW_COUNT, dtype="int64")


@pytest.mark.parametrize(
    "register", REGISTER_FUNCTIONS.values(), ids=REGISTER_FUNCTIONS
)
def test_a_registered_table_is_a_resident_snapshot(gpu_context, values, register):
    register(gpu_context, values)
    assert compute_sum(gpu_context) == ROW_COUNT
    values.fill(2)
    assert compute_sum(gpu_context) == ROW_COUNT
    assert is_resident(gpu_context)


def test_a_write_through_pandas_does_not_change_a_polars_table(gpu_context, values):
    frame = pd.DataFrame({"x": values})
    gpu_context.from_polars(pl.from_pandas(frame), "t")
    assert compute_sum(gpu_context) == ROW_COUNT
    frame.loc[0, "x"] = 100
    assert compute_sum(gpu_context) == ROW_COUNT


def list_buffers(array):
    """Returns every non-empty buffer of `array`, including those of a dictionary."""
    buffers = [buffer for buffer in array.buffers() if buffer]
    if pa.types.is_dictionary(array.type):
        buffers += list_buffers(array.dictionary)
    return buffers


STRINGS = [None if row % 7 == 0 else f"a long string, {row % 9}" for row in range(400)]
ARRAY_FACTORIES = {
    "integers": lambda: pa.array([None, *range(399)]),
    "booleans": lambda: pa.array([None, True, False, True] * 100),
    "strings": lambda: pa.array(STRINGS),
    "string views": lambda: pa.array(STRINGS, pa.string_view()),
    "inline string views": lambda: pa.array(["a", None] * 200, pa.string_view()),
    "binary views": lambda: pa.array(STRINGS, pa.binary_view()),
    "dictionary": lambda: pa.array(STRINGS).dictionary_encode(),
    "lists of views": lambda: pa.array(
        [[string] for string in STRINGS], pa.list_(pa.string_view())
    ),
    "structs": lambda: pa.array([{"s": string} for string in STRINGS]),
    "fixed-size lists": lambda: pa.array([[1, 2]] * 400, pa.list_(pa.int8(), 2)),
    "maps": lambda: pa.array([[("k", 1)]] * 400, pa.map_(pa.string(), pa.int8())),
}


@pytest.mark.parametrize("batch_size", [400, 3])
@pytest.mark.parametrize("create_array", ARRAY_FACTORIES.values(), ids=ARRAY_FACTORIES)
def test_no_buffer_of_any_type_is_shared(auto_context, create_array, batch_size):
    array = create_array()
    expected = array.to_pylist()[5:]
    batches = pa.table({"x": array}).slice(5).to_batches(batch_size)
    frame = auto_context.read_batches(batches)
    for buffer in list_buffers(array):
        memoryview(buffer).cast("B")[:] = bytes(buffer.size)
    assert frame.to_pydict()["x"] == expected


def test_a_shared_dictionary_is_copied_once(auto_context):
    table = pa.table({"x": pa.array(STRINGS).dictionary_encode()})
    batches = auto_context.read_batches(table.to_batches(100)).collect()
    assert len(batches) == 4
    assert len({batch["x"].dictionary.buffers()[2].address for batch in batches}) == 1


def test_a_large_table_is_copied_in_order(auto_context):
    auto_context.sql("SET datafusion.execution.target_partitions = 1")
    values = np.arange(5_000_000, dtype="int32")
    frame = auto_context.from_arrow(pa.table({"a": values, "b": values[::-1]}))
    copy = frame.to_arrow_table()
    assert np.array_equal(copy["a"], values)
    assert np.array_equal(copy["b"], values[::-1])


def assert_writes_are_visible(context, values):
    assert compute_sum(context) == ROW_COUNT
    values.fill(2)
    assert compute_sum(context) == 2 * ROW_COUNT
    assert not is_resident(context)


def test_a_table_is_shared_without_copy_tables(values):
    context = create_context("force", copy_tables=False)
    context.from_arrow(pa.table({"x": values}), "t")
    assert_writes_are_visible(context, values)


def test_a_memory_mapped_file_is_shared(gpu_context, values, tmp_path):
    path = tmp_path / "values"
    values.tofile(path)
    with pa.memory_map(str(path)) as file:
        array = pa.Array.from_buffers(pa.int64(), ROW_COUNT, [None, file.read_buffer()])
    gpu_context.from_arrow(pa.table({"x": array}), "t")
    assert_writes_are_visible(gpu_context, np.memmap(path, "int64", "r+"))


def test_shared_memory_is_shared(gpu_context):
    values = np.frombuffer(mmap.mmap(-1, 8 * ROW_COUNT), "int64")
    values.fill(1)
    gpu_context.from_pydict({"x": values}, "t")
    assert_writes_are_visible(gpu_context, values)


def test_a_frame_of_another_session_is_shared(gpu_context, baseline, values):
    gpu_context.register_view("t", baseline.read_batch(create_batch(values)))
    assert_writes_are_visible(gpu_context, values)


def test_a_plan_that_runs_twice_reads_shared_memory_again(
    gpu_context, baseline, values
):
    gpu_context.sql("SET datafusion.execution.target_partitions = 1")
    gpu_context.register_view("t", baseline.read_batch(create_batch(values)))
    plan = gpu_context.sql(SUM_SQL).execution_plan()
    assert "GpuAggregateExec" in plan.display_indent()
    for value in 1, 2:
        values.fill(value)
        [batch] = gpu_context.execute(plan, 0)
        assert batch.to_pyarrow().to_pylist() == [{"total": value * ROW_COUNT}]


def test_a_table_stays_resident_when_joined_to_a_shared_one(
    gpu_context, baseline, sales_table, values
):
    for context in gpu_context, baseline:
        context.register_view("t", baseline.read_batch(create_batch(values)))
        context.from_arrow(sales_table, "sales")
    sql = "SELECT sum(amount) FROM sales JOIN t ON id = x"
    assert_gpu_matches_baseline(gpu_context, baseline, sql)
    assert measure_metric(gpu_context, sql, "resident_bytes") > 0


@pytest.fixture(params=["table", "UDF"])
def aliasing_query(request, gpu_context, baseline, values):
    """A query whose result shares the memory of `values`."""
    gpu_context.sql("SET gpu.fallback = 'cpu'")
    gpu_context.sql("SET datafusion.execution.target_partitions = 1")
    gpu_context.sql(f"SET datafusion.execution.batch_size = {ROW_COUNT}")
    if request.param == "table":
        gpu_context.register_view("source", baseline.read_batch(create_batch(values)))
        return "SELECT x FROM source"
    gpu_context.from_pydict({"x": [0] * ROW_COUNT}, "source")
    int64_type = pa.int64()
    gpu_context.register_udf(
        udf(lambda _: pa.array(values), [int64_type], int64_type, "volatile", "f")
    )
    return "SELECT f(x) AS x FROM source"


def test_create_table_as_copies_shared_memory(gpu_context, values, aliasing_query):
    gpu_context.sql(f"CREATE TABLE t AS {aliasing_query}")
    assert compute_sum(gpu_context) == ROW_COUNT
    values.fill(2)
    assert compute_sum(gpu_context) == ROW_COUNT
    assert is_resident(gpu_context)


def test_inserted_shared_memory_is_not_cached(gpu_context, values, aliasing_query):
    gpu_context.from_pydict({"x": [0]}, "t")
    gpu_context.sql(f"INSERT INTO t {aliasing_query}").collect()
    assert_writes_are_visible(gpu_context, values)


def test_a_cached_frame_over_shared_memory_is_not_resident(
    gpu_context, values, aliasing_query
):
    gpu_context.register_view("t", gpu_context.sql(aliasing_query).cache())
    assert_writes_are_visible(gpu_context, values)


def write_to_pandas(frame):
    frame.loc[0, "x"] = 100


def write_to_polars(frame):
    frame[0, "x"] = 100


def write_to_numpy(array):
    array.setflags(write=True)
    array.fill(100)


def write_to_buffer(batch):
    memoryview(batch["x"].buffers()[1])[0] = 100


RESULT_WRITERS = {
    "buffer": lambda frame: write_to_buffer(frame.collect()[0]),
    "stream": lambda frame: write_to_buffer(pa.table(frame).to_batches()[0]),
    "NumPy": lambda frame: write_to_numpy(frame.collect()[0]["x"].to_numpy()),
    "DLPack": lambda frame: write_to_numpy(np.from_dlpack(frame.collect()[0]["x"])),
    "pandas": lambda frame: write_to_pandas(frame.to_pandas()),
    "zero-copy pandas": lambda frame: write_to_pandas(
        frame.collect()[0].to_pandas(split_blocks=True)
    ),
    "polars": lambda frame: write_to_polars(frame.to_polars()),
    "polars to NumPy": lambda frame: write_to_numpy(
        pl.from_arrow(frame.collect()[0])["x"].to_numpy(writable=True)
    ),
}


@pytest.mark.parametrize("write", RESULT_WRITERS.values(), ids=RESULT_WRITERS)
def test_a_result_cannot_write_to_its_table(gpu_context, write):
    frame = gpu_context.from_pydict({"x": [1] * ROW_COUNT}, "t")
    assert compute_sum(gpu_context) == ROW_COUNT
    # A library either rejects a write to read-only memory, or makes a copy first.
    with contextlib.suppress(ValueError, TypeError):
        write(frame)
    assert compute_sum(gpu_context) == ROW_COUNT
