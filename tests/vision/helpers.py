"""Tiny models of the families that pack images, samples with images, and the stock model's scores for each alone."""

import copy

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForImageTextToText

from ..tiny import tiny_config

IMAGE, START, END, VIDEO = 140, 141, 142, 143
_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_TEXT = {**_SIZES, "vocab_size": 150, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 1}
_VISION = {**_SIZES, "num_hidden_layers": 1, "image_size": 8, "patch_size": 2}
_M_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 32, "num_heads": 4}
_DEEPSTACK = {**_TOWER, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
_SMOL = {"image_token_id": IMAGE, "scale_factor": 2, "pad_token_id": 1, "vision_config": _VISION}


def _qwen(text, vision):
    ids = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": START, "vision_end_token_id": END}
    return {**ids, "text_config": {**text, "rope_parameters": _M_ROPE}, "vision_config": {**vision, "patch_size": 2}}


def _hybrid(text_type):
    return tiny_config(text_type, vocab_size=150, head_dim=8).to_dict()


CONFIGS = {
    "qwen2_vl": _qwen(_TEXT, {"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 4}),
    "qwen2_5_vl": _qwen(_TEXT, {**_TOWER, "window_size": 8, "fullatt_block_indexes": [1]}),
    "qwen3_vl": _qwen({**_TEXT, "num_hidden_layers": 3}, _DEEPSTACK),
    "qwen3_vl_moe": _qwen({**_TEXT, **_EXPERTS}, _DEEPSTACK),
    "qwen3_5": _qwen(_hybrid("qwen3_5_text"), {**_TOWER, "num_position_embeddings": 16}),
    "qwen3_5_moe": _qwen(_hybrid("qwen3_5_moe_text"), {**_TOWER, "num_position_embeddings": 16}),
    "gemma3": {  # the window is shorter than an image
        "image_token_index": IMAGE,
        "mm_tokens_per_image": 4,
        "text_config": {**_TEXT, "sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]},
        "vision_config": _VISION,
    },
    "idefics3": {**_SMOL, "text_config": {**_TEXT, "model_type": "llama"}},
    "smolvlm": {**_SMOL, "text_config": {**_TEXT, "model_type": "llama"}},
}


def vision_model(family, attention="eager", **text):
    """In evaluation mode and fp32. The same arguments give the same weights."""
    torch.manual_seed(0)
    settings = copy.deepcopy(CONFIGS[family])
    settings["text_config"] |= text
    config = AutoConfig.for_model(family, **settings)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation=attention, dtype=torch.float32)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.15)
            if name.endswith("A_log"):  # a slow decay, so that a leak shows
                parameter.copy_(torch.linspace(-5, -1, len(parameter)))
    return model.eval()


def picture(family, name):
    """An image's inputs and its number of tokens. Equal names give equal pixels.

    "a'" has the pixels of "a" in another shape, where the family has shapes. "a~" has its first two values swapped.
    """
    generator = torch.Generator().manual_seed(ord(name[0]))
    if family.startswith("qwen"):
        grid = [1, 2, 4] if name == "c" else [1, 6, 4] if "'" in name else [1, 4, 6]
        pixels = torch.randn(grid[1] * grid[2], 24, generator=generator)
        inputs, tokens = {"pixel_values": pixels, "image_grid_thw": torch.tensor([grid])}, len(pixels) // 4
    else:
        inputs, tokens = {"pixel_values": torch.randn(1, 3, 8, 8, generator=generator)}, 4
        if family != "gemma3":
            inputs["pixel_attention_mask"] = (torch.arange(8) < (4 if "'" in name else 8)).repeat(1, 8, 1)
    if "~" in name:
        inputs["pixel_values"].view(-1)[:2] = inputs["pixel_values"].view(-1)[:2].flip(0)
    return inputs, tokens


def sample(family, parts):
    """The ids (T,), the marks and the images of a list of ids and names of images. Names joined by + touch."""
    ids, marks, images = [], [], []
    for part in parts:
        if isinstance(part, str):
            pictures = [picture(family, name) for name in part.split("+")]
            tokens = sum(count for _, count in pictures)
            ids, marks = [*ids, START, *[IMAGE] * tokens, END], [*marks, 0, *[1] * tokens, 0]
            images += [inputs for inputs, _ in pictures]
        else:
            ids, marks = [*ids, part], [*marks, 0]
    return torch.tensor(ids), torch.tensor(marks), images


def collate(family, rows, side="left"):
    """The ids, the mask and the other inputs that a processor gives for these lists of parts."""
    ids, marks, images = zip(*(sample(family, parts) for parts in rows), strict=True)
    sequences, marks = (pad_sequence(list(t), batch_first=True, padding_side=side) for t in (ids, marks))
    flat, inputs = [image for row in images for image in row], {}
    for name in flat[0] if flat else ():
        inputs[name] = torch.cat([image[name] for image in flat])
        if family in ("idefics3", "smolvlm"):
            inputs[name] = pad_sequence(list(inputs[name].split([len(row) for row in images])), batch_first=True)
    if family not in ("idefics3", "smolvlm"):
        inputs["token_type_ids" if family == "gemma3" else "mm_token_type_ids"] = marks
    return sequences, (sequences > 0).long(), inputs


def stock_logits(model, parts):
    """(T, V) for one sample alone."""
    ids, mask, inputs = collate(model.config.model_type, [parts])
    return model(input_ids=ids, attention_mask=mask, use_cache=False, **inputs).logits[0]


def stock_scores(model, rows):
    """Differentiable float64 log-probabilities (B, S - 1), for rows that are padded on the left."""
    scores = []
    for parts in rows:
        ids = sample(model.config.model_type, parts)[0]
        scores.append(stock_logits(model, parts)[:-1].double().log_softmax(-1).gather(1, ids[1:, None])[:, 0])
    return pad_sequence(scores, batch_first=True, padding_side="left")


ROWS = [
    [5, 6, "a", 7, 8, 9],
    [5, 6, 20, 21],  # only text
    [5, 6, "a", 7, 10],  # the first prompt again
    [5, 6, "b", 7, 8, 9],  # the first row's ids, with other pixels
    [5, 6, "a'", 7, 8, 9],
    [11, "c", 12, "a", 13],  # a known image after another history
    [5, 6, "a", 7, "b", 14],
]
