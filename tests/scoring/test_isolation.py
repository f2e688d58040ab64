"""A NaN reaches only the samples that hold it."""

import pytest
import torch

from openrlhf_actor import Actor

from ..oracle import MODES, assert_matches, one_at_a_time, ragged_batch, scores
from ..rollout.oracle import assert_greedy
from ..tiny import twin_models


def with_nan_embedding(token, device, family="llama"):
    models = twin_models(family, device, pad_token_id=None)
    for model in models:
        model.get_input_embeddings().weight.data[token] = torch.nan
    return models


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("row", range(4))
def test_a_nan_in_one_response_leaves_its_siblings_alone(mode, row, device):
    ours, stock = with_nan_embedding(2, device)
    sequences, mask = ragged_batch(device)
    sequences[row, mask[row].nonzero()[-2]] = 2
    clean = torch.arange(len(mask), device=device) != row
    got = scores(Actor(ours, **MODES[mode]), sequences, mask)
    assert got[:, row].isnan().any()
    torch.testing.assert_close(
        got[:, clean].double(), one_at_a_time(stock, sequences, mask)[:, clean], atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("mode", MODES)
def test_a_nan_embedding_that_no_sample_uses_changes_nothing(mode, device):
    ours, stock = with_nan_embedding(0, device)
    assert_matches(Actor(ours, **MODES[mode]), stock)


def test_nor_does_it_in_generate(device):
    ours, stock = with_nan_embedding(0, device)
    first = assert_greedy(Actor(ours), stock, limit=1).sequences[0, -1]
    assert_greedy(Actor(ours), stock, limit=3, eos=[int(first)])  # a finished row is fed padding
