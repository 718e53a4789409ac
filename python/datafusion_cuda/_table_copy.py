"""Copies the batches of a memory table into immutable memory."""

from collections.abc import Iterable, Sequence

import pyarrow as pa

from . import _native

Partitions = list[list[pa.RecordBatch]]


def copy_table(
    partitions: Iterable[Iterable[pa.RecordBatch]],
    private_columns: Sequence[int] = (),
    copy_memory_maps: bool = False,
) -> Partitions:
    """Returns the same rows in immutable memory, whose columns may stay on the GPU.

    `private_columns` are the indices of columns whose buffers nothing else references.
    Unless `copy_memory_maps` is set, a memory-mapped table is returned without a copy.
    """
    sources = [list(batches) for batches in partitions]
    copies = _native.copy_table(sources, list(private_columns), copy_memory_maps)
    if copies is None:
        return sources
    return [list(map(pa.record_batch, batches)) for batches in copies]
