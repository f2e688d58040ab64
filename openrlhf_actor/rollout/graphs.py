"""Captures a decode step in a CUDA graph, which replays its hundreds of kernels in one launch."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch


class CannotCapture(Exception):
    """The step waits for the GPU, or copies from the host."""


class Graphs:
    """The graphs of one wave. They point into its cache, so they end with it, and their memory goes with them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: list[Any] = []  # an earlier one may still be running
        self._pool: Any = None

    def capture(self, step: Callable[[], None], trusted: bool) -> Callable[[], None]:
        """Returns a function that replays `step`, which has run before. Capturing does not run it.

        Unless the step is `trusted` not to wait, a wait is stopped before it reaches the driver: PyTorch does not
        recover from a capture that CUDA has given up.
        """
        try:
            return self._capture(step, trusted)
        except torch.OutOfMemoryError:
            pass
        torch.cuda.empty_cache()  # graphs need fresh memory, and during a capture the allocator gives none back
        return self._capture(step, trusted)

    def _capture(self, step: Callable[[], None], trusted: bool) -> Callable[[], None]:
        # Not `torch.cuda.graph`, which waits for the GPU and empties the allocator's cache.
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        with torch.cuda.stream(_side_stream(self._device)), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode|The CUDA Graph is empty")
            if self._pool is None:
                _set_up_blas(self._device)
                self._pool = torch.cuda.MemPool()  # unlike a graph's own pool, it is freed as soon as it is dropped
            graph.capture_begin(self._pool.id, capture_error_mode="thread_local")  # NCCL's threads go on
            try:
                with nullcontext() if trusted else _refusing_waits():
                    step()
            finally:
                graph.capture_end()
        return graph.replay

    def close(self) -> None:
        if self._graphs:
            torch.cuda.current_stream(self._device).synchronize()
        for graph in self._graphs:
            graph.reset()
        self._graphs, self._pool = [], None


@cache
def _side_stream(device: torch.device) -> Any:
    """The default stream cannot capture. Always the same one, since cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)


def _set_up_blas(device: torch.device) -> None:
    """Has cuBLAS allocate this stream's workspaces now. During a capture they would pin the graphs' memory."""
    square = torch.zeros(16, 16, dtype=torch.float16, device=device)
    torch.addmm(square[0], square @ square, square.T)


@contextmanager
def _refusing_waits() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if "synchronizing CUDA operation" in str(error) or "graph capture" in str(error):
            raise CannotCapture from None
        raise
    finally:
        torch.cuda.set_sync_debug_mode(before)
