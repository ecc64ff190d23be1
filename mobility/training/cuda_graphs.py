"""Replays a function as a CUDA graph, so that a training step costs the host one launch, not one for each kernel."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

# cuBLAS, cuDNN and autograd initialise lazily, which must not happen during a capture.
_WARM_UP_CALL_COUNT = 3


class GraphedFunction[Result]:
    """Captures one graph for each shape of the argument. A call overwrites the result of the previous one."""

    def __init__(self, function: Callable[[Tensor], Result], device: torch.device) -> None:
        self._function, self._stream = function, torch.cuda.Stream(device)
        self._call_counts = Counter[torch.Size]()
        self._graphs: dict[torch.Size, tuple[torch.cuda.CUDAGraph, Tensor, Result]] = {}

    def __call__(self, argument: Tensor) -> Result:
        self._call_counts[argument.shape] += 1
        if self._call_counts[argument.shape] <= _WARM_UP_CALL_COUNT:
            return self._run_on_capture_stream(argument)
        if argument.shape not in self._graphs:
            graph, static_argument = torch.cuda.CUDAGraph(), argument.clone()
            # NCCL's watchdog thread calls CUDA at any time, which would invalidate a capture in the default mode.
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                self._graphs[argument.shape] = graph, static_argument, self._function(static_argument)
        graph, static_argument, result = self._graphs[argument.shape]
        static_argument.copy_(argument)
        graph.replay()
        return result

    def _run_on_capture_stream(self, argument: Tensor) -> Result:
        main_stream = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(main_stream)
        with torch.cuda.stream(self._stream):
            result = self._function(argument)
        main_stream.wait_stream(self._stream)
        return result
