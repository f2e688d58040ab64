"""Writes fixtures/ with the Actor of release 0.1.0 (commit 92eec1f), and records the stock model's scores.

    PYTHONPATH=<a checkout of 92eec1f> python tests/compatibility/write_fixtures.py

Use the oldest supported transformers and peft, so that every supported version reads the result. The folders stand for
those that users hold: never write them with a later Actor.
"""

import copy
import json
import os
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM

from openrlhf_actor import Actor

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
MODELS = {
    "untied": ("llama", {"tie_word_embeddings": False}),
    "tied": ("qwen3", {"tie_word_embeddings": True}),
    "experts": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}),
}
MASK = torch.tensor([[1, 1, 1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0, 0, 0]])


@torch.no_grad()
def stir(model):
    """Makes every trained weight large enough to show in the scores."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter), alpha=0.15)
    return model.eval()


@torch.no_grad()
def stock_scores(model, sequences):
    """Log-probabilities and entropy, each (B, S - 1), from one unpadded sample at a time."""
    scores = torch.zeros(2, len(sequences), sequences.shape[1] - 1, dtype=torch.float64)
    for row, real in enumerate(MASK.bool()):
        ids, columns = sequences[row, real], real.nonzero()[1:, 0] - 1
        log_p = model(input_ids=ids[None]).logits[0, :-1].double().log_softmax(-1)
        scores[0, row, columns] = log_p.gather(1, ids[1:, None])[:, 0]
        scores[1, row, columns] = -(log_p.exp() * log_p).sum(-1)
    return dict(zip(("log_probs", "entropy"), scores.round(decimals=6).tolist(), strict=True))


def main():
    os.chdir(Path(__file__).with_name("fixtures"))
    torch.manual_seed(0)
    sequences = torch.randint(3, SIZES["vocab_size"], MASK.shape)
    sequences[2, :3] = sequences[0, :3]  # a prefix to share
    record = {"sequences": sequences.tolist(), "attention_mask": MASK.tolist()}

    for name, (family, settings) in MODELS.items():
        config = AutoConfig.for_model(family, **SIZES, **HEADS, **settings)
        model = stir(AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32))
        record[name] = stock_scores(model, sequences)
        Actor(model).save_pretrained(name)

    # Given a built model, the adapter records the relative path that it came from. Given a folder, an absolute one.
    base = AutoModelForCausalLM.from_pretrained("./tied", attn_implementation="eager")
    actor = stir(Actor(copy.deepcopy(base), lora_rank=2, lora_alpha=4, target_modules=["q_proj", "down_proj"]))
    actor.save_pretrained("adapter")
    actor.save_pretrained("merged", merge=True)
    record["adapter"] = record["merged"] = stock_scores(PeftModel.from_pretrained(base, "adapter"), sequences)

    lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in record.items()]
    Path("scores.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
