"""Compares exported tensors with the files of a saved folder."""

import re

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from ..tiny import tiny_config, tiny_model


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def assert_holds(folder, pairs, dtype=None):
    """`pairs` are the folder's tensors, each once and to the bit, after a cast of the folder's to `dtype`."""
    want = {k: v.to(dtype) if dtype and v.is_floating_point() else v for k, v in tensors_in(folder).items()}
    pairs = list(pairs)
    assert sorted(name for name, _ in pairs) == sorted(want), {name for name, _ in pairs} ^ set(want)
    assert all(t.is_contiguous() and t.untyped_storage().nbytes() == t.nbytes for _, t in pairs)
    torch.testing.assert_close({name: t.cpu() for name, t in pairs}, want, atol=0, rtol=0, equal_nan=True)


def assert_exports_what_it_saves(actor, folder):
    actor.save_pretrained(folder, merge=True)
    assert_holds(folder, actor.inference_weights(torch.float32, names="checkpoint"), torch.float32)


def model_of(family, **overrides):
    """As `tiny_model`, and for `qwen3_vl_moe` and `gemma3` with their visual encoders."""
    if family not in ("qwen3_vl_moe", "gemma3"):
        return tiny_model(family, **overrides)
    vision = {"hidden_size": 32, "intermediate_size": 16}
    if family == "gemma3":
        text, extra = tiny_config("gemma3_text", **overrides), {"mm_tokens_per_image": 4}
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    else:
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
        text, extra = (
            tiny_config("qwen3_vl_moe_text", **{"moe_intermediate_size": 12, "rope_parameters": rope, **overrides}),
            {},
        )
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": text.hidden_size, "deepstack_visual_indexes": [0]}
    config = AutoConfig.for_model(family, text_config=text.to_dict(), vision_config=vision, **extra)
    model = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.15)
    return model.eval()


def write_as_published(model, folder, old_prefix=True):
    """Saves with transformers, then transposes Qwen3-VL-MoE's experts and gives Gemma 3's encoder its prefix."""
    model.save_pretrained(folder)
    tensors = {}
    for name, tensor in tensors_in(folder).items():
        tensor = tensor.mT if model.config.model_type == "qwen3_vl_moe" and ".experts." in name else tensor
        name = re.sub(r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.", name) if old_prefix else name
        tensors[name] = tensor.clone(memory_format=torch.contiguous_format)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return model
