"""Three optimizer steps on one or two ranks, against the stock model in float64 in one process."""

from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model

from openrlhf_actor import Actor

from ..loading.helpers import assert_same_scores, saved, stir_adapter, stock
from ..oracle import counting_fused_calls, gradient_error, one_at_a_time, ragged_batch, scores, weighted_sum
from .engines import ds_config, optimizer, wrap

STEPS = 3


@dataclass(frozen=True)
class Recipe:
    family: str = "llama"
    tied: bool = False
    lora: list[str] | None = None  # target modules
    checkpointing: dict | None = None
    offload: bool = False
    idle: bool = False  # rank 1 has no action in the second step
    ring: bool = False
    options: dict = field(default_factory=dict)


def shared_checkpoint(folder, recipe, **overrides):
    """Returns the base model's folder and the adapter's, if any."""
    if dist.get_rank() == 0:
        saved(folder / "base", recipe.family, tie_word_embeddings=recipe.tied, **overrides)
        if recipe.lora:
            config = LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=recipe.lora)
            stir_adapter(get_peft_model(stock(folder / "base"), config)).save_pretrained(folder / "start")
    dist.barrier()
    return folder / "base", folder / "start" if recipe.lora else None


def batch(recipe, step, rank, device):
    """Differs between steps and, but for a ring, between ranks."""
    sequences, mask = ragged_batch(device)
    rows = [0, 1, 2, 4] if recipe.ring or rank == 0 else [3, 5]
    actions = torch.ones_like(mask[rows, 1:])
    actions[:, :4] = 0
    return (sequences[rows] + step) % 131, actions * (not (recipe.idle and (step, rank) == (1, 1))), mask[rows]


def loss_of(values, aux_loss):
    return weighted_sum(values) / 8 + aux_loss


def stock_aux_loss(model, sequences, mask):
    if not hasattr(model.config, "output_router_logits"):
        return 0
    order = mask.argsort(dim=1, descending=True, stable=True)  # padding to the right
    sequences, mask = (t.gather(1, order)[mask.any(1)] for t in (sequences, mask))
    return model(input_ids=sequences, attention_mask=mask, output_router_logits=True).aux_loss or 0


def step_in_one_process(model, steps, recipe, step):
    """Returns each rank's scores."""
    results, ranks = [], dist.get_world_size()
    for rank in range(ranks):
        sequences, actions, mask = batch(recipe, step, rank, "cpu")
        results.append(one_at_a_time(model, sequences, mask, 0.7) * actions)
        (loss_of(results[-1], stock_aux_loss(model, sequences, mask)) / ranks).backward()
    steps.step()
    steps.zero_grad()
    return results


def parameters(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def update_error(before, got, want):
    """The worst relative error of a parameter's change, beyond the half unit by which fp32 rounds it at each step."""
    rounding = STEPS * torch.finfo(torch.float32).eps / 2
    change = {name: want[name] - before[name] for name in want}
    excess = {name: ((got[name] - want[name]).abs() - rounding * want[name].abs()).clamp(min=0) for name in want}
    return gradient_error({name: change[name] + excess[name] for name in want}, change)


def check_training(engine, recipe, folder, device="cpu", after_steps=True):
    base, adapter = shared_checkpoint(folder, recipe)
    actor = Actor(adapter or base, bf16=False, temperature=0.7, ds_config=ds_config(engine), **recipe.options).train()
    if engine == "zero3":
        assert all(p.numel() == 0 for name, p in actor.named_parameters() if "lora_" not in name)
    if recipe.checkpointing is not None:
        actor.gradient_checkpointing_enable(recipe.checkpointing, offload=recipe.offload)
    take_step = wrap(actor, engine, device)
    oracle, first = stock(base, adapter, torch.float64), stock(base, dtype=torch.float64)
    before, steps = parameters(oracle), optimizer(oracle)
    group = dist.group.WORLD if recipe.ring else None

    for step in range(STEPS):
        sequences, actions, mask = batch(recipe, step, dist.get_rank(), device)
        if adapter and step != 1:
            with actor.reference():
                got = scores(actor, sequences, mask, ring_attn_group=group).cpu()
            want = one_at_a_time(first, sequences.cpu(), mask.cpu(), 0.7)
            torch.testing.assert_close(got.double(), want, atol=1e-4, rtol=0)
        with counting_fused_calls() as operator:
            log_probs, output = actor(sequences, actions, mask, True, ring_attn_group=group, return_entropy=True)
        assert operator.call_count == ("lm_head" not in (recipe.lora or []))
        got = torch.stack([log_probs, output.entropy])
        take_step(loss_of(got, output.get("aux_loss", 0)))
        want = step_in_one_process(oracle, steps, recipe, step)[dist.get_rank()]
        torch.testing.assert_close(got.cpu().double(), want, atol=1e-4, rtol=0)
        if step == 0:  # as between the steps of a real run
            dict(actor.inference_weights())

    actor.save_pretrained(folder / "out")
    loaded = stock(base, folder / "out") if adapter else stock(folder / "out")
    assert update_error(before, parameters(loaded), parameters(oracle)) < 1e-4
    if not after_steps:
        return
    assert_same_scores(actor.eval(), loaded.to(device))
    assert_same_scores(Actor(actor.model, **recipe.options), loaded)  # built around a wrapped model
    if adapter:
        actor.save_pretrained(folder / "merged", merge=True)
        loaded = stock(folder / "merged").to(device)
        assert_same_scores(actor, loaded)
    weights = dict(actor.inference_weights(torch.float32))
    torch.testing.assert_close(weights, parameters(loaded), atol=0, rtol=0)
