"""Decoding with no cache, no padding and no `generate`."""

from contextlib import contextmanager

import torch

from ..oracle import logged, one_at_a_time
from ..tiny import VOCABULARY


def ragged_prompts(device="cpu"):
    """Left, right, middle and no padding, one of a single token, and a first column that nobody uses."""
    patterns = ["....11111", ".111.....", ".11..111.", ".11111111", "...1....."]
    mask = torch.tensor([[int(c == "1") for c in row] for row in patterns])
    ids = torch.randint(3, VOCABULARY, mask.shape, generator=torch.Generator().manual_seed(0))
    return ids.masked_fill(mask == 0, -7).to(device), mask.to(device)


@torch.no_grad()
def greedy(model, prompt, limit, eos=()):
    response = []
    while len(response) < limit and not set(response) & set(eos):
        ids = torch.cat([prompt, prompt.new_tensor(response)])
        response.append(int(model(input_ids=ids[None], use_cache=False).logits[0, -1].argmax()))
    return response


def assert_greedy(actor, stock, prompts=None, limit=7, eos=(), n=1, pad=2):
    """Compares all three tensors with what the stock model does for each prompt alone."""
    ids, mask = prompts or ragged_prompts(next(stock.parameters()).device)
    got = actor.generate(ids, mask, max_new_tokens=limit, n=n, do_sample=False, eos_token_id=eos, pad_token_id=pad)
    alone = [row[real.bool()] for row, real in zip(ids, mask, strict=True)]
    responses = [greedy(stock, prompt, limit, eos) for prompt in alone]
    width = max(map(len, responses))
    sequences, attention, actions = [], [], []
    for prompt, response in zip(alone, responses, strict=True):
        left, right = ids.shape[1] - len(prompt), width - len(response)
        sequences += [[pad] * left + prompt.tolist() + response + [pad] * right] * n
        attention += [[0] * left + [1] * (len(prompt) + len(response)) + [0] * right] * n
        actions += [[True] * len(response) + [False] * right] * n
    assert [tensor.tolist() for tensor in got] == [sequences, attention, actions]
    return got


def assert_follows(drawn, probabilities):
    """Pearson's test of outcomes (N,) against `probabilities` (K,), at five standard deviations."""
    counts = torch.bincount(drawn.cpu(), minlength=len(probabilities)).double()
    expected = probabilities.cpu().double() * len(drawn)
    assert not counts[expected == 0].any()
    common = expected >= 10
    counts, expected = (torch.cat([t[common], t[~common].sum()[None]]) for t in (counts, expected))
    cells = int(common.sum())
    assert cells > 1
    assert ((counts - expected) ** 2 / expected.clamp(min=1)).sum() < cells + 5 * (2 * cells) ** 0.5


@contextmanager
def served_by(expected):
    """Checks that a new Actor's first `generate`, inside the block, says that it ran on this path. Yields the log."""
    with logged() as log:
        yield log
    [line] = [line for line in log if line.startswith("Sampling: ")]
    assert line.startswith(
        {"engine": "Sampling: this package's engine", "loop": "Sampling: transformers' loop"}[expected]
    ), line


def on_path(actor, path):
    """Returns the Actor, which a hook keeps from the engine if `path` is "loop"."""
    if path == "loop":
        actor.model.get_input_embeddings().register_forward_pre_hook(lambda *_: None)
    return actor


def assert_log_probs(rollout, stock, temperature=1.0, atol=1e-4):
    """Compares `log_probs` with the stock model's, on one sample at a time."""
    want = one_at_a_time(stock, rollout.sequences, rollout.attention_mask, temperature)[0]
    assert rollout.log_probs.dtype == torch.float32
    torch.testing.assert_close(
        rollout.log_probs.double(), want[:, -rollout.action_mask.shape[1] :] * rollout.action_mask, atol=atol, rtol=0
    )
