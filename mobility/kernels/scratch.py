"""Thread-local scratch space for kernels that release the GIL."""

import threading
from collections.abc import Callable


class ThreadLocal[Value]:
    """Each thread's own `factory(*arguments)`, created on first use. A pickle holds no thread's value."""

    def __init__[*Arguments](self, factory: Callable[[*Arguments], Value], *arguments: *Arguments) -> None:
        self._factory: Callable[..., Value] = factory
        self._arguments: tuple[object, ...] = arguments
        self._thread_state = threading.local()

    def __reduce__(self) -> tuple[object, ...]:
        return ThreadLocal, (self._factory, *self._arguments)

    def get(self) -> Value:
        if not hasattr(self._thread_state, "value"):
            self._thread_state.value = self._factory(*self._arguments)
        return self._thread_state.value
