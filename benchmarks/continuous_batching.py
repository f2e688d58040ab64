"""transformers' continuous batching at its best on a machine without flash-attn 2 or 3: the peer of `generate`."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching import initialization
from transformers.integrations import flash_paged

from openrlhf_actor.layers import liger

ATTENTION = "paged|flash_attention_2"


def _varlen(q: Tensor, k: Tensor, v: Tensor, *lengths: Any, softmax_scale: float, **_: Any) -> Tensor:
    return torch.ops.aten._flash_attention_forward(q, k, v, *lengths, 0.0, True, False, scale=softmax_scale)[0]


@contextmanager
def builtin_flash_attention() -> Iterator[None]:
    """Gives it PyTorch's build of FlashAttention-2. Without a flash kernel it uses no CUDA graphs."""
    kernels = {"attribute": "lazy_import_paged_flash_attention", "new": lambda *_, **__: (_varlen, None)}
    with mock.patch.object(flash_paged, **kernels), mock.patch.object(initialization, **kernels):
        yield


class GenerateBatch:
    """`generate_batch` with Liger's kernels. It keeps its cache and its CUDA graphs from call to call."""

    def __init__(self, model: Any) -> None:
        self.model = model
        if model.device.type == "cuda":
            liger.apply(model)
        self.model.config._attn_implementation = ATTENTION
        self.config = GenerationConfig(do_sample=True, top_k=0, pad_token_id=0)
        gc.freeze()  # each call ends with a full collection, which should not be charged for the benchmark's objects

    def __call__(self, prompts: Tensor, n: int, max_new_tokens: int, eos: list[int]) -> int:
        """Returns the number of sampled tokens."""
        self.config.max_new_tokens, self.config.eos_token_id = max_new_tokens, eos or -1
        batching = ContinuousBatchingConfig(use_cuda_graph=prompts.is_cuda, max_memory_percent=0.3)
        rows = prompts.repeat_interleave(n, 0).tolist()  # it shares the blocks of equal prompts
        with builtin_flash_attention():
            results = self.model.generate_batch(rows, self.config, batching, persistent_manager=True)
        if len(results) != len(rows) or any(result.error for result in results.values()):
            raise RuntimeError("generate_batch lost some requests")
        return sum(len(result.generated_tokens) for result in results.values())

    def close(self) -> None:
        self.model.destroy_cached_continuous_batching_manager()
        gc.unfreeze()
