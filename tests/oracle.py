"""The stock model, one sample at a time, and the comparison of an Actor with it."""

import logging
from contextlib import contextmanager
from unittest import mock

import torch

from openrlhf_actor.ops.logprobs import read

from .tiny import VOCABULARY

MODES = {"padded": {}, "packed": {"packing_samples": True}, "shared": {"packing_samples": True, "share_prefixes": True}}


def ragged_batch(device="cpu", vocabulary=VOCABULARY):
    """Left, right, middle and no padding, an empty row and a row of one token. Rows 0 to 2 start alike."""
    patterns = [
        "...111111111111111",
        "1111111111111.....",
        ".1111..11111.1111.",
        "111111111111111111",
        "..................",
        "......1...........",
    ]
    mask = torch.tensor([[int(c == "1") for c in row] for row in patterns])
    generator = torch.Generator().manual_seed(0)
    sequences = torch.randint(3, vocabulary, mask.shape, generator=generator)
    prompt = torch.randint(3, vocabulary, (9,), generator=generator)
    for row, common in enumerate([9, 9, 6]):
        sequences[row, mask[row].nonzero()[:common, 0]] = prompt[:common]
    return sequences.to(device), mask.to(device)


def one_at_a_time(model, sequences, mask, temperature=1.0):
    """Differentiable float64 log-probabilities and entropy, stacked as (2, B, S - 1)."""
    out = torch.zeros(2, len(sequences), sequences.shape[1] - 1, dtype=torch.float64, device=sequences.device)
    for row in range(len(sequences)):
        places = mask[row].nonzero()[:, 0]
        if len(places) > 1:
            ids = sequences[row, places]
            ones = torch.ones_like(ids[None])  # without a mask, eager Moshi is not causal in transformers 5.17
            logits = model(input_ids=ids[None], attention_mask=ones, use_cache=False).logits[0, :-1]
            log_p = (logits.double() / temperature).log_softmax(-1)
            out[0, row, places[1:] - 1] = log_p.gather(1, ids[1:, None])[:, 0]
            out[1, row, places[1:] - 1] = -(log_p.exp() * log_p.clamp(min=-1e4)).sum(-1)
    return out


def scores(actor, sequences, mask, **options):
    """An Actor's log-probabilities and entropy, stacked as (2, B, S - 1)."""
    log_probs, output = actor(
        sequences, attention_mask=mask, return_logprobs=True, return_output=True, return_entropy=True, **options
    )
    return torch.stack([log_probs, output.entropy])


def weighted_sum(values):
    """A loss in which every element counts differently."""
    weights = torch.randn(values.shape, generator=torch.Generator().manual_seed(1))
    return (values * weights.to(values.device)).sum()


def gradients(model, values):
    """Of `weighted_sum(values)`, by parameter name. None where backward does not reach a trained parameter."""
    model.zero_grad()
    weighted_sum(values).backward()
    trained = ((name, p) for name, p in model.named_parameters() if p.requires_grad)
    return {name: None if p.grad is None else p.grad.clone() for name, p in trained}


def gradient_error(got, want):
    """The worst parameter's relative error. A gradient that is all but zero is held to 1% of the typical size.

    Fails if one side lacks a gradient that the other has, unless that one is exactly zero.
    """
    assert got.keys() == want.keys()
    pairs = []
    for name in want:
        if got[name] is None:
            assert want[name] is None or not want[name].any(), f"{name} has no gradient"
        elif want[name] is None:
            assert not got[name].any(), f"{name} has a gradient, and should have none"
        else:
            pairs.append((got[name].to(want[name].device).double(), want[name].double()))
    assert pairs, "no parameter has a gradient on both sides"
    floor = 0.01 * sum(exact.norm() for _, exact in pairs) / len(want)
    errors = [(ours - exact).norm() / exact.norm().clamp(min=floor) for ours, exact in pairs]
    return float(torch.stack(errors).max())


def assert_matches(actor, stock, batch=None, tolerance=1e-4, **options):
    sequences, mask = batch or ragged_batch(next(stock.parameters()).device)
    got, want = scores(actor, sequences, mask, **options), one_at_a_time(stock, sequences, mask, actor.temperature)
    torch.testing.assert_close(got.double(), want, atol=tolerance, rtol=0)
    assert not got[:, (mask.cumsum(1) < 2)[:, 1:] | (mask[:, 1:] == 0)].any()
    assert gradient_error(gradients(actor.model, got), gradients(stock, want)) < tolerance


@contextmanager
def counting_fused_calls():
    with mock.patch.object(read, "linear_logprobs", wraps=read.linear_logprobs) as operator:
        yield operator


@contextmanager
def logged():
    """Yields a list that receives the package's INFO messages."""
    logger, handler, messages = logging.getLogger("openrlhf_actor"), logging.Handler(), []
    handler.emit = lambda record: messages.append(record.getMessage()) if record.levelno == logging.INFO else None
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
