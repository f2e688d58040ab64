"""Runs the real launch code on CPU tensors, compiling each kernel for a chosen GPU instead of starting it."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from openrlhf_actor.ops import triton_utils
from openrlhf_actor.ops.logprobs.kernels import tiling

# The most shared memory that one block may use, from the CUDA programming guide's table of compute capabilities.
SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10}


@contextlib.contextmanager
def compiling_for(capability):
    """Yields a list that receives the compiled kernel of every launch."""
    compiled = []
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
    )

    def compile_only(kernel, grid, on, *args, **options):
        compiled.append(kernel.run(*args, grid=grid, warmup=True, **options))

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton_utils, "run", compile_only),
        mock.patch.object(tiling, "gpu_info", lambda device: tiling.Gpu(capability, 100, SHARED_BYTES[capability])),
    ):
        yield compiled
