import json
import subprocess
import sys
from pathlib import Path

import pytest

EXPECTED_TOTAL = sum(range(0, 100_000, 2))


def run_scenario(parent_step):
    """Returns the child's reports: for the session that it inherited, if any, and for a new one."""
    command = [
        sys.executable,
        Path(__file__).with_name("fork_scenario.py"),
        parent_step,
    ]
    return json.loads(subprocess.check_output(command))


@pytest.mark.parametrize("parent_step", ["import", "context", "runtime"])
def test_a_child_uses_the_gpu_if_its_parent_ran_no_query(parent_step):
    reports = run_scenario(parent_step)
    results = {(report["total"], report["used_gpu"]) for report in reports}
    assert results == {(EXPECTED_TOTAL, True)}


def test_a_child_uses_the_cpu_if_its_parent_used_the_gpu():
    inherited, created = run_scenario("query")
    for report in inherited, created:
        assert (report["total"], report["used_gpu"]) == (EXPECTED_TOTAL, False)
        assert "forked" in report["reason"]
