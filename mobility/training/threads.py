"""Scoped control of torch's intra-op thread count."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def limit_torch_threads(thread_count: int | None) -> Iterator[None]:
    """Sets the thread count within the block. None keeps the current count."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count or previous_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)
