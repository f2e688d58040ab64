"""`nucleus_threshold` against its definition in float64."""

import pytest
import torch

from openrlhf_actor.ops.nucleus import nucleus_threshold


@pytest.mark.interpreter
@pytest.mark.parametrize("share", [1e-9, 0.6, 0.999])
def test_the_threshold_is_the_highest_that_keeps_the_share(share, device):
    logits = torch.randn(3, 5000, device=device) * torch.tensor([[0.1], [6.0], [2.0]], device=device)
    logits[2] = logits[2].round().where(logits[2] > -3, -torch.inf)  # ties, and weights of 0
    weights = (logits - logits.amax(1, keepdim=True)).exp()
    threshold, exact = nucleus_threshold(weights, share), weights.double()
    kept, tighter = (exact.where(weights >= t, 0).sum(1) / exact.sum(1) for t in (threshold, threshold * (1 + 1e-6)))
    assert (kept >= share * (1 - 1e-6)).all() and (tighter < share * (1 + 1e-6)).all()


def test_the_kernel_compiles_once():
    kernels = pytest.importorskip("openrlhf_actor.ops.nucleus_kernels")
    from .logprobs.ahead_of_time import compiling_for

    with compiling_for(90) as compiled:
        for rows in 1, 16:
            kernels.search(torch.ones(rows, 151_936), 0.9)
    assert len({kernel.hash for kernel in compiled}) == 1 and compiled[0].asm["cubin"]
