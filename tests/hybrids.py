"""Tiny hybrid models in which a leak shows, and a batch that forks in awkward places."""

import os
from unittest import mock

import pytest
import torch
from transformers import CONFIG_MAPPING

from openrlhf_actor.ops.recurrent import tree

from .tiny import VOCABULARY, twin_models

long_run = pytest.mark.skipif(not os.environ.get("ALL_HYBRIDS"), reason="too slow for CI; set ALL_HYBRIDS=1")
_GROUPED = {"linear_num_key_heads": 2, "linear_value_head_dim": 12}
_CONV = {"layer_types": ["conv", "full_attention"]}
_INDEXED = {"indexer_budget": 8, "indexer_head_dim": 8, "hc_lowrank": 8}  # a query keeps two groups of keys
HYBRIDS = {
    "qwen3_5_text": _GROUPED,
    "qwen3_5_moe_text": {},
    "qwen3_next": _GROUPED,
    "olmo_hybrid": {"linear_allow_neg_eigval": True},
    "qwen4_text": _INDEXED,
    "lfm2": {**_CONV, "conv_bias": True},
    "bamba": {"attn_layer_indices": [1], "mamba_n_groups": 2, "time_step_limit": (0.9, 1.5)},
    "falcon_h1": {"mamba_d_ssm": 64, "lm_head_multiplier": 0.5},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "nemotron_h": {},
    # The second layer scales queries by their position, which here starts to matter at 3 tokens.
    "llama4_text": {"no_rope_layers": [1, 0], "floor_scale": 3, "attn_scale": 1.0},
}
# With few heads some groups tie at a score of 0, and the stock model's choice then depends on the width of the row.
QWEN4_MOE = dict.fromkeys(
    ["qwen4_moe_text", "qwen4_exp_text"],
    _INDEXED | {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_compress_ratio": 4},
)


def hybrid_twins(family, device="cpu", **overrides):
    """As `twin_models`. A new model's state is all but gone after a token or two; these keep it for a hundred."""
    if family not in CONFIG_MAPPING or (family in QWEN4_MOE and "qwen4_text" not in CONFIG_MAPPING):  # an older indexer
        pytest.skip(f"this transformers has no {family}")
    models = twin_models(family, device, **(HYBRIDS | QWEN4_MOE)[family] | overrides)
    for model in models:
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.data.copy_(torch.linspace(-5, -1, len(parameter)))
    return models


def forked_batch(device="cpu", scale=8):
    """A tree four forks deep: after 1 and 2 tokens, which is less than a window, and at scale 8 inside two chunks.

    One sample is all prefix, one is there twice, and one shares nothing. The padding is on the left.
    """
    generator = torch.Generator().manual_seed(0)
    trunk = torch.randint(3, VOCABULARY, (11 * scale,), generator=generator)
    shapes = [(11 * scale, 0), (9 * scale, 2), (9 * scale, 0), (5 * scale, scale + 1), (2, 5), (1, 1), (0, 6)]
    rows = [torch.cat([trunk[:n], torch.randint(3, VOCABULARY, (own,), generator=generator)]) for n, own in shapes]
    sequences = torch.nn.utils.rnn.pad_sequence([*rows, rows[4]], batch_first=True, padding_side="left")
    return sequences.to(device), (sequences > 0).long().to(device)


def repeating(tokens):
    """Scales down how many tokens a fork's branches may repeat; at 0 every fork hands on its state."""
    return mock.patch.object(tree, "_REPEATED_TOKENS", tokens)
