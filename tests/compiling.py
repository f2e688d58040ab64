"""Compilation in tests."""

from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
from torch._dynamo.backends.debugging import aot_eager_decomp_partition

from openrlhf_actor.layers import graphs, memory

from .oracle import ragged_batch
from .tiny import VOCABULARY


def varied_batches(device="cpu"):
    """Other token counts, segment counts and longest segments; with a shared prefix and without; one sample."""
    sequences, mask = ragged_batch(device)
    unrelated = torch.randint(VOCABULARY, (7, 23), device=device)
    unrelated[:, 0] = torch.arange(7)
    ones = torch.ones_like(unrelated)
    return [(sequences, mask), (unrelated, ones), (sequences[:2], mask[:2]), (unrelated[:1, :3], ones[:1, :3])]


def without_code_generation(device):
    """On a CPU, graphs are traced and split as usual and then interpreted, which saves a C++ build for each."""
    if device != "cpu":
        return nullcontext()
    interpret = lambda graph, inputs, config_patches: aot_eager_decomp_partition(graph, inputs)  # noqa: E731
    return mock.patch("torch._inductor.compile_fx.compile_fx", interpret)


@contextmanager
def counting_graphs():
    """Yields a function that gives the number of layer graphs compiled so far in the block."""
    before = graphs.compiled_graphs
    yield lambda: graphs.compiled_graphs - before


def tiles_of(tokens, hidden_size=32, dtype=torch.float32):
    """Makes the card so small that an MLP takes this many tokens at once."""
    return mock.patch.object(memory, "card_bytes", lambda device: tokens * 32 * 4 * hidden_size * dtype.itemsize)
