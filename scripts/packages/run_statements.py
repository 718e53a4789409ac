"""Runs each argument as a statement, and prints its result."""

import sys

import datafusion_cuda

context = datafusion_cuda.SessionContext()
for statement in sys.argv[1:]:
    context.sql(statement).show()
