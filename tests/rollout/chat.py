"""A random chat model with a tokenizer of a few words, for scripts that load both from a folder."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from ..tiny import tiny_config

WORDS = ["<unk>", "</s>", "+", "?", "1", "2", "3", "4"]


def save_chat_model(folder, family="llama", **overrides):
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, unk_token="<unk>", eos_token="</s>")
    tokenizer.chat_template = "{{ messages[-1]['content'] }}"
    tokenizer.save_pretrained(folder)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        config = tiny_config(family, **{"vocab_size": len(WORDS), "pad_token_id": None, **overrides})
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder
