"""Top-k, scored ids, supports and divergences in float64, and the comparison with them."""

import torch

from openrlhf_actor import linear_divergence
from openrlhf_actor.ops.logprobs import Head, LogitTransform, read_head

from .oracle import NATS, RELATIVE, relative_error


def log_softmax(hidden, weight, bias=None, temperature=1.0, logit_scale=1.0, softcap=None):
    z = logit_scale * (hidden.double() @ weight.double().T + (0 if bias is None else bias.double()))
    return ((z if softcap is None else softcap * torch.tanh(z / softcap)) / temperature).log_softmax(-1)


def kl(log_p, log_q):
    return (log_p.exp() * (log_p - log_q).where(log_p > -torch.inf, 0)).sum(-1)


def divergence(log_p, log_q, beta):
    if beta in (0, 1):
        return kl(log_p, log_q) if beta else kl(log_q, log_p)
    log_m = (beta * log_q.exp() + (1 - beta) * log_p.exp()).clamp(min=1e-300).log()
    return beta * kl(log_q, log_m) + (1 - beta) * kl(log_p, log_m)


def at(log_p, ids):
    return log_p.gather(-1, ids.clamp(min=0)).where(ids >= 0, 0)


def within(log_p, labels, support_ids):
    """The labels' log-probabilities among themselves and their support, or among all tokens without one."""
    allowed = torch.zeros_like(log_p, dtype=torch.bool).scatter(
        -1, torch.cat([support_ids.where(support_ids >= 0, labels[..., None]), labels[..., None]], -1), True
    )
    allowed |= (support_ids < 0).all(-1, keepdim=True)
    return at(log_p.masked_fill(~allowed, -torch.inf).log_softmax(-1), labels[..., None])[..., 0]


def draw_ids(labels, vocabulary, width):
    """Ids with pads, repeats, the label itself, and rows of only pads."""
    ids = torch.randint(vocabulary, (*labels.shape, width), device=labels.device)
    ids[..., 0], ids[::2, ..., 1] = ids[..., -1], labels[::2]
    ids[torch.rand(ids.shape, device=ids.device) < 0.2] = -1
    ids.view(-1, width)[2::5] = -1
    return ids


def _leaves(tensors, trained):
    ours = [None if t is None else t.detach().requires_grad_(trained or not i) for i, t in enumerate(tensors)]
    return ours, [None if t is None else t.detach().double().requires_grad_(t.requires_grad) for t in ours]


def _compare(got, want, ours, exact, nats):
    """Compares values, and the gradients of one random weighting of them."""
    weights = {name: torch.randn_like(values) for name, values in want.items()}
    for name, values in want.items():
        assert got[name].dtype == torch.float32
        torch.testing.assert_close(got[name].double(), values, atol=nats, rtol=0, msg=lambda m, n=name: f"{n}: {m}")
    if torch.is_grad_enabled():
        for results in got, want:
            sum((results[name] * weights[name]).sum() for name in want).backward()
        for leaf, reference in zip(ours, exact, strict=True):
            if leaf is not None and leaf.requires_grad:
                assert relative_error(leaf.grad, reference.grad) < RELATIVE[leaf.dtype]


def check_readout(hidden, weight, labels, bias=None, *, trained=True, nats=NATS, transform=None, **asked):
    """Compares `read_head` with float64. Without a `weight`, `hidden` is the logits."""
    transform = transform or LogitTransform()
    ours, exact = _leaves([hidden, weight, bias], trained)
    got = read_head(Head(*ours, transform), labels, **asked)
    if weight is None:
        log_p = (exact[0] / transform.temperature).log_softmax(-1)
    else:
        log_p = log_softmax(*exact, transform.temperature, transform.scale, transform.softcap)
    want = {"log_probs": at(log_p, labels[:, None])[:, 0]}
    if asked.get("support_ids") is not None:
        want["log_probs"] = within(log_p, labels, asked["support_ids"])
    if asked.get("entropy"):
        want["entropy"] = -(log_p.exp() * log_p.clamp(min=-1e4)).sum(-1)
    if asked.get("score_ids") is not None:
        want["score_log_probs"] = at(log_p, asked["score_ids"])
    if k := asked.get("top_k"):
        want["top_log_probs"] = at(log_p, got["top_ids"])
        torch.testing.assert_close(want["top_log_probs"], log_p.topk(k).values, atol=nats, rtol=0)
        assert (got["top_ids"].sort().values.diff() > 0).all()
        assert (got["top_log_probs"][:, 1:] <= got["top_log_probs"][:, :-1]).all()
    assert set(got) - {"top_ids"} == set(want)
    _compare(got, want, ours, exact, nats)


def check_divergence(student, teacher, beta, *, trained=True, budget=4 << 30, nats=NATS, own=None, teachers=None):
    """Compares `linear_divergence` with float64. A model is hidden, weight and bias, and its options are a dict."""
    own, teachers = own or {}, teachers or {}
    ours, exact = _leaves(student, trained)
    got = linear_divergence(
        *ours[:2],
        *teacher[:2],
        beta=beta,
        bias=ours[2],
        teacher_bias=teacher[2],
        max_saved_bytes=budget,
        **own,
        **{f"teacher_{name}": value for name, value in teachers.items()},
    )
    log_q = log_softmax(*teacher, **{"temperature": own.get("temperature", 1.0)} | teachers)
    want = divergence(log_softmax(*exact, **own), log_q, beta)
    _compare({"divergence": got}, {"divergence": want}, ours, exact, nats)
