"""Loading, saving and exporting sharded weights, on two CPU ranks."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peft import get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from openrlhf_actor import Actor
from openrlhf_actor.distributed import errors

from ..distributed.engines import ds_config, optimizer, wrap
from ..distributed.training import Recipe, parameters, shared_checkpoint
from ..loading.helpers import assert_same_scores, stock
from ..oracle import one_at_a_time, ragged_batch, scores, weighted_sum
from ..ranks import ON_THE_CPU, run_in_folders, selected
from ..slow import slow_for
from ..tiny import VOCABULARY, tiny_config
from .test_reloading import BASE_FOLDER, PEFT_FILES, assert_equal, lora, names_in, trained

pytest.importorskip("deepspeed")


def on_rank_0(write):
    if dist.get_rank() == 0:
        write()
    dist.barrier()


def check_weights_in_flight(targets, folder):
    """The limits are so small that DeepSpeed prefetches as it does for a large model."""
    base, adapter = shared_checkpoint(folder, Recipe(lora=targets), layers=4)
    zero = ds_config("zero3")["zero_optimization"]
    zero |= {"stage3_max_reuse_distance": 20_000, "stage3_max_live_parameters": 20_000}
    actor = Actor(adapter or base, bf16=False, ds_config=ds_config("zero3")).train()
    take_step = wrap(actor, "zero3", "cpu", zero_optimization=zero)
    oracle, (sequences, mask) = stock(base, adapter, torch.float64), (t[:2] for t in ragged_batch())
    steps = optimizer(oracle)

    def train(between=lambda: None):
        got, want = scores(actor, sequences, mask), one_at_a_time(oracle, sequences, mask)
        torch.testing.assert_close(got.double(), want, atol=1e-4, rtol=0)
        between()
        take_step(weighted_sum(got) / 64)
        (weighted_sum(want) / 64).backward()
        steps.step()
        steps.zero_grad()

    def evaluate():
        with torch.no_grad():
            scores(actor, sequences, mask)
        return any(parameter.ds_status.name == "INFLIGHT" for parameter in actor.parameters())

    for _ in range(4):
        train()
    assert evaluate()
    actor.save_pretrained(folder / "out")
    assert_same_scores(Actor(folder / "out", bf16=False), oracle)
    actor.save_pretrained(folder / "whole", merge=True)
    got = {}
    for name, tensor in actor.inference_weights(torch.float32):
        got[name] = tensor
        if len(got) % 16 == 0:
            evaluate()
    assert_equal(got, parameters(stock(folder / "whole")))
    train(lambda: dict(actor.inference_weights()))
    actor.generate(sequences[:, -4:], max_new_tokens=2)
    next(actor.inference_weights())  # and abandoned
    actor.save_pretrained(folder / "out")
    train()
    train()


def check_an_interleaved_export_under_fsdp2(folder):
    base, _ = shared_checkpoint(folder, Recipe(tied=True))
    actor, got = Actor(base, bf16=False), {}
    wrap(actor, "fsdp2 bf16", "cpu")
    for name, tensor in actor.inference_weights(torch.float32):
        got[name] = tensor
        if len(got) % 8 == 1:
            with torch.no_grad():
                scores(actor, *ragged_batch())
    assert_equal(got, parameters(stock(base)))


def check_a_changed_base(engine, folder):
    base, _ = shared_checkpoint(folder, Recipe(tied=True))
    for extra in set(), {BASE_FOLDER}:
        torch.manual_seed(0)
        model = trained(get_peft_model(trained(stock(base)) if extra else stock(base), lora()))
        actor, want = Actor(model), one_at_a_time(model, *ragged_batch())
        wrap(actor, engine, "cpu")
        actor.save_pretrained(folder / "out")
        assert names_in(folder / "out") == PEFT_FILES | extra
        got = scores(Actor(folder / "out", bf16=False), *ragged_batch())
        torch.testing.assert_close(got.double(), want, atol=1e-4, rtol=0)


def check_a_head_of_its_own_under_a_tied_config(folder):
    base, _ = shared_checkpoint(folder, Recipe(tied=True))
    file = base / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    table = weights["model.embed_tokens.weight"]
    for head in table.clone(), table.flip(0):
        dist.barrier()
        on_rank_0(partial(save_file, weights | {"lm_head.weight": head}, file, {"format": "pt"}))
        actor = Actor(base, bf16=False, ds_config=ds_config("zero3"), model_kwargs={"attention_dropout": 0.0})
        assert (actor.model.lm_head.weight is actor.model.get_input_embeddings().weight) == torch.equal(head, table)
        wrap(actor, "zero3", "cpu")
        assert_same_scores(actor, stock(base))
    actor.save_pretrained(folder / "out")
    assert_same_scores(actor, stock(folder / "out"))


def check_added_tokens(folder):
    base, _ = shared_checkpoint(folder, Recipe(tied=True))
    model = stock(base)
    model.resize_token_embeddings(VOCABULARY + 3, mean_resizing=False)
    Actor(model := trained(get_peft_model(model, lora()))).save_pretrained(folder / "start")
    actor = Actor(folder / "start", bf16=False, ds_config=ds_config("zero3"))
    wrap(actor, "zero3", "cpu")
    assert_same_scores(actor, model)
    actor.save_pretrained(folder / "out")
    assert_equal(*(load_file(folder / name / "adapter_model.safetensors") for name in ("out", "start")))


def check_qwen3_vl_moe(width, transposed, folder):
    """Released checkpoints hold the experts transposed, which loading tells by their shape."""
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    text = tiny_config("qwen3_vl_moe_text", moe_intermediate_size=width, rope_parameters=rope).to_dict()
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = AutoConfig.for_model("qwen3_vl_moe", text_config=text, vision_config=vision)
    model = trained(AutoModelForImageTextToText.from_config(config))
    state = {k: (v.mT if transposed and "experts" in k else v).contiguous() for k, v in model.state_dict().items()}
    on_rank_0(partial(config.save_pretrained, folder / "base"))
    on_rank_0(partial(save_file, state, folder / "base" / "model.safetensors", {"format": "pt"}))
    actor = Actor(folder / "base", bf16=False, ds_config=ds_config("zero3"))
    assert_equal(dict(actor.inference_weights(torch.float32)), parameters(model))
    actor.save_pretrained(folder / "out")
    assert_equal(parameters(AutoModelForImageTextToText.from_pretrained(folder / "out")), parameters(model))


def check_the_ranks_talk_on_the_models_device(folder):
    _, adapter = shared_checkpoint(folder, Recipe(lora=["q_proj"]))
    actor, card = Actor(adapter), torch.device("cuda", 3)
    wrap(actor, "fsdp2", "cpu")
    state = actor.model._get_fsdp_state()
    spy = mock.patch.object(errors, "_all_gather", wraps=errors._all_gather)
    with mock.patch.object(state, "_device", card), spy as calls:  # as with offloaded weights
        actor.save_pretrained(folder / "out")
    assert {call.args[2] for call in calls.call_args_list} == {card}


CASES = {
    "in flight": partial(check_weights_in_flight, None),
    "in flight, lora": partial(check_weights_in_flight, ["q_proj", "down_proj"]),
    "interleaved, fsdp2": check_an_interleaved_export_under_fsdp2,
    **{f"changed base, {engine}": partial(check_a_changed_base, engine) for engine in ("zero3", "fsdp2", "fsdp1 flat")},
    "own head": check_a_head_of_its_own_under_a_tied_config,
    "added tokens": check_added_tokens,
    "qwen3_vl_moe": partial(check_qwen3_vl_moe, 12, False),
    "qwen3_vl_moe, square": partial(check_qwen3_vl_moe, 16, False),
    "qwen3_vl_moe, transposed": partial(check_qwen3_vl_moe, 12, True),
    "device": check_the_ranks_talk_on_the_models_device,
}
SLOW = ["in flight", "changed base, fsdp1 flat", "qwen3_vl_moe, square"]


@pytest.fixture(scope="module")
def reports(request, tmp_path_factory):
    return run_in_folders(selected(CASES, request), 2, tmp_path_factory, **ON_THE_CPU)


@pytest.mark.xdist_group("weights")
@pytest.mark.parametrize("case", slow_for(CASES, *SLOW))
def test_on_two_ranks(case, reports):
    assert reports[case] is None, reports[case]
