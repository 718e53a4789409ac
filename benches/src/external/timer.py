"""Times the requests that arrive on standard input, each a line of JSON.

A request lists the name of an action and its arguments. The response is
{"Ok": {"ms": milliseconds, "rows": count}} or {"Err": message}.
"""

import json
import sys
import time
from collections.abc import Callable, Iterable, Sized

# An action returns its result batches, or None if it has no result.
Action = Callable[..., Iterable[Sized] | None]


def time_action(action: Action, arguments: list[str]) -> dict[str, object]:
    """Times `action(*arguments)`, excluding counting and freeing the result rows."""
    start = time.perf_counter()
    try:
        batches = action(*arguments)
    except Exception as error:  # noqa: BLE001 - DataFusion raises plain Exceptions.
        return {"Err": str(error).replace("\n", " ")}
    ms = (time.perf_counter() - start) * 1e3
    return {"Ok": {"ms": ms, "rows": sum(map(len, batches or ()))}}


def serve_requests(**actions: Action) -> None:
    """Dispatches requests to `actions` until standard input reaches EOF."""
    print("ready", flush=True)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(time_action(actions[name], arguments)), flush=True)
