"""Runs the `datafusion` package's queries on NVIDIA GPUs, with the same results.

>>> import datafusion_cuda
>>> ctx = datafusion_cuda.SessionContext()
"""

from importlib.util import find_spec
from pathlib import Path

from . import _native
from ._context import SessionContext

__all__ = ["SessionContext", "wait_for_warm_ups"]


def wait_for_warm_ups() -> None:
    """Waits until `auto` has prepared the queries that have run more than once.

    Their next runs are then on the GPU if that is faster. Useful before timing a query.
    """
    _native.wait_for_warm_ups()


def _register_nvrtc_directories() -> None:
    """Adds the directories of the `cu12` and `cu13` extras to NVRTC's search path.

    They are then found even if their virtual environment is not activated.
    """
    nvidia_spec = find_spec("nvidia")
    for directory in (nvidia_spec and nvidia_spec.submodule_search_locations) or ():
        _native.add_python_site(Path(directory).parent)


_register_nvrtc_directories()
