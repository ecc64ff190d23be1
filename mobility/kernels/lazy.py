"""A value that several owners share, and that is computed only if one of them needs it."""

from collections.abc import Callable
from functools import cached_property


class Lazy[Value]:
    """`factory(*arguments)`, computed on first use. A pickle holds the value if it has been computed."""

    def __init__[*Arguments](self, factory: Callable[[*Arguments], Value], *arguments: *Arguments) -> None:
        self._factory: Callable[..., Value] = factory
        self._arguments: tuple[object, ...] = arguments

    def get(self) -> Value:
        return self._value

    @cached_property
    def _value(self) -> Value:
        return self._factory(*self._arguments)
