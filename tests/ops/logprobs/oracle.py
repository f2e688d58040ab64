"""The head in float64, and the comparison with it."""

import torch

from openrlhf_actor import linear_logprobs

NATS = 2e-4
RELATIVE = {torch.float32: 5e-5, torch.float16: 1e-3, torch.bfloat16: 4e-3}


def from_logits(logits, labels, temperature=1.0):
    live = labels != -100
    log_p = (logits.double().where(live[..., None], 0) / temperature).log_softmax(-1)
    chosen = log_p.gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    entropy = -(log_p.exp() * log_p.clamp(min=-1e4)).sum(-1)
    return chosen.where(live, 0), entropy.where(live, 0)


def linear(hidden, weight, labels, bias=None, temperature=1.0, logit_scale=1.0, softcap=None):
    z = logit_scale * (hidden @ weight.T + (0 if bias is None else bias))
    return from_logits(z if softcap is None else softcap * torch.tanh(z / softcap), labels, temperature)


def relative_error(got, want):
    return float((got.detach().double() - want.detach()).norm() / want.detach().double().norm().clamp(min=1e-300))


def draw(rows, width, vocabulary, dtype, device, spread=4.0):
    """Draws hidden, weight and uniform labels, for logits of standard deviation `spread`."""
    hidden = torch.randn(rows, width, device=device).to(dtype)
    weight = (torch.randn(vocabulary, width, device=device) * spread / width**0.5).to(dtype)
    return hidden, weight, torch.randint(vocabulary, (rows,), device=device)


def check(
    hidden,
    weight,
    labels,
    bias=None,
    *,
    trained=True,
    entropy_in_loss=False,
    grad_outputs=None,
    budget=4 << 30,
    nats=NATS,
    **options,
):
    """Compares values and gradients with float64. `grad_outputs` (2, ...) is random unless given."""
    inputs = [hidden, weight] + ([] if bias is None else [bias])
    ours = [t.detach().requires_grad_(trained or t is hidden) for t in inputs] + [None]
    exact = [t.detach().double().requires_grad_(trained or t is hidden) for t in inputs] + [None]
    got = linear_logprobs(*ours[:2], labels, bias=ours[2], return_entropy=True, max_saved_bytes=budget, **options)
    want = linear(*exact[:2], labels, exact[2], **options)
    if grad_outputs is None:
        grad_outputs = torch.randn(2, *labels.shape, device=labels.device)
    for pair in got, want:
        (pair[0] * grad_outputs[0] + (pair[1] * grad_outputs[1] if entropy_in_loss else 0)).sum().backward()
    for value, reference in zip(got, want, strict=True):
        assert value.dtype == torch.float32
        torch.testing.assert_close(value.double(), reference, atol=nats, rtol=0)
    assert (got.log_probs <= 0).all()
    assert (got.entropy >= 0).all()
    for leaf, reference in zip(ours[:-1], exact[:-1], strict=True):
        if leaf.requires_grad:
            assert relative_error(leaf.grad, reference.grad) < RELATIVE[leaf.dtype]
    return got
