"""Any of transformers' causal models at a toy size, with weights large enough for every feature to show."""

import copy
import dataclasses

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

VOCABULARY = 131
# Overrides for `gemma4_text`, which is dense by default.
GEMMA4_MOE = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}

_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    32: "hidden_size d_model n_embd n_embed emb_dim embedding_size embed_dim word_embed_proj_dim lru_width "
    "attention_hidden_size input_embedding_size output_embedding_size",
    48: "intermediate_size ffn_dim d_ff dff d_inner n_inner ffn_hidden_size decoder_ffn_dim encoder_ffn_dim dim_ff "
    "intermediate_size_mlp dense_intermediate_size",
    16: "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size q_lora_rank "
    "kv_lora_rank shared_intermediate_size expert_ffn_hidden_size o_lora_rank mamba_d_head mamba_head_dim",
    8: "head_dim d_head dim_head kv_channels qk_rope_head_dim qk_nope_head_dim v_head_dim global_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_state ssm_state_size state_size "
    "mamba_chunk_size chunk_size hidden_size_per_layer_input index_head_dim",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim linear_num_key_heads "
    "linear_num_value_heads linear_num_heads mamba_n_heads mamba_num_heads index_n_heads zero_expert_num",
    2: "num_key_value_heads num_kv_heads num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group n_groups topk_group first_k_dense_replace mamba_n_groups",
    0: "num_kv_shared_layers",
    5: "sliding_window window_size attention_window_size attention_chunk_size",
    512: "max_position_embeddings n_positions",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_DEPTHS = ["num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers"]


def _shrunk(config, layers):
    """Constructor arguments that make `config` small."""
    names = {field.name for field in dataclasses.fields(config)}
    values = {name: vars(config).get(name) for name in names}
    depth = next((values[name] for name in _DEPTHS if isinstance(values.get(name), int)), None)
    small = {name: layers for name in _DEPTHS if isinstance(values.get(name), int)}
    for name, value in values.items():
        if isinstance(value, PreTrainedConfig):
            small[name] = type(value)(**_shrunk(value, layers))
        elif name in _SMALL and type(value) is int:
            small[name] = _SMALL[name]
        elif name.endswith("token_id") and value is not None and name[:3] in ("pad", "bos", "eos"):
            small[name] = 1
        elif isinstance(value, list | tuple) and len(value) == depth:
            kinds = [kind for i, kind in enumerate(value) if kind not in value[:i]]
            small[name] = [kinds[i % len(kinds)] for i in range(layers)]
    if "kv_lora_rank" in small and "num_key_value_heads" in small:  # latent attention has no grouped heads
        small["num_key_value_heads"] = small["num_attention_heads"]
    if "is_decoder" in names:
        small["is_decoder"] = True
    return small


def tiny_config(model_type, layers=2, **overrides):
    default = AutoConfig.for_model(model_type)
    return type(default)(**{**_shrunk(default, layers), **overrides})


def tiny_model(model_type="llama", attention="eager", **overrides):
    """In evaluation mode and fp32. The same arguments give the same weights."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        config = tiny_config(model_type, **overrides)
        model = AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=torch.float32)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(torch.randn_like(parameter), alpha=0.15)
    return model.eval()


def twin_models(model_type="llama", device="cpu", **overrides):
    """One model for an Actor, with transformers' default attention, and its eager copy as the oracle."""
    stock = tiny_model(model_type, **overrides)
    ours = AutoModelForCausalLM.from_config(copy.deepcopy(stock.config), attn_implementation=None, dtype=torch.float32)
    ours.load_state_dict(stock.state_dict())
    return ours.eval().to(device), stock.to(device)
