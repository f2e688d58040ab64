"""Vision-language models against the stock model, one sample at a time.

chelsea.jpg is scikit-image's photograph of a cat, by Stefan van der Walt, CC0.
"""

import copy
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from openrlhf_actor import Actor

from ..oracle import assert_matches, gradient_error, gradients, ragged_batch, scores
from ..tiny import tiny_config, tiny_model

IMAGE, START = 140, 141  # above every id of `ragged_batch`
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {**SIZES, "vocab_size": 150, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 1}
VISION = {**SIZES, "image_size": 8, "patch_size": 4}
M_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
CONFIGS = {  # each turns an image into four tokens
    "llava": {"image_token_index": IMAGE, "text_config": TEXT, "vision_config": VISION},
    "gemma3": {"image_token_index": IMAGE, "mm_tokens_per_image": 4, "text_config": TEXT, "vision_config": VISION},
    "qwen2_vl": {
        "image_token_id": IMAGE,
        "vision_start_token_id": START,
        "text_config": {**TEXT, "rope_parameters": M_ROPE},
        "vision_config": {"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 4, "patch_size": 2},
    },
    "gemma4": {
        "image_token_id": IMAGE,
        "video_token_id": 142,
        "audio_token_id": 143,
        "text_config": tiny_config("gemma4_text", vocab_size=150, vocab_size_per_layer_input=150).to_dict(),
        "vision_config": {**SIZES, "num_key_value_heads": 4, "head_dim": 8, "patch_size": 2, "pooling_kernel_size": 2}
        | {"position_embedding_size": 16},
        "audio_config": None,
    },
    "mllama": {
        "image_token_index": IMAGE,
        "text_config": {**TEXT, "cross_attention_layers": [1]},
        "vision_config": {
            **{key: value for key, value in VISION.items() if key != "num_attention_heads"},
            "attention_heads": 4,
            "num_global_layers": 1,
            "intermediate_layers_indices": [0],
            "vision_output_dim": 64,
        },
    },
}


def tiny_vlm(family):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **copy.deepcopy(CONFIGS[family]))
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager", dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.15)
    return model.eval()


def image_inputs(family, ids):
    """What a processor gives for one sample `ids`, (1, T), with one image."""
    marks = (ids == IMAGE).long()
    if family == "qwen2_vl":
        grid = torch.tensor([[1, 4, 4]])
        return {"pixel_values": torch.randn(16, 24), "image_grid_thw": grid, "mm_token_type_ids": marks}
    if family == "gemma4":  # it embeds a placeholder without an image as padding
        positions = torch.cartesian_prod(torch.arange(4), torch.arange(4))[None]
        return {"pixel_values": torch.rand(1, 16, 12), "image_position_ids": positions, "mm_token_type_ids": marks}
    if family == "mllama":
        return {
            "pixel_values": torch.randn(1, 1, 4, 3, 8, 8),
            "aspect_ratio_ids": torch.tensor([[6]]),
            "aspect_ratio_mask": torch.ones(1, 1, 4, dtype=torch.long),
            "cross_attention_mask": (marks.cumsum(1) > 0).long()[:, :, None, None].expand(-1, -1, 1, 4),
        }
    return {"pixel_values": torch.randn(1, 3, 8, 8), **({"token_type_ids": marks} if family == "gemma3" else {})}


def as_generated(model, ids, inputs, prompt):
    """The logits of a prompt with its image, and then of the rest through the cache, with no image."""
    inputs = {name: value[:, :prompt] if name.endswith("type_ids") else value for name, value in inputs.items()}
    outputs = [model(input_ids=ids[:, :prompt], use_cache=True, **inputs)]
    for token in ids[:, prompt:].split(1, 1):
        outputs.append(model(input_ids=token, past_key_values=outputs[-1].past_key_values, use_cache=True))
    return torch.cat([output.logits for output in outputs], 1)


def batch_with_images(family, model, sampled=False):
    """Padded left, right and in the middle. Returns the batch, its extra inputs and the stock model's scores.

    With `sampled`, each row's third token from the end is a placeholder, as a policy may generate one.
    """
    sequences, mask = (tensor[:3] for tensor in ragged_batch())
    want, parts = torch.zeros(3, 17, dtype=torch.float64), []
    for row in range(3):
        places = mask[row].nonzero()[:, 0]
        sequences[row, places[row + 1 : row + 6]] = torch.tensor([START, *[IMAGE] * 4])
        ids = sequences[row, places][None]
        parts.append(image_inputs(family, ids))
        if sampled:
            sequences[row, places[-3]] = ids[0, -3] = IMAGE
            logits = as_generated(model, ids, parts[-1], len(places) - 4)
        else:
            logits = model(input_ids=ids, **parts[-1]).logits
        log_p = logits[0, :-1].double().log_softmax(-1)
        want[row, places[1:] - 1] = log_p.gather(1, ids[0, 1:, None])[:, 0]
        for name in {"token_type_ids", "mm_token_type_ids", "cross_attention_mask"} & parts[-1].keys():
            values = parts[-1][name]
            parts[-1][name] = values.new_zeros(1, 18, *values.shape[2:]).index_copy(1, places, values)
    return sequences, mask, {name: torch.cat([part[name] for part in parts]) for name in parts[0]}, want


@pytest.mark.parametrize(
    ("family", "types"),
    [("llava", "whole"), ("mllama", "whole")]
    + [(family, types) for family in ("gemma3", "qwen2_vl") for types in ("whole", "prompt only", "absent")],
)
def test_images_are_scored_as_in_the_stock_model(family, types, tmp_path):
    model = tiny_vlm(family)
    model.save_pretrained(tmp_path)
    actor = Actor(tmp_path, bf16=False)
    assert actor.is_vlm
    sequences, mask, inputs, want = batch_with_images(family, model)
    for name in {"token_type_ids", "mm_token_type_ids"} & inputs.keys():
        inputs[name] = {"whole": inputs[name], "prompt only": inputs[name][:, :10], "absent": None}[types]
    got = scores(actor, sequences, mask, **inputs)[0]
    torch.testing.assert_close(got.double(), want, atol=1e-4, rtol=0)
    assert gradient_error(gradients(actor.model, got), gradients(model, want)) < 1e-4
    assert_matches(actor, tiny_vlm(family))  # text alone, after images


def test_other_families_pack_text_and_not_images(tmp_path, family="llava"):
    model = tiny_vlm(family)
    model.save_pretrained(tmp_path)
    actor = Actor(tmp_path, bf16=False, packing_samples=True, share_prefixes=True)
    assert_matches(actor, model)
    sequences, mask, inputs, _ = batch_with_images(family, model)
    with pytest.raises(ValueError, match=r"pixel_values.*packing_samples=False"):
        scores(actor, sequences, mask, **inputs)


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("family", ["llava", "qwen2_vl"])
def test_a_frozen_encoder_and_the_saved_model(family, lora_rank, tmp_path):
    model = tiny_vlm(family)
    actor = Actor(tiny_vlm(family), freeze_visual_encoder=True, lora_rank=lora_rank, target_modules="all-linear")
    for name, parameter in actor.model.named_parameters():
        in_language = "language_model" in name or "lm_head" in name
        assert parameter.requires_grad == ("lora_" in name if lora_rank else in_language)
        assert in_language or "lora_" not in name
    actor.save_pretrained(tmp_path, merge=True)
    loaded = AutoModelForImageTextToText.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_inputs_that_would_be_ignored_or_misplaced_are_refused():
    with pytest.raises(TypeError, match=r"unexpected keywords \['pixel_values'\]"):
        scores(Actor(tiny_model()), *ragged_batch(), pixel_values=None)
    actor = Actor(tiny_vlm("mllama"))
    sequences, mask, inputs, _ = batch_with_images("mllama", actor.model)
    for name in "pixel_value", "inputs_embeds":
        with pytest.raises(TypeError, match=rf"unexpected keywords \['{name}'\]"):
            scores(actor, sequences, mask, **{name: sequences})
    with pytest.raises(ValueError, match="extend it to every token"):
        scores(actor, sequences, mask, **{**inputs, "cross_attention_mask": inputs["cross_attention_mask"][:, :9]})
    with pytest.raises(ValueError, match="one non-empty sample in each row"):
        scores(actor, sequences, mask * torch.tensor([[1], [0], [1]]), **inputs)


@pytest.mark.hub
@pytest.mark.slow
@torch.no_grad()
def test_smolvlm_scores_a_photograph_as_the_stock_model_does():
    from PIL import Image
    from transformers.models.idefics3 import Idefics3ImageProcessorPil, Idefics3Processor

    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    images = Idefics3ImageProcessorPil.from_pretrained(name, do_image_splitting=False)
    processor = Idefics3Processor(images, AutoTokenizer.from_pretrained(name), image_seq_len=64)
    text = "<|im_start|>User:<image>Which animal is this?<end_of_utterance>\nAssistant: This is a cat"
    inputs = processor(text=text, images=[Image.open(Path(__file__).with_name("chelsea.jpg"))], return_tensors="pt")
    logits = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)(**inputs).logits
    ids, mask = inputs.pop("input_ids"), inputs.pop("attention_mask")
    want = logits[:, :-1].double().log_softmax(-1).gather(2, ids[:, 1:, None])[:, -4:, 0]

    ids, mask = (torch.nn.functional.pad(tensor, (3, 0)) for tensor in (ids, mask))
    got = Actor(name, param_dtype="fp32")(ids, torch.ones(1, 4), mask, **inputs)
    torch.testing.assert_close(got.double(), want, atol=1e-4, rtol=0)
    assert got[0, -1].exp() > 0.3  # only the image says "cat"


def test_reentrant_checkpointing_is_refused_with_an_adapter_in_the_encoder():
    options = {"lora_rank": 4, "target_modules": "all-linear"}
    with pytest.raises(ValueError, match=r"use_reentrant=True.*visual encoder"):
        Actor(tiny_vlm("qwen2_vl"), **options).gradient_checkpointing_enable({"use_reentrant": True})
    frozen = Actor(tiny_vlm("qwen2_vl"), freeze_visual_encoder=True, **options)
    frozen.gradient_checkpointing_enable({"use_reentrant": True})


@pytest.mark.parametrize("family", ["gemma3", "qwen2_vl"])
def test_marks_that_are_padded_on_another_side_than_the_ids(family):
    model = tiny_vlm(family)
    sequences, mask, inputs, want = batch_with_images(family, model)
    [name] = {"token_type_ids", "mm_token_type_ids"} & inputs.keys()
    inputs[name] = inputs[name].gather(1, mask.argsort(dim=1, descending=True, stable=True))
    assert not torch.equal(inputs[name], (sequences == IMAGE).long())
    torch.testing.assert_close(scores(Actor(model), sequences, mask, **inputs)[0].double(), want, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "told_by"),
    [
        ("llava", "actions"),
        ("gemma4", "actions"),
        *((f, by) for f in ("gemma3", "qwen2_vl") for by in ("actions", "marks")),
    ],
)
def test_a_placeholder_that_the_policy_sampled_is_text(family, told_by):
    model = tiny_vlm(family)
    sequences, mask, inputs, want = batch_with_images(family, model, sampled=True)
    actor, actions = Actor(tiny_vlm(family)), (mask.flip(1).cumsum(1).flip(1) <= 4)[:, 1:] & mask[:, 1:].bool()
    if told_by == "marks":
        got = scores(actor, sequences, mask, **inputs)[0]
    else:
        inputs = {name: value[:, :11] if name.endswith("type_ids") else value for name, value in inputs.items()}
        with pytest.raises(ValueError, match="pass an action_mask that covers the responses alone"):
            scores(actor, sequences, mask, **inputs)
        got, want = actor(sequences, actions, mask, **inputs), want * actions
    torch.testing.assert_close(got.double(), want, atol=1e-4, rtol=0)
    assert gradient_error(gradients(actor.model, got), gradients(model, want)) < 1e-4


@pytest.mark.parametrize("width", [10, 12, 17])
def test_an_image_among_the_actions_stays_an_image(width):
    model = tiny_vlm("llava")
    sequences, mask, inputs, want = batch_with_images("llava", model)
    got = Actor(model)(sequences, torch.ones(3, width), mask, **inputs)
    torch.testing.assert_close(got.double(), want[:, -width:], atol=1e-4, rtol=0)


def test_a_row_that_starts_with_its_image_is_padded_with_text():
    model, sequences = tiny_vlm("llava"), torch.tensor([[*[IMAGE] * 4, 5, 6, 7, 8], [*[IMAGE] * 4, 9, 10, 0, 0]])
    pixels = torch.randn(2, 3, 8, 8)
    got = scores(Actor(model), sequences, (sequences > 0).long(), pixel_values=pixels)[0, 1, 4]
    want = model(input_ids=sequences[1:, :6], pixel_values=pixels[1:]).logits[0, 4].log_softmax(0)[10]
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)


def test_a_placeholder_that_a_model_embeds_by_other_means_is_refused_beside_images():
    model = tiny_vlm("llava")
    sequences, mask, inputs, _ = batch_with_images("llava", model, sampled=True)
    actions = (mask.flip(1).cumsum(1).flip(1) <= 4)[:, 1:] & mask[:, 1:].bool()

    def shift(module, args, kwargs, out):  # as Gemma 3n, which has a second table for these ids
        out.last_hidden_state = out.last_hidden_state + (kwargs["input_ids"] == IMAGE)[..., None]

    model.model.register_forward_hook(shift, with_kwargs=True)
    actor = Actor(model)
    with pytest.raises(ValueError, match=r"placeholder 140.*mark the token as padding"):
        actor(sequences, actions, mask, **inputs)
    mask[:, 1:][actions & (sequences[:, 1:] == IMAGE)] = 0
    assert actor(sequences, actions, mask, **inputs)[actions & mask[:, 1:].bool()].all()
