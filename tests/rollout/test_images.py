"""Sampling from prompts with images, against the stock model on one whole sample at a time."""

import copy
from unittest import mock

import pytest
import torch
from accelerate.utils import send_to_device

from openrlhf_actor import Actor
from openrlhf_actor.rollout import waves

from ..slow import slow_but
from ..tiny import tiny_model
from ..vision.helpers import CONFIGS, END, IMAGE, ROWS, VIDEO, collate, stock_scores, vision_model
from ..vision.test_images import tiny_vlm
from .oracle import on_path, served_by

IN_CI = [("qwen3_vl", "engine"), ("gemma3", "engine"), ("gemma3", "loop"), ("qwen3_5", "engine")]
CASES = [
    pytest.param(family, path, marks=() if (family, path) in IN_CI else pytest.mark.slow)
    for family in CONFIGS
    for path in ("engine", "loop")
]


def generate(actor, family, rows, side="left", **options):
    device = next(actor.parameters()).device
    ids, mask, inputs = send_to_device(collate(family, rows, side), device)
    options = {"max_new_tokens": 4, "eos_token_id": [], "suppress_tokens": [0, IMAGE, VIDEO]} | options
    return actor.generate(ids, mask, generator=torch.Generator(device).manual_seed(0), **inputs | options)


@torch.no_grad()
def assert_sampled_from(stock, actor, rows, n=2, **options):
    """Greedy, for which `log_probs` are the policy's own, whatever is suppressed."""
    rollout = generate(actor, stock.config.model_type, rows, n=n, do_sample=False, **options)
    actions = rollout.action_mask
    responses = [
        ids[real].tolist() for ids, real in zip(rollout.sequences[:, -actions.shape[1] :], actions, strict=True)
    ]
    for number, response in enumerate(responses):
        want = stock_scores(stock, [[*rows[number // n], *response]])[0, -len(response) :]
        torch.testing.assert_close(rollout.log_probs[number, : len(response)].double().cpu(), want, atol=1e-4, rtol=0)
    return rollout


@pytest.mark.parametrize(("family", "path"), CASES)
def test_responses_follow_the_stock_model(family, path):
    actor, stock = on_path(Actor(vision_model(family, attention=None)), path), vision_model(family)
    with served_by(path):
        assert_sampled_from(stock, actor, ROWS, side="right")
    assert_sampled_from(stock, actor, [[5, 6, 7], [8]], n=1)  # text, after images


@pytest.mark.parametrize("family", slow_but(["qwen2_5_vl", "gemma3", "qwen3_5"], "qwen2_5_vl"))
def test_in_waves_with_short_prefills_and_rows_that_end_early(family):
    actor, stock = Actor(vision_model(family, attention=None), packing_samples=True), vision_model(family)
    eos = generate(actor, family, ROWS, do_sample=False).sequences[[0, 3], [-4, -3]].tolist()
    with mock.patch.multiple(waves, MAX_ROWS=7, PREFILL_TOKENS=24):
        rollout = assert_sampled_from(stock, actor, ROWS, n=3, eos_token_id=eos)
    assert len(rollout.action_mask.sum(1).unique()) > 1


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_with_an_adapter_in_the_encoder_and_the_language_model(family):
    actor = Actor(vision_model(family, attention=None), lora_rank=4, target_modules=["qkv", "down_proj"])
    for name, parameter in actor.model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.1)
    assert_sampled_from(copy.deepcopy(actor.model).merge_and_unload(), actor, ROWS)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma3"])
def test_a_long_prompt_and_its_image_are_prefilled_once(family):
    actor, stock = Actor(vision_model(family, attention=None)), vision_model(family)
    rows = [[*range(3, 133), name, last] for name, last in [("a", 5), ("a", 6), ("b", 5)]]
    assert_sampled_from(stock, actor, rows)
    with mock.patch.object(actor.model, "forward", wraps=actor.model.forward) as forward:
        generate(actor, family, rows, n=4)
    [prefill] = [call.kwargs for call in forward.call_args_list if "pixel_values" in call.kwargs]
    ids, _, inputs = collate(family, rows)
    assert 3 * len(prefill["pixel_values"]) == 2 * len(inputs["pixel_values"])
    assert prefill["attention_mask"].numel() < 1.2 * ids.shape[1]


@pytest.mark.slow
@pytest.mark.parametrize("path", ["engine", "loop"])
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma3", "idefics3"])
def test_forward_reproduces_a_rollout_that_sampled_placeholders(family, path):
    actor = on_path(Actor(vision_model(family, attention=None), packing_samples=True), path)
    rows, others = ROWS[:4], [token for token in range(150) if token not in (7, 8, 9, END, IMAGE)]
    options = {"n": 2, "max_new_tokens": 3, "suppress_tokens": others, "top_k": 5, "return_support": True}
    rollout = generate(actor, family, rows, temperature=1.0, **options)
    assert (rollout.sequences[:, -3:] == IMAGE).any()
    inputs = collate(family, [row for row in rows for _ in range(2)])[2]
    got = actor(**rollout._asdict(), **inputs, support_ids=rollout.support_ids)
    torch.testing.assert_close(got, rollout.log_probs, atol=1e-4, rtol=0)


def assert_routes_are_forwards(actor, rows, stock):
    rollout = generate(actor, "qwen3_5_moe", rows, return_routed_experts=True)
    inputs = collate("qwen3_5_moe", rows)[2] | {"mm_token_type_ids": None}
    want = Actor(stock)(**rollout._asdict(), **inputs, return_output=True, return_routed_experts=True)[1].routed_experts
    assert torch.equal(rollout.routed_experts[:, :-1], want[:, :-1])


@pytest.mark.slow
@pytest.mark.parametrize("path", ["engine", "loop"])
def test_the_routes_of_prompts_with_images_are_recorded(path):
    actor = on_path(Actor(vision_model("qwen3_5_moe", attention=None)), path)
    with served_by(path), mock.patch.object(waves, "PREFILL_TOKENS", 40):
        assert_routes_are_forwards(actor, ROWS, vision_model("qwen3_5_moe"))


@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize(("family", "marks"), [("qwen3_vl", "mm_token_type_ids"), ("gemma3", "token_type_ids")])
def test_marks_in_a_list_are_refused(family, marks, packing):
    actor, (ids, mask, inputs) = Actor(vision_model(family), packing_samples=packing), collate(family, [[5, "a", 6]])
    inputs[marks] = inputs[marks].tolist()
    with pytest.raises(TypeError, match=f"^{marks} has type list; pass a torch.Tensor"):
        actor.generate(ids, mask, max_new_tokens=1, **inputs)
    with pytest.raises(TypeError, match=f"^{marks} has type list; pass a torch.Tensor"):
        actor(ids, mask[:, -1:], mask, **inputs)


def test_placeholders_without_their_images_are_refused():
    actor = Actor(vision_model("qwen3_vl"))
    ids, mask, inputs = collate("qwen3_vl", [[5, 6], [5, "a", 6]])
    more = collate("qwen3_vl", [["a"], ["b"]])[2]
    mistakes = [
        (ids, {}, r"input_ids\[1, 2\] is the placeholder 140, but nothing was passed"),
        (ids, {"mm_token_type_ids": inputs["mm_token_type_ids"]}, "is the placeholder 140"),
        (ids.where(ids != 6, VIDEO), inputs, "is the placeholder 143"),
        (ids, more, "6 image placeholders, but its 2 images fill 12"),
        (ids, {**inputs, "pixel_values_videos": inputs["pixel_values"]}, r"cannot give \['pixel_values_videos'\]"),
    ]
    for prompts, given, message in mistakes:
        with pytest.raises(ValueError, match=message):
            actor.generate(prompts, mask, max_new_tokens=1, **given)
    with pytest.raises(TypeError, match=r"generate\(\) got unexpected keywords \['pixel_value'\]"):
        actor.generate(ids, mask, max_new_tokens=1, pixel_value=inputs["pixel_values"])
    with pytest.raises(TypeError, match=r"generate\(\) got unexpected keywords \['pixel_values'\]"):
        Actor(tiny_model()).generate(ids[:, -1:], max_new_tokens=1, pixel_values=inputs["pixel_values"])

    other = Actor(tiny_vlm("llava"))
    with pytest.raises(ValueError, match="is the placeholder 140"):
        other.generate(ids, mask, max_new_tokens=1)
    with pytest.raises(ValueError, match=r"cannot give \['pixel_values'\] to Llava.*sample elsewhere"):
        other.generate(ids, mask, max_new_tokens=1, pixel_values=torch.randn(1, 3, 8, 8))
