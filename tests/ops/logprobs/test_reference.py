"""The PyTorch reference, which is what the CPU runs."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from openrlhf_actor.ops.logprobs import LogitTransform, reference


class LargestTensor(TorchDispatchMode):
    """Records the size of the largest tensor that any operator returns."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        self.elements = max([self.elements, *(t.numel() for t in tree_leaves(out) if torch.is_tensor(t))])
        return out


def test_the_cpu_works_in_bounded_pieces():
    hidden, weight = torch.randn(reference.BLOCK_ROWS, 8), torch.randn(20_000, 8)
    labels, shift = torch.zeros(len(hidden), dtype=torch.long), torch.zeros(len(hidden))
    with LargestTensor() as largest:
        reference.exp_sums(hidden, weight, None, labels, shift, LogitTransform(), None)
    assert 0 < largest.elements < len(hidden) * len(weight) / 10
