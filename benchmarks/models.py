"""Random weights at real shapes."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, Qwen2Config

QWEN_1_5B = {
    "vocab_size": 151_936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}


def qwen_1_5b() -> Any:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(Qwen2Config(**QWEN_1_5B), dtype=torch.bfloat16)
