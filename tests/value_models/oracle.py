"""transformers' own classifier with one label, on one sample at a time."""

import torch
from peft import PeftModel
from transformers import AutoModelForSequenceClassification

from openrlhf_actor import Critic

from ..oracle import gradient_error, gradients, ragged_batch
from ..tiny import tiny_config


def saved_classifier(folder, family="llama", num_labels=1, **overrides):
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        config = tiny_config(family, num_labels=num_labels, **overrides)
        model = AutoModelForSequenceClassification.from_config(config, dtype=torch.float32)
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.15)
    model.save_pretrained(folder)
    return folder


def classifier(folder, adapter=None, dtype=torch.float32, **keywords):
    """What plain transformers, and plain peft, make of these folders."""
    model = AutoModelForSequenceClassification.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager", **keywords
    )
    return model if adapter is None else PeftModel.from_pretrained(model, adapter, is_trainable=True).eval()


def expected(kind, model, sequences, mask):
    """A critic's values (B, S - 1) or the rewards (B,), differentiable."""
    model = model.get_base_model() if isinstance(model, PeftModel) else model
    out = torch.zeros(mask[:, 1:].shape if kind is Critic else len(mask), dtype=torch.float64)
    for row, real in enumerate(mask):
        if len(places := real.nonzero()[:, 0]):
            ids = sequences[row, places][None]
            hidden = model.base_model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)[0][0]
            values = model.score(hidden)[:, 0].double()
            if kind is Critic:
                out[row, places[1:] - 1] = values[:-1]
            else:
                out[row] = values[-1]
    return out


def values_of(model, sequences, mask, **options):
    actions = [torch.ones_like(mask[:, 1:])] if isinstance(model, Critic) else []
    return model(sequences, *actions, mask, **options)


def batch():
    """The ragged batch, with a copy of row 1 and a row that is a prefix of it."""
    sequences, mask = ragged_batch()
    sequences, mask = sequences[[*range(6), 1, 1]], mask[[*range(6), 1, 1]]
    mask[-1, 7:] = 0
    return sequences, mask


def assert_matches(ours, stock, backward=True, average=lambda grads: grads, **options):
    got, want = values_of(ours, *batch(), **options), expected(type(ours), stock, *batch())
    assert got.dtype == torch.float32
    torch.testing.assert_close(got.double(), want, atol=1e-4, rtol=0)
    assert torch.equal(got == 0, want == 0)
    if backward:
        assert gradient_error(average(gradients(ours.model, got)), gradients(stock, want)) < 1e-4
