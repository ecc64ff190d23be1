"""A partitioned data set that stays with the executor between steps."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from itertools import batched
from typing import Protocol

from mobility.storage.fingerprints import compute_fingerprint

_REDUCTION_FAN_IN = 8


class Broadcast[Value](Protocol):
    """A picklable handle to a value, which each worker deserializes once."""

    def get(self) -> Value: ...


class Partitions[Value](ABC):
    """An immutable, non-empty list of values. Functions must not write into their arguments, which Ray shares."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __add__(self, other: Partitions[Value]) -> Partitions[Value]:
        """These partitions, followed by those of `other`, which belongs to the same executor."""

    @abstractmethod
    def take(self, indices: Iterable[int]) -> Partitions[Value]:
        """The partitions at `indices`, without a copy."""

    @abstractmethod
    def exchange[Shared, Piece](
        self, function: Callable[[Shared, Value], Sequence[Piece]], shared: Shared | None, count: int
    ) -> Partitions[list[Piece]]:
        """A shuffle. `function` cuts a partition into `count` pieces, and result `j` lists every piece `j`."""

    @abstractmethod
    def zip[Other](self, other: Partitions[Other]) -> Partitions[tuple[Value, Other]]:
        """Pairs each partition with the one at its index in `other`, which belongs to the same executor."""

    @abstractmethod
    def map[Shared, Result](
        self, function: Callable[[Shared, Value], Result], shared: Shared | None = None
    ) -> Partitions[Result]:
        """`function(shared, partition)` for each partition. The results stay with the executor."""

    @abstractmethod
    def collect[Shared, Result](
        self, function: Callable[[Shared, Value], Result], shared: Shared | None = None
    ) -> list[Result]:
        """`function(shared, partition)` for each partition, in order, returned to this process."""

    @abstractmethod
    def reduce[Shared, Result](
        self,
        function: Callable[[Shared, Value], Result],
        shared: Shared | None,
        combine: Callable[[Result, Result], Result] = operator.add,
    ) -> Result:
        """Combines the results of `function(shared, partition)`, in order. `combine` must be associative."""

    def compute_fingerprint(self) -> str:
        """A hash of the contents, for the step cache."""
        return compute_fingerprint(self.collect(_compute_partition_fingerprint))


def _compute_partition_fingerprint(_: None, partition: object) -> str:
    return compute_fingerprint(partition)


def reduce_tree[Node](leaves: Iterable[Node], count: int, merge: Callable[[Sequence[Node]], Node]) -> Node:
    """Merges `count` leaves lazily, in a tree that depends only on `count`, so that float sums are reproducible."""
    level = iter(leaves)
    while count > 1:
        level = (merge(group) for group in batched(level, _REDUCTION_FAN_IN, strict=False))
        count = -(-count // _REDUCTION_FAN_IN)
    return next(level)


class LocalPartitions[Value](Partitions[Value]):
    def __init__(self, values: Iterable[Value]) -> None:
        self.values = list(values)

    def __len__(self) -> int:
        return len(self.values)

    def __add__(self, other: Partitions[Value]) -> Partitions[Value]:
        assert isinstance(other, LocalPartitions)
        return LocalPartitions(self.values + other.values)

    def take(self, indices: Iterable[int]) -> Partitions[Value]:
        return LocalPartitions(self.values[index] for index in indices)

    def exchange[Piece](
        self, function: Callable[..., Sequence[Piece]], shared: object, count: int
    ) -> Partitions[list[Piece]]:
        return LocalPartitions(map(list, zip(*self.collect(function, shared), strict=True)))

    def zip[Other](self, other: Partitions[Other]) -> Partitions[tuple[Value, Other]]:
        assert isinstance(other, LocalPartitions)
        return LocalPartitions(zip(self.values, other.values, strict=True))

    def map[Result](self, function: Callable[..., Result], shared: object = None) -> Partitions[Result]:
        return LocalPartitions(self.collect(function, shared))

    def collect[Result](self, function: Callable[..., Result], shared: object = None) -> list[Result]:
        return [function(shared, value) for value in self.values]

    def reduce[Result](
        self,
        function: Callable[..., Result],
        shared: object,
        combine: Callable[[Result, Result], Result] = operator.add,
    ) -> Result:
        results = (function(shared, value) for value in self.values)
        return reduce_tree(results, len(self), lambda group: reduce(combine, group))
