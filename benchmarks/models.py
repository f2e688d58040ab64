"""Random weights at real shapes."""

from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    BitsAndBytesConfig,
    LlamaConfig,
    Qwen2Config,
    Qwen3_5Config,
    Qwen3_5TextConfig,
)

QWEN_1_5B = {
    "vocab_size": 151_936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
LLAMA_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
QWEN3_5_2B = {
    "vocab_size": 248_320,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
QWEN3_5_TOWER = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "out_hidden_size": 2048}


def _random(config: Any, kind: Any = AutoModelForCausalLM) -> Any:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return kind.from_config(config, dtype=torch.bfloat16)


def qwen_1_5b(**changes: int) -> Any:
    return _random(Qwen2Config(**QWEN_1_5B | changes))


def qwen3_5_2b(vision: bool = False) -> Any:
    if not vision:
        return _random(Qwen3_5TextConfig(**QWEN3_5_2B))
    config = Qwen3_5Config(text_config=QWEN3_5_2B, vision_config=QWEN3_5_TOWER, tie_word_embeddings=True)
    return _random(config, AutoModelForImageTextToText)


def llama_8b(quantized: bool, **changes: int) -> Any:
    model = _random(LlamaConfig(**LLAMA_8B | changes))
    if not quantized:
        return model
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    source = {"config": model.config, "state_dict": model.state_dict(), "dtype": torch.bfloat16}
    return type(model).from_pretrained(None, **source, quantization_config=nf4, device_map="cuda")
