"""Packed images against the stock model, one sample at a time."""

import copy
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from accelerate.utils import send_to_device
from peft import get_peft_model
from transformers import AutoModelForImageTextToText, AutoTokenizer

from openrlhf_actor import Actor
from openrlhf_actor.vision import packed
from openrlhf_actor.vision.families import FAMILIES

from ..compiling import counting_graphs, without_code_generation
from ..oracle import gradient_error, gradients, logged, scores
from .helpers import CONFIGS, END, IMAGE, ROWS, START, VIDEO, collate, sample, stock_scores, vision_model

slow = pytest.mark.slow
IN_CI = ("qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "idefics3")
EVERY_FAMILY = [family if family in IN_CI else pytest.param(family, marks=slow) for family in CONFIGS]
ONE_OF_EACH_KIND = ["qwen3_vl", "gemma3", pytest.param("idefics3", marks=slow)]


def packing(family, share=True, **options):
    return Actor(vision_model(family, attention=None), packing_samples=True, share_prefixes=share, **options)


def log_probs(actor, rows, **options):
    sequences, mask, inputs = send_to_device(collate(actor.model.config.model_type, rows), actor.model.device)
    return actor(sequences, attention_mask=mask, return_logprobs=True, **inputs | options)


def assert_matches(actor, stock, rows=ROWS):
    got, want = log_probs(actor, rows).cpu(), stock_scores(stock, rows)
    torch.testing.assert_close(got.double(), want, atol=1e-4, rtol=0)
    assert gradient_error(gradients(actor.model, got), gradients(stock, want)) < 1e-4


@contextmanager
def counting_work(model):
    """Yields a dict of the pixel values that the model was last given, and the tokens that its first layer was."""
    work = {}

    def count_pixels(module, args, kwargs):
        work["pixels"] = kwargs["pixel_values"].numel() if "pixel_values" in kwargs else 0

    with (
        model.register_forward_pre_hook(count_pixels, with_kwargs=True),
        model.get_decoder().layers[0].register_forward_pre_hook(lambda _, args: work.update(tokens=args[0].shape[1])),
    ):
        yield work


def test_every_family_that_packs_images_is_tested():
    assert FAMILIES.keys() == CONFIGS.keys()


@pytest.mark.parametrize("share", [True, pytest.param(False, marks=slow)])
@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_values_and_gradients_match_the_stock_model(family, share):
    actor, stock = packing(family, share), vision_model(family)
    assert_matches(actor, stock)
    assert_matches(actor, stock, ROWS[1:2])  # text alone, with the processor's marks


@pytest.mark.parametrize("family", ONE_OF_EACH_KIND)
def test_a_repeated_prompt_and_its_image_are_computed_once(family):
    actor, rows = packing(family), [[5, "a", 6, answer] for answer in (7, 8, 9)]
    ids, _, [image] = sample(family, rows[0])
    pixels = image["pixel_values"].numel()
    with counting_work(actor.model) as work:
        log_probs(actor, rows)
        assert work == {"pixels": pixels, "tokens": len(ids) + 2}
        log_probs(actor, [[5, "a", 6], [7, "a", 6]])
        assert work["pixels"] == pixels
        with mock.patch.object(packed, "_checksums", lambda images: [()] * len(images)):
            log_probs(actor, [[5, "a", 6], [5, "a~", 6]])  # as if the checksums collided
        assert work == {"pixels": 2 * pixels, "tokens": 2 * (len(ids) - 1) - 2}
        actor.share_prefixes = False
        log_probs(actor, rows)
        assert work == {"pixels": 3 * pixels, "tokens": 3 * len(ids)}


def test_images_that_touch_see_each_other_in_gemma():
    rows = [[5, "a+b", 6], [5, "a+c", 6], [5, "a", 6], [5, "a+b", 7]]
    assert_matches(packing("gemma3"), vision_model("gemma3"), rows)


@pytest.mark.parametrize("family", ["qwen3_vl", pytest.param("gemma3", marks=slow)])
def test_a_placeholder_that_the_policy_sampled_is_text(family):
    """The padded path is the oracle; test_images.py compares it with the stock model's cache."""
    sequences, mask, inputs = collate(family, [[5, "a", 6, IMAGE, 7], [5, "a", 6, 8, IMAGE], [5, 9, IMAGE, 7]])
    inputs = {name: value for name, value in inputs.items() if not name.endswith("type_ids")}
    actors = packing(family), Actor(vision_model(family))
    got, want = (actor(sequences, torch.ones(3, 2), mask, **inputs) for actor in actors)
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)
    assert gradient_error(gradients(actors[0].model, got), gradients(actors[1].model, want)) < 1e-4


def test_each_copy_of_an_image_gets_its_own_gradient():
    sequences, mask, inputs = collate("gemma3", ROWS)
    pixels = inputs["pixel_values"].requires_grad_()
    actors = packing("gemma3"), Actor(vision_model("gemma3"))
    got, want = (torch.autograd.grad(scores(a, sequences, mask, **inputs).sum(), pixels)[0] for a in actors)
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-3)


def test_images_are_not_merged_under_dropout_unless_that_is_asked_for():
    model = vision_model("gemma3", attention=None, attention_dropout=0.5)
    actor = Actor(model, packing_samples=True).train()
    with counting_work(model) as work:
        log_probs(actor, [[5, "a", 6]] * 2)
        assert work["pixels"] == 2 * 3 * 8 * 8
        log_probs(actor.eval(), [[5, "a", 6]] * 2)
        assert work["pixels"] == 3 * 8 * 8


def test_inputs_that_do_not_fit_are_refused():
    actor = packing("qwen3_vl")
    sequences, mask, inputs = collate("qwen3_vl", [[5, "a", 6], [5, "c", 6]])
    pixels, grid = inputs["pixel_values"], inputs["image_grid_thw"]
    mistakes = [
        ({"pixel_values": pixels[:24], "image_grid_thw": grid[:1]}, "8 image placeholders, but its 1 images fill 6"),
        ({"pixel_values": pixels[:0], "image_grid_thw": grid[:0]}, "8 image placeholders, but its 0 images"),
        ({"pixel_values": pixels.flip(0), "image_grid_thw": grid.flip(0)}, "row 1, column 6 on start in the middle"),
        ({"pixel_values": pixels[:24]}, "describes 32 patches"),
        ({"pixel_values": pixels[None]}, r"pass \(patches, 24\)"),
        ({"pixel_values": pixels.repeat(1, 2)}, r"shape \(32, 48\); pass \(patches, 24\)"),
        ({"image_grid_thw": grid[:, 1:]}, r"pass \(images, 3\)"),
        ({"image_grid_thw": grid.float()}, "pass positive integers"),
        ({"image_grid_thw": grid * torch.tensor([1, -1, -1])}, "pass positive integers"),
        ({"image_grid_thw": torch.tensor([[1, 3, 8], [1, 2, 4]])}, "widths that 2 divides"),
        ({"image_grid_thw": None}, "without image_grid_thw"),
        ({"pixel_values": None}, "without pixel_values"),
        ({"pixel_values_videos": pixels}, r"\['pixel_values_videos'\] cannot be packed.*packing_samples=False"),
    ]
    for changes, message in mistakes:
        with pytest.raises(ValueError, match=message):
            scores(actor, sequences, mask, **inputs | changes)
    with pytest.raises(ValueError, match="placeholders touch"):
        log_probs(actor, [[5, "a+b", 6]])
    with pytest.raises(ValueError, match="video's placeholder"):
        log_probs(actor, [[5, "a", START, VIDEO, END]], mm_token_type_ids=None)


@pytest.mark.parametrize(
    ("family", "shape", "message"),
    [
        ("gemma3", (1, 3, 6, 6), r"pass \(images, 3, 8, 8\)"),
        ("gemma3", (1, 1, 8, 8), r"pass \(images, 3, 8, 8\)"),
        ("idefics3", (1, 1, 1, 8, 8), r"pass \(rows, tiles, 3, height, width\)"),
        ("idefics3", (1, 1, 3, 4, 16), "tiles of 4 by 16; pass squares"),
        ("idefics3", (1, 1, 3, 6, 6), "a multiple of 2 patches"),
    ],
)
def test_pixels_that_the_encoder_cannot_take_are_refused_before_it_runs(family, shape, message):
    with pytest.raises(ValueError, match=message):
        scores(packing(family), *collate(family, [[5, "a", 6]])[:2], pixel_values=torch.ones(shape))


@slow
@pytest.mark.parametrize("family", CONFIGS)
def test_an_empty_batch_of_pixels_runs_the_encoder_to_no_effect(family):
    actor, stock, rows = packing(family), vision_model(family), [[5, 6, 7], [5, 8]]
    got, want = log_probs(actor, rows, pixel_values=torch.empty(0)), stock_scores(stock, rows)
    torch.testing.assert_close(got.double(), want, atol=1e-4, rtol=0)
    ours = gradients(actor.model, got)
    assert gradient_error(ours, gradients(stock, want)) < 1e-4
    with_images = gradients(stock, stock_scores(stock, ROWS[:1]))
    assert all(ours[name] is not None for name, gradient in with_images.items() if gradient is not None)


@slow
@pytest.mark.parametrize("family", IN_CI)
def test_bf16_is_as_close_as_the_stock_model(family):
    exact, rounded = vision_model(family).bfloat16().float(), vision_model(family).bfloat16()
    actor = Actor(vision_model(family, attention=None).bfloat16(), packing_samples=True, share_prefixes=True)
    want, theirs, got = stock_scores(exact, ROWS), stock_scores(rounded, ROWS), log_probs(actor, ROWS)
    assert (got - want).norm() < 2 * (theirs - want).norm()
    want = gradients(exact, want)
    assert gradient_error(gradients(actor.model, got), want) < 2 * gradient_error(gradients(rounded, theirs), want)
    assert log_probs(actor, [[5, 6]], pixel_values=torch.empty(0)).isfinite().all()  # the blank image is fp32


@slow
@pytest.mark.parametrize("family", IN_CI)
def test_samples_in_one_row_and_logits(family):
    actor, stock = packing(family), vision_model(family)
    sequences, mask, inputs = collate(family, ROWS)
    inputs = {name: value for name, value in inputs.items() if not name.endswith("type_ids")}
    row, lengths, want = sequences[mask.bool()][None], mask.sum(1), stock_scores(stock, ROWS)
    got = actor(row, return_logprobs=True, packed_seq_lens=lengths, **inputs)
    torch.testing.assert_close(got[got != 0].double(), want[want != 0], atol=1e-4, rtol=0)
    got, want = (
        a(sequences, attention_mask=mask, return_output=True, allgather_logits=True, **inputs).logits
        for a in (actor, Actor(stock))
    )
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)


@slow
@pytest.mark.parametrize("family", IN_CI)
def test_with_lora_checkpointing_and_compiled_layers(family):
    with without_code_generation("cpu"), logged() as log, counting_graphs() as graphs:
        actor = packing(family, lora_rank=4, target_modules=r".*(q_proj|qkv|down_proj)", compile_layers=True).train()
        for name, parameter in actor.model.named_parameters():
            if "lora_B" in name:
                parameter.data.normal_(std=0.1)
        stock = get_peft_model(vision_model(family), copy.deepcopy(actor.model.peft_config["default"]))
        stock.load_state_dict(actor.model.state_dict())
        actor.gradient_checkpointing_enable()
        assert_matches(actor, stock)
        compiled = graphs()
        assert_matches(actor, stock, ROWS[2:])
        assert_matches(actor, stock, ROWS[:1])
        assert graphs() == compiled
    assert "Layers: compiled, with one graph for each kind of layer." in log


@slow
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_under_a_users_torch_compile(family):
    actor, stock = packing(family), vision_model(family)
    actor.model = torch.compile(actor.model, backend="eager")
    for rows in ROWS[1:2], ROWS, ROWS[1:2], ROWS[:3]:
        torch.testing.assert_close(log_probs(actor, rows).double(), stock_scores(stock, rows), atol=1e-4, rtol=0)


@slow
def test_routes_the_balancing_loss_and_a_teacher(family="qwen3_5_moe"):
    actors = packing(family), Actor(vision_model(family))
    asked = {"return_output": True, "return_routed_experts": True}
    got, want = (log_probs(actor, ROWS, **asked)[1] for actor in actors)
    torch.testing.assert_close(dict(got), dict(want))
    routes = torch.where(want.routed_experts < 0, -1, (want.routed_experts + 1) % 4)
    teachers = actors[::-1]
    got, want = (
        log_probs(a, ROWS, routed_experts=routes, teacher=t, **asked) for a, t in zip(actors, teachers, strict=True)
    )
    torch.testing.assert_close((got[0], dict(got[1])), (want[0], dict(want[1])), atol=1e-4, rtol=0)
    assert got[1].divergence.any()


@slow
@pytest.mark.hub
def test_smolvlm_packs_photographs_as_the_stock_model_scores_them():
    from PIL import Image, ImageOps
    from transformers.models.idefics3 import Idefics3ImageProcessorPil, Idefics3Processor

    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    images = Idefics3ImageProcessorPil.from_pretrained(name, do_image_splitting=False)
    processor = Idefics3Processor(images, tokenizer, image_seq_len=64)
    cat = Image.open(Path(__file__).with_name("chelsea.jpg"))
    question = "<|im_start|>User:{}Which animal is this?<end_of_utterance>\nAssistant: This is a {}"
    rows = [("cat", [cat]), ("dog", [cat]), ("cat", []), ("cat", [ImageOps.flip(cat)])]
    texts, pictures = [question.format("<image>" * len(p), answer) for answer, p in rows], [p for _, p in rows]

    stock = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    actor = Actor(name, param_dtype="fp32", packing_samples=True, share_prefixes=True)
    for model in stock, actor.model:  # the encoder's last layer stands for the rest, whose activations are large
        model.model.vision_model.requires_grad_(False).encoder.layers[-1].requires_grad_()
    want = []
    for text, own in zip(texts, pictures, strict=True):
        inputs = processor(text=text, images=own or None, return_tensors="pt")
        log_p = stock(**inputs).logits[0, -5:-1].double().log_softmax(-1)
        want.append(log_p.gather(1, inputs["input_ids"][0, -4:, None])[:, 0])

    inputs = processor(text=texts, images=pictures, padding=True, return_tensors="pt")
    with counting_work(actor.model) as work:
        got = actor(inputs.pop("input_ids"), torch.ones(4, 4), inputs.pop("attention_mask"), **inputs)
    assert work["pixels"] == 2 * 3 * 512 * 512
    torch.testing.assert_close(got.double(), torch.stack(want), atol=1e-4, rtol=0)
    assert gradient_error(gradients(actor.model, got), gradients(stock, torch.stack(want))) < 1e-3
    assert got[0, -1] > got[1, -1] + 2  # only the image says "cat"

    inputs = processor(text=texts[0].removesuffix(" cat"), images=[cat], return_tensors="pt")
    rollout = actor.generate(**inputs, max_new_tokens=1, do_sample=False)
    assert tokenizer.decode(rollout.sequences[0, -1]) == " cat"
    torch.testing.assert_close(rollout.log_probs[0, 0].double(), want[0][-1], atol=1e-4, rtol=0)
