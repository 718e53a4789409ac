import _thread
import itertools
import os
import signal
import threading

import numpy as np
import pyarrow as pa
import pytest
from datafusion import udf
from helpers import TOTALS_SQL, assert_gpu_matches_baseline

BATCH_ROWS = 8192
BATCHES_PER_CORE = 8


def test_ctrl_c_stops_calls_of_a_udf(gpu_context, baseline, sales_table):
    core_count = os.cpu_count()
    batch_count = BATCHES_PER_CORE * core_count
    call_counter = itertools.count()
    is_interrupted, is_released = threading.Event(), threading.Event()

    class BlockingFunction:
        def __call__(self, values):
            if next(call_counter) == 0:
                _thread.interrupt_main()
            is_interrupted.wait()
            return values

        def __del__(self):
            is_released.set()

    int64_type = pa.int64()
    gpu_context.sql("SET gpu.fallback = 'cpu'")
    gpu_context.register_udf(
        udf(BlockingFunction(), [int64_type], int64_type, "immutable", "block")
    )
    gpu_context.from_pydict({"a": np.arange(batch_count * BATCH_ROWS)}, "numbers")
    frame = gpu_context.sql("SELECT sum(block(a)) FROM numbers")
    assert "GpuAggregateExec" in frame.execution_plan().display_indent()
    # A process that was started in the background ignores the signal.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        frame.collect()
    del frame
    gpu_context.deregister_udf("block")

    # The calls in progress stay blocked during another query, which outlasts the cancellation.
    for context in gpu_context, baseline:
        context.from_arrow(sales_table, "t")
    assert_gpu_matches_baseline(gpu_context, baseline, TOTALS_SQL)
    is_interrupted.set()
    # The function is released once no thread can call it any more.
    while not is_released.wait(0.01):
        gpu_context.sql("SELECT 1").collect()
    assert next(call_counter) <= core_count
