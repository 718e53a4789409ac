"""Forks after the step that the first argument names, and prints the child's report as JSON.

It runs as a script, because the pytest process has already started its threads.
"""

import json
import os
import signal
import sys

import datafusion
import datafusion_cuda
import pyarrow as pa
from helpers import DEVICE, explain_placement, measure_metric

SQL = "SELECT sum(a) AS total FROM t WHERE a % 2 = 0"
# The timeout after which SIGALRM terminates the child.
TIMEOUT_SECONDS = 120


def create_session(partition_count, runtime=None):
    config = datafusion.SessionConfig().with_target_partitions(partition_count)
    context = datafusion_cuda.SessionContext(config, runtime)
    context.register_batch("t", pa.record_batch({"a": range(100_000)}))
    return context


def force_gpu(context):
    context.sql(f"SET gpu.device = '{DEVICE}'")
    context.sql("SET gpu.mode = 'force'")


def uses_gpu(context):
    # `measure_metric` needs the datafusion package's threads, which a child may lack.
    plan = context.sql(SQL).execution_plan().display_indent()
    return "Gpu" in plan and measure_metric(context, SQL, "kernels_launched") > 0


def run_child(context):
    force_gpu(context)
    context.sql("SET datafusion.runtime.memory_limit = '1G'")
    datafusion_cuda.wait_for_warm_ups()
    return {
        "total": context.sql(SQL).to_pylist()[0]["total"],
        "used_gpu": uses_gpu(context),
        "reason": explain_placement(context, SQL)[0]["reason"],
    }


def main(parent_step):
    # Once the datafusion package has run a query, a child can run only one partition.
    partition_count = 1 if parent_step == "query" else 2
    contexts = []
    if parent_step == "runtime":
        runtime = datafusion.RuntimeEnvBuilder().with_greedy_memory_pool(1 << 30)
        contexts.append(create_session(partition_count, runtime))
    elif parent_step != "import":
        contexts.append(create_session(partition_count))
    if parent_step == "query":
        force_gpu(contexts[0])
        assert uses_gpu(contexts[0])
    datafusion_cuda.wait_for_warm_ups()
    if os.fork() == 0:
        signal.alarm(TIMEOUT_SECONDS)
        contexts.append(create_session(partition_count))
        print(json.dumps([run_child(context) for context in contexts]), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0


if __name__ == "__main__":
    main(sys.argv[1])
