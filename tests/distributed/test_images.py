"""Packed images on two ranks: over a ring, and where only one rank has any."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from openrlhf_actor import Actor
from openrlhf_actor.rollout import whole

from ..compiling import without_code_generation
from ..oracle import weighted_sum
from ..ranks import ON_THE_CPU, run_in_folders, selected
from ..rollout.oracle import served_by
from ..rollout.test_images import assert_routes_are_forwards, assert_sampled_from
from ..vision.helpers import ROWS, collate, stock_scores, vision_model
from .engines import ds_config, optimizer, wrap
from .training import parameters, update_error

pytestmark = pytest.mark.slow
TEXT = [[5, 6, 7, 8], [5, 6, 9]]
# The ring cuts inside an image; one rank holds no image token; the ranks need different images.
RING_STEPS = [ROWS, [[5, "a", 6]], [[5, "c", *range(6, 40)]], [[5, "a", 6, 7], [8, "b", 9, 10]]]
UNEVEN_STEPS = [(ROWS, TEXT), (TEXT, ROWS[:3]), (ROWS[5:], ROWS[:1])]


def build(engine, family, folder, **options):
    twin = vision_model(family)
    if dist.get_rank() == 0:
        twin.save_pretrained(folder)
    dist.barrier()
    options = {"packing_samples": True, "share_prefixes": True} | options
    return Actor(folder, bf16=False, ds_config=ds_config(engine), **options).train(), twin


def check_training(engine, family, folder, ring=False, checkpointing=False, **options):
    """Under engines that shard no weights, a rank with only text passes empty pixels, unless the encoder is frozen."""
    actor, twin = build(engine, family, folder, **options)
    for name, parameter in actor.model.named_parameters():
        twin.get_parameter(name).requires_grad_(parameter.requires_grad)
    if checkpointing:
        actor.gradient_checkpointing_enable()
    take_step, before, steps = wrap(actor, engine, "cpu"), parameters(twin), optimizer(twin)
    arrivals = []
    for name, parameter in actor.model.named_parameters():
        if engine == "zero2" and parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(lambda _, name=name: arrivals.append(name))
    extra = {"ring_attn_group": dist.group.WORLD} if ring else {}
    if engine in ("ddp", "zero1", "zero2") and not options.get("freeze_visual_encoder"):
        extra["pixel_values"] = torch.empty(0)
    with without_code_generation("cpu"):
        for batches in [(rows, rows) for rows in RING_STEPS] if ring else UNEVEN_STEPS:
            sequences, mask, inputs = collate(family, batches[dist.get_rank()])
            got = actor(sequences, attention_mask=mask, return_logprobs=True, **extra | inputs)
            wants = [stock_scores(twin, rows) for rows in batches]
            torch.testing.assert_close(got.double(), wants[dist.get_rank()], atol=1e-4, rtol=0)
            take_step(weighted_sum(got) / 16)
            steps.zero_grad()
            (sum(map(weighted_sum, wants)) / 32).backward()
            steps.step()
    orders = [None, None]
    dist.all_gather_object(orders, arrivals)
    assert orders[0] == orders[1]  # ZeRO-2 fills its buckets in this order
    assert bool(arrivals) == (engine == "zero2")
    assert update_error(before, dict(actor.inference_weights(torch.float32)), parameters(twin)) < 1e-4


def check_a_ring_refuses(folder):
    ring = {"ring_attn_group": dist.group.WORLD, "return_logprobs": True}
    for share in True, False:
        actor = Actor(vision_model("qwen3_vl"), packing_samples=True, share_prefixes=share)
        sequences, _, inputs = collate("qwen3_vl", [[5, "a~" if dist.get_rank() else "a", 6]])
        with pytest.raises(ValueError, match="the same sequences, masks, images"):
            actor(sequences, **inputs, **ring)
    sequences, _, inputs = collate("qwen3_vl", [[5, "c", *range(6, 40)]])  # only one rank holds the image
    with pytest.raises(ValueError, match=r"pass \(patches, 24\)"):
        actor(sequences, **inputs | {"pixel_values": inputs["pixel_values"].repeat(1, 2)}, **ring)
    sequences, _, inputs = collate("gemma3", [[5, "a", 6]])
    with pytest.raises(ValueError, match=r"attends both ways.*leave ring_attn_group out"):
        Actor(vision_model("gemma3"), packing_samples=True)(sequences, **inputs, **ring)


def check_bad_images_on_one_rank(folder):
    actor, twin = build("zero3", "qwen3_vl", folder)
    wrap(actor, "zero3", "cpu")
    sequences, mask, inputs = collate("qwen3_vl", ROWS)
    wrong = collate("qwen3_vl", ROWS[1:])[2] if dist.get_rank() else inputs
    for call in partial(actor, return_logprobs=True), partial(actor.generate, max_new_tokens=1):
        with pytest.raises(ValueError, match="image placeholders, but"):
            call(sequences, attention_mask=mask, **wrong)
    got = actor(sequences, attention_mask=mask, return_logprobs=True, **inputs)
    torch.testing.assert_close(got.double(), stock_scores(twin, ROWS), atol=1e-4, rtol=0)


def check_sampling(engine, family, path, folder):
    actor, twin = build(engine, family, folder)
    wrap(actor, engine, "cpu")
    no_room = mock.patch.object(whole, "gathered_bytes", lambda *_: 1 << 60) if path == "loop" else nullcontext()
    with no_room, served_by(path):
        for batches in UNEVEN_STEPS:
            assert_sampled_from(twin, actor, batches[dist.get_rank()], max_new_tokens=2 + dist.get_rank())


def check_routes(folder):
    """The rank with only text first lends its shards to a blank image, whose routes are not its own."""
    actor, twin = build("zero3", "qwen3_5_moe", folder)
    wrap(actor, "zero3", "cpu")
    assert_routes_are_forwards(actor, UNEVEN_STEPS[0][dist.get_rank()], twin)


COMPILED = {"compile_layers": True, "checkpointing": True}
FROZEN = {"freeze_visual_encoder": True, "compile_layers": True}
CASES = {
    "ring, zero2, qwen3_vl": partial(check_training, "zero2", "qwen3_vl", ring=True),
    "ring, zero3, qwen3_5": partial(check_training, "tight zero3", "qwen3_5", ring=True, checkpointing=True),
    "ring, zero3, compiled, qwen3_vl": partial(check_training, "tight zero3", "qwen3_vl", ring=True, **COMPILED),
    "ring, fsdp2, qwen2_5_vl": partial(check_training, "fsdp2", "qwen2_5_vl", ring=True),
    "ring, ddp, unshared, qwen2_vl": partial(check_training, "ddp", "qwen2_vl", ring=True, share_prefixes=False),
    "ring, ddp, idefics3": partial(check_training, "ddp", "idefics3", ring=True),
    "ring, refusals": check_a_ring_refuses,
    **{
        f"uneven, {engine}, {family}": partial(check_training, engine, family)
        for engine, families in {
            "tight zero3": ["qwen3_vl", "qwen2_5_vl", "gemma3", "smolvlm"],
            "zero2": ["qwen3_vl", "gemma3", "idefics3"],
            "fsdp1": ["qwen3_vl"],
            "fsdp2": ["gemma3"],
            "ddp": ["qwen3_5"],
        }.items()
        for family in families
    },
    **{
        f"uneven, zero2, frozen, compiled, {family}": partial(check_training, "zero2", family, **FROZEN)
        for family in ("gemma3", "qwen2_5_vl", "qwen3_vl")
    },
    "bad images on one rank": check_bad_images_on_one_rank,
    "sampling, zero3, engine": partial(check_sampling, "tight zero3", "qwen3_vl", "engine"),
    "sampling, fsdp1, engine": partial(check_sampling, "fsdp1", "gemma3", "engine"),
    "sampling, zero3, loop": partial(check_sampling, "tight zero3", "qwen3_5", "loop"),
    "sampling, zero3, loop, idefics3": partial(check_sampling, "tight zero3", "idefics3", "loop"),
    "sampling, zero3, routes": check_routes,
    "sampling, fsdp2, loop": partial(check_sampling, "fsdp2", "gemma3", "loop"),
}


@pytest.fixture(scope="module")
def reports(request, tmp_path_factory):
    return run_in_folders(selected(CASES, request), 2, tmp_path_factory, **ON_THE_CPU)


@pytest.mark.parametrize("case", CASES)
def test_on_two_ranks(case, reports):
    assert reports[case] is None, reports[case]
