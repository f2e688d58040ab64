"""Compiled and offloaded layers, and layers that ZeRO-3 gathers whole, on two ranks."""

import warnings
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist

from openrlhf_actor import Actor

from ..compiling import counting_graphs, tiles_of, without_code_generation
from ..loading.helpers import stock
from ..oracle import gradient_error, logged, one_at_a_time, scores, weighted_sum
from ..ranks import ON_THE_CPU, run_in_folders, selected
from ..slow import slow_for
from .engines import ds_config, wrap
from .training import Recipe, check_training, shared_checkpoint
from .zero3_steps import batch

pytest.importorskip("deepspeed")

PACKED = {"packing_samples": True}
COMPILED = {**PACKED, "compile_layers": True}
DENSE = Recipe("qwen2", checkpointing={}, options=COMPILED)
LORA = Recipe(tied=True, lora=["q_proj", "down_proj"], options=COMPILED)  # no layer's input needs a gradient
EXPERTS = Recipe("qwen3_moe", checkpointing={}, options=COMPILED)
RING = replace(DENSE, ring=True, options={**COMPILED, "share_prefixes": True})


def check_compiled(engine, recipe, folder, device="cpu"):
    with without_code_generation(device), logged() as log, counting_graphs() as graphs, warnings.catch_warnings():
        warnings.filterwarnings("error", "compile_layers")
        check_training(engine, recipe, folder, device, after_steps=False)
    assert "Layers: compiled, with one graph for each kind of layer." in log
    assert ("Layers: ZeRO-3 gathers each of 2 whole." in log) == ("zero3" in engine)
    assert graphs() <= 2  # training, and the reference


def check_offloaded(engine, recipe, folder, device="cpu"):
    """The ranks' batches make different numbers of tiles."""
    with tiles_of(8), logged() as log:
        check_training(engine, replace(recipe, checkpointing={}, offload=True, options=PACKED), folder, device)
    assert "Layers: MLPs run in tiles." in log


def check_two_forwards_share_a_backward(folder, device="cpu"):
    """As in DPO. The second forward's loss also reads an activation inside a layer, through a hook."""
    from deepspeed.utils import safe_get_full_grad

    base, _ = shared_checkpoint(folder, Recipe(), layers=3)
    actor, oracle = Actor(base, bf16=False, ds_config=ds_config("tight zero3"), **PACKED), stock(base).to(device)
    actor.train().gradient_checkpointing_enable(keep_layers=2)
    model, inner = actor.model, []
    wrap(actor, "tight zero3", device)
    for owner in model, oracle:
        owner.model.layers[1].mlp.register_forward_hook(lambda module, args, out: inner.append(out.square().sum()))

    def loss(score, rank):
        first, (sequences, _) = (tuple(t.to(device) for t in batch(step, rank)) for step in range(2))
        total = weighted_sum(score(*first))
        return total + weighted_sum(score(sequences[:1], torch.ones_like(sequences[:1]))) + inner[-1] / 100

    (sum(loss(partial(one_at_a_time, oracle), rank) for rank in range(2)) / 2).backward()
    for _ in range(3):  # no step is taken; from the second on, ZeRO-3 prefetches
        actor.model.backward(loss(partial(scores, actor), dist.get_rank()))
        got = {name: safe_get_full_grad(p) for name, p in model.named_parameters()}
        assert gradient_error(got, {name: p.grad for name, p in oracle.named_parameters()}) < 1e-4
        actor.model.optimizer.param_groups[0]["lr"] = 0.0
        actor.model.step()
        assert all(p.numel() == 0 for name, p in model.named_parameters() if "proj" in name)


def check_ranks_on_different_paths(engine, options, folder, device="cpu"):
    """A hook leaves rank 0 uncompiled, or on peft's forward. The engine has run before, with the adapter off."""
    from deepspeed.utils import safe_get_full_grad

    recipe = Recipe("qwen2", lora=None if options == COMPILED else ["q_proj", "k_proj", "up_proj"])
    base, adapter = shared_checkpoint(folder, recipe)
    actor, oracle = Actor(adapter or base, bf16=False, **options).train(), stock(base, adapter).to(device)
    actor.gradient_checkpointing_enable()
    model, batches = actor.model, [[t.to(device) for t in batch(0, rank)] for rank in range(2)]
    wrap(actor, engine, device)
    for _ in range(3 * bool(adapter)):
        with model.disable_adapter(), torch.no_grad():
            actor.model(batches[0][0])
    for module in model.get_decoder().layers.modules() if dist.get_rank() == 0 else ():
        module.register_forward_hook(lambda *_: None)
    with without_code_generation(device), logged() as log, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "compile_layers")
        actor.model.backward(weighted_sum(scores(actor, *batches[dist.get_rank()])))
    assert any(line.startswith("Layers: compiled") for line in log) == (not adapter and dist.get_rank() == 1)
    (sum(weighted_sum(one_at_a_time(oracle, *each)) for each in batches) / 2).backward()
    got = {name: safe_get_full_grad(p) for name, p in model.named_parameters() if p.requires_grad}
    assert gradient_error(got, {name: p.grad for name, p in oracle.named_parameters() if p.requires_grad}) < 1e-4


CASES = {
    "zero2, one rank compiles": partial(check_ranks_on_different_paths, "zero2", COMPILED),
    "zero2, one rank runs peft's forward": partial(check_ranks_on_different_paths, "zero2", PACKED),
    "zero3, one rank runs peft's forward": partial(check_ranks_on_different_paths, "zero3", PACKED),
    "zero3, ring": partial(check_compiled, "tight zero3", RING),
    "zero3, offload": partial(check_offloaded, "tight zero3", DENSE),
    "fsdp2, offload, experts": partial(check_offloaded, "fsdp2", EXPERTS),
    "zero3, two forwards": check_two_forwards_share_a_backward,
}
MORE = {
    "fsdp2, lora": partial(check_compiled, "fsdp2", replace(LORA, checkpointing={})),
    "zero3, one rank compiles": partial(check_ranks_on_different_paths, "tight zero3", COMPILED),
    "ddp, dense": partial(check_compiled, "ddp", DENSE),
    "zero3, dense": partial(check_compiled, "tight zero3", DENSE),
    "zero3, lora": partial(check_compiled, "tight zero3", LORA),
    "fsdp2, dense": partial(check_compiled, "fsdp2", DENSE),
    "fsdp2, experts": partial(check_compiled, "fsdp2", EXPERTS),
    "zero3, experts": partial(check_compiled, "tight zero3", EXPERTS),
    "fsdp2, ring, lora": partial(check_compiled, "fsdp2", replace(LORA, ring=True, checkpointing={})),
    "zero3, ring, experts": partial(check_compiled, "tight zero3", replace(EXPERTS, ring=True)),
    "fsdp2, experts, lora": partial(check_compiled, "fsdp2", replace(EXPERTS, lora=["q_proj", "v_proj"])),
    "zero3, offload, experts": partial(check_offloaded, "tight zero3", EXPERTS),
    "zero3, offload, ring, lora": partial(check_offloaded, "tight zero3", replace(LORA, ring=True)),
}


@pytest.fixture(scope="module")
def reports(request, tmp_path_factory, device):
    cases = {name: partial(case, device=device) for name, case in selected(CASES | MORE, request).items()}
    return run_in_folders(cases, 2, tmp_path_factory, **(ON_THE_CPU if device == "cpu" else {"backend": "nccl"}))


@pytest.mark.xdist_group("compiled on two ranks")
@pytest.mark.parametrize("case", slow_for(CASES | MORE, *MORE))
def test_on_two_ranks(case, reports):
    assert reports[case] is None, reports[case]
