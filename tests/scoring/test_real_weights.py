"""Real models on real text."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from openrlhf_actor import Actor

from ..oracle import MODES, gradient_error, gradients, one_at_a_time, scores

pytestmark = pytest.mark.hub
TEXTS = [
    "The capital of France is Paris, on the Seine.",
    "The capital of France is not a banana.",
    "def add(a, b):\n    return a + b\n",
]


NAMES = pytest.mark.parametrize(
    "name", [pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.slow), "openai-community/gpt2"]
)


def stock_and_batch(name, device):
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt").to(device)
    stock = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    return stock.to(device), (batch.input_ids, batch.attention_mask)


@pytest.mark.slow
@NAMES
def test_padded_packed_and_shared_match_the_stock_model(name, device):
    stock, batch = stock_and_batch(name, device)
    want = one_at_a_time(stock, *batch, 0.7)
    want_gradients = gradients(stock, want)
    for options in MODES.values():
        actor = Actor(name, param_dtype="fp32", temperature=0.7, **options).to(device)
        got = scores(actor, *batch)
        torch.testing.assert_close(got.double(), want, atol=1e-3, rtol=0)
        assert gradient_error(gradients(actor.model, got), want_gradients) < 1e-3


@pytest.mark.interpreter
@NAMES
@pytest.mark.parametrize("packing", [False, True])
@torch.no_grad()
def test_scoring_with_no_gradient(name, packing, device):
    stock, batch = stock_and_batch(name, device)
    got = scores(Actor(name, bf16=False, param_dtype="fp32", packing_samples=packing).to(device), *batch)
    torch.testing.assert_close(got.double(), one_at_a_time(stock, *batch), atol=1e-3, rtol=0)
