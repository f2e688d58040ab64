"""`scoring.forward` with results other than a policy's, as a value model would ask for them."""

from dataclasses import dataclass

import pytest
import torch

from openrlhf_actor import Actor, scoring

from ..oracle import MODES, gradient_error, gradients, ragged_batch
from ..tiny import twin_models


@dataclass(frozen=True)
class Values:
    """A scalar, a matrix and an integer for each token."""

    def check(self):
        pass

    def from_hidden(self, layer, hidden, labels, transform):
        return self.from_logits(torch.nn.functional.linear(hidden, layer.weight[:7]) * transform.scale, labels)

    def from_logits(self, logits, labels):
        return {"value": logits[:, 0], "matrix": logits[:, 1:7].view(-1, 2, 3), "best": logits[:, :7].argmax(1)}


def check_values(options, device="cpu", ring=None, hooked=False, average=lambda grads: grads):
    ours, stock = twin_models("cohere", device, logit_scale=0.3)
    actor, (sequences, mask) = Actor(ours, **options), ragged_batch(device)
    if hooked:
        ours.lm_head.register_forward_hook(lambda *_: None)
    request = scoring.ForwardRequest(
        Values(), packing=actor.packing_samples, share=actor.share_prefixes, ring_attn_group=ring
    )
    got = scoring.forward(ours, scoring.Inputs(sequences, mask), request, actor._preparation)

    want, best = torch.zeros(*mask[:, 1:].shape, 7, device=device), torch.full_like(mask[:, 1:], -1)
    for row, real in enumerate(mask):
        if len(places := real.nonzero()[:, 0]) > 1:
            logits = stock(sequences[row, places][None]).logits[0, :-1, :7]
            want[row, places[1:] - 1], best[row, places[1:] - 1] = logits, logits.argmax(1)
    assert got.keys() == {"value", "matrix", "best"}
    assert got["matrix"].shape == (*best.shape, 2, 3)
    assert torch.equal(got["best"], best)
    joined = torch.cat([got["value"][..., None], got["matrix"].flatten(2)], 2)
    torch.testing.assert_close(joined, want, atol=1e-4, rtol=0)
    assert gradient_error(average(gradients(ours, joined)), gradients(stock, want)) < 1e-4


@pytest.mark.parametrize("hooked", [False, True], ids=["from hidden", "from logits"])
@pytest.mark.parametrize("mode", MODES)
def test_named_results_of_any_shape_and_type_come_back_in_place(mode, hooked, device):
    check_values(MODES[mode], device, hooked=hooked)
