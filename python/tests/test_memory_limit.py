"""One memory limit bounds the queries of both libraries together."""

import datafusion
import pytest
from helpers import create_context

LIMIT_MIB = 64
# The join holds about 40 MB while its stream is open. A list key keeps it on the CPU.
JOIN_SQL = """
    SELECT s FROM (SELECT id, repeat(CAST(id AS VARCHAR), 2000) s FROM t WHERE id >= 1000) l
    JOIN range(1000000) r ON [l.id] = [r.value % 5000 + 1000]
"""


def create_limited_context(limit_source):
    if limit_source == "statement":
        context = create_context("force")
        context.sql(f"/* small */ SET datafusion.runtime.memory_limit = '{LIMIT_MIB}M'")
    else:
        builder = getattr(datafusion.RuntimeEnvBuilder(), f"with_{limit_source}_pool")
        context = create_context("force", runtime=builder(LIMIT_MIB << 20))
    context.sql("SET datafusion.execution.target_partitions = 1")
    context.sql("SET datafusion.execution.batch_size = 100")
    context.sql("SET datafusion.optimizer.join_reordering = false")
    context.sql("SET gpu.fallback = 'cpu'")
    context.from_pydict({"id": list(range(6000))}, "t")
    return context


@pytest.fixture(params=["statement", "greedy_memory", "fair_spill"])
def context(request):
    return create_limited_context(request.param)


def start_join(context, mode):
    """Returns a stream that holds over half of the limit, in the plugin if `mode` is force."""
    context.sql(f"SET gpu.mode = '{mode}'")
    plan = context.sql(JOIN_SQL).execution_plan()
    assert ("Gpu" in plan.display_indent()) == (mode == "force")
    stream = context.execute(plan, 0)
    next(stream)
    return stream


def test_one_query_cannot_exceed_the_limit(context):
    frame = context.sql("SELECT array_agg(repeat('x', id * 10)) FROM t WHERE id > 0")
    assert "GpuFilterExec" in frame.execution_plan().display_indent()
    with pytest.raises(Exception, match="Resources exhausted"):
        frame.collect()


@pytest.mark.parametrize(
    "modes", [("force", "off"), ("off", "force"), ("force", "force")]
)
def test_two_queries_cannot_exceed_the_limit_together(context, modes):
    stream = start_join(context, modes[0])
    with pytest.raises(Exception, match="Resources exhausted"):
        start_join(context, modes[1])
    assert next(stream).to_pyarrow().num_rows > 0


def test_each_library_can_use_the_whole_limit_sequentially(context):
    # The aggregate holds about 36 MB.
    sql = "SELECT cardinality(array_agg(repeat('x', 2 * id))) AS n FROM t WHERE id > 0"
    for mode in "force", "off", "force":
        context.sql(f"SET gpu.mode = '{mode}'")
        assert context.sql(sql).to_pylist() == [{"n": 5999}]
