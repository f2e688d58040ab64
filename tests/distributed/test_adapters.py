"""Adapters on two CPU ranks: in ZeRO-3's leaves, and as the reference policy under every engine."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model

from openrlhf_actor import Actor

from ..loading.helpers import assert_same_scores, saved, stir_adapter, stock, with_same_adapter
from ..oracle import one_at_a_time, ragged_batch, scores, weighted_sum
from ..ranks import ON_THE_CPU, run_in_folders, selected
from ..slow import slow_but
from ..tiny import GEMMA4_MOE, tiny_model
from .engines import ds_config, optimizer, wrap
from .zero3_steps import batch, check_gradients, small_thresholds

pytest.importorskip("deepspeed")


def check_leaves(family, overrides, targets, folder):
    """Nothing before the first block of experts needs a gradient."""
    actor = Actor(tiny_model(family, **overrides), lora_rank=4, target_modules=targets)
    stir_adapter(actor.model)
    check_gradients(actor, with_same_adapter(tiny_model(family, **overrides), actor))


def check_initial(engine, family, settings, folder):
    """Steps whose backward is pending across the reference's forward, against the same steps in one process."""
    if dist.get_rank() == 0:
        model = get_peft_model(stock(saved(folder / "base", family)), LoraConfig(r=4, **settings))
        stir_adapter(model).save_pretrained(folder / "start")
    dist.barrier()
    first, trained = (stock(folder / "base", folder / "start") for _ in range(2))
    sections = {"zero_optimization": small_thresholds(first)} if engine == "zero3" else {}
    actor = Actor(folder / "start", bf16=False, ds_config=None if "use_dora" in settings else ds_config(engine))
    actor.gradient_checkpointing_enable()
    take_step, steps = wrap(actor, engine, "cpu", **sections), optimizer(trained)
    for step in range(2):
        values = scores(actor, *batch(step, dist.get_rank()))
        with actor.reference(adapter="initial"):
            assert_same_scores(actor, first)
        take_step(weighted_sum(values) / 8)
        sum(weighted_sum(one_at_a_time(trained, *batch(step, rank))) / 16 for rank in range(2)).backward()
        steps.step()
        steps.zero_grad()
    around = Actor(actor.model)  # its initial adapter is read from the shards
    with around.reference(adapter="initial"):
        assert_same_scores(around, trained)
    assert_same_scores(actor, trained)
    with actor.reference(adapter="initial"):
        got = actor.generate(ragged_batch()[0][3:4], max_new_tokens=3, do_sample=False, eos_token_id=[]).sequences
        with pytest.raises(RuntimeError, match="outside reference"):
            actor.save_pretrained(folder / "out")
    assert torch.equal(first(input_ids=got).logits[0, -4:-1].argmax(-1), got[0, -3:])


def check_initial_in_bf16(engine, folder):
    """The reference rounds as the policy does, so the first KL is exactly 0."""
    actor = Actor(stir_adapter(get_peft_model(tiny_model(), LoraConfig(r=4, **MIXED))).eval())
    take_step = wrap(actor, engine, "cpu", **({"bf16": {"enabled": True}} if engine.startswith("zero") else {}))
    first = scores(actor, *ragged_batch())
    take_step(weighted_sum(first))
    with actor.reference(adapter="initial"):
        assert torch.equal(scores(actor, *ragged_batch()), first)
    with torch.no_grad():
        assert not torch.equal(scores(actor, *ragged_batch()), first)


EXPERTS = ["gate_proj", "up_proj", "down_proj"]
PLAIN = {"target_modules": ["q_proj", "down_proj"]}
MIXED = {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head"]}
CASES = {
    "leaves, experts alone": partial(check_leaves, "qwen3_moe", {}, EXPERTS),
    "leaves, gemma 4": partial(check_leaves, "gemma4_text", GEMMA4_MOE, ["q_proj", "v_proj"]),
    "leaves, gemma 4's experts": partial(check_leaves, "gemma4_text", GEMMA4_MOE, ["experts.down_proj"]),
    **{f"initial, {name}": partial(check_initial, name, "llama", MIXED) for name in ["zero3", "fsdp2", "fsdp1", "ddp"]},
    "initial, fsdp1 flat": partial(check_initial, "fsdp1 flat", "llama", PLAIN),
    "initial, zero3, experts": partial(check_initial, "zero3", "qwen3_moe", {"target_modules": EXPERTS}),
    "initial, zero3, dora": partial(check_initial, "zero3", "llama", {**PLAIN, "use_dora": True}),
    "initial, fsdp2, dora": partial(check_initial, "fsdp2", "llama", {**PLAIN, "use_dora": True}),
    **{f"initial in bf16, {name}": partial(check_initial_in_bf16, name) for name in ["zero2", "zero3", "fsdp2 bf16"]},
}
IN_CI = ["leaves, experts alone", "initial, zero3", "initial, fsdp2", "initial, fsdp1", "initial in bf16, zero3"]


@pytest.fixture(scope="module")
def reports(request, tmp_path_factory):
    return run_in_folders(selected(CASES, request), 2, tmp_path_factory, **ON_THE_CPU)


@pytest.mark.xdist_group("adapters")
@pytest.mark.parametrize("case", slow_but(CASES, *IN_CI))
def test_on_two_ranks(case, reports):
    assert reports[case] is None, reports[case]
