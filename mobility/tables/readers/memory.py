"""A split whose rows are in memory, in this process or in another."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pyarrow as pa

from mobility.tables.readers.splits import BATCH_ROWS, FileSplit
from mobility.tables.validation import Batch


@dataclass(frozen=True)
class MemorySplit(FileSplit):
    """`start`, `end` and `size_bytes` count rows, and `file` only names the input in messages."""

    load_table: Callable[[], pa.Table]

    def read_batches(self) -> Iterator[Batch]:
        table = self.load_table()
        for start in range(0, max(table.num_rows, 1), BATCH_ROWS):
            yield Batch(batch := table.slice(start, BATCH_ROWS), size_bytes=batch.num_rows)
