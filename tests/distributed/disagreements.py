"""Cases in which the ranks of a sharded model differ: all get the right result, or all raise and stay in step."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

from openrlhf_actor import Actor

from ..loading.helpers import assert_same_scores, stock
from ..oracle import one_at_a_time, ragged_batch, scores, weighted_sum
from ..rollout.oracle import assert_greedy, ragged_prompts
from ..vision.test_images import IMAGE, batch_with_images, tiny_vlm
from .engines import ds_config, optimizer, wrap
from .training import Recipe, parameters, shared_checkpoint, update_error


def check_bad_input_on_one_rank(engine, folder, device="cpu"):
    base, _ = shared_checkpoint(folder, Recipe())
    odd, (sequences, mask) = dist.get_rank() == 1, ragged_batch(device)
    ids = sequences.tolist() if odd else sequences
    ring = {"ring_attn_group": dist.group.WORLD}
    mistakes = [
        (lambda actor: actor.generate(ids, max_new_tokens=2), "input_ids has type list"),
        (lambda actor: scores(actor, ids, mask, **ring), "sequences has type list"),
        (lambda actor: scores(actor, sequences + 131 * odd, mask), "outside the model's vocabulary"),
        (lambda actor: scores(actor, sequences, mask, ring_attn_group=7 if odd else None), "ring_attn_group=7"),
        (lambda a: a.generate(sequences, max_new_tokens=1) if odd else scores(a, sequences, mask), "the same calls"),
    ]
    for number, (mistake, message) in enumerate(mistakes):
        if number < 2:  # these are a first call, which also probes the model
            actor = Actor(base, bf16=False, packing_samples=True, ds_config=ds_config(engine))
            wrap(actor, engine, device)
        with pytest.raises((TypeError, ValueError), match=message):
            mistake(actor)
        got = scores(actor, sequences, mask).detach().cpu()
        torch.testing.assert_close(got.double(), one_at_a_time(stock(base), *ragged_batch()), atol=1e-4, rtol=0)


def check_a_hook_on_one_rank(folder):
    """It reads the logits, so the first call runs the model twice."""
    base, _ = shared_checkpoint(folder, Recipe())
    actor, widths = Actor(base, bf16=False, packing_samples=True, ds_config=ds_config("zero3")), []
    take_step = wrap(actor, "zero3", "cpu")
    if dist.get_rank() == 0:
        actor.model.register_forward_hook(lambda module, args, out: widths.append(out.logits.shape[-1]))
    twin = stock(base)
    before, steps = parameters(twin), optimizer(twin)
    for group in dist.group.WORLD, None:
        got, want = scores(actor, *ragged_batch(), ring_attn_group=group), one_at_a_time(twin, *ragged_batch())
        torch.testing.assert_close(got.double(), want, atol=1e-4, rtol=0)
        take_step(weighted_sum(got) / 8)
        steps.zero_grad()
        (weighted_sum(want) / 8).backward()
        steps.step()
    assert set(widths) == (set() if dist.get_rank() else {131})
    assert update_error(before, dict(actor.inference_weights(torch.float32)), parameters(twin)) < 1e-4


def check_one_rank_scores_unsharded_fsdp(folder):
    base, _ = shared_checkpoint(folder, Recipe())
    actor = Actor(base, bf16=False)
    wrap(actor, "fsdp1 unsharded", "cpu")
    for _ in range(2 - dist.get_rank()):
        assert_same_scores(actor, stock(base))


def check_inputs_on_the_cpu(engine, folder, device="cpu"):
    """Engines move them to the GPU. The results come back."""
    base, _ = shared_checkpoint(folder, Recipe())
    actor = Actor(base, bf16=False, packing_samples=True, ds_config=ds_config(engine))
    wrap(actor, engine, device)
    got = scores(actor, *ragged_batch(), ring_attn_group=dist.group.WORLD)
    torch.testing.assert_close(got.double(), one_at_a_time(stock(base), *ragged_batch()), atol=1e-4, rtol=0)
    assert_greedy(actor, stock(base), ragged_prompts("cpu"), limit=2)


def check_an_image_on_one_rank(engine, family, folder, device="cpu"):
    """Three steps: the images are on rank 0, then on rank 1, then nowhere."""
    twin = tiny_vlm(family)
    if dist.get_rank() == 0:
        twin.save_pretrained(folder)
    dist.barrier()
    actor = Actor(folder, bf16=False, ds_config=ds_config(engine)).train()
    take_step, before, steps = wrap(actor, engine, device), parameters(twin), optimizer(twin)
    for step, width in enumerate([7, 18, 9]):  # narrower than the images' rows, and wider
        text = [t[1:4, :width].clone() for t in ragged_batch()]
        text[0][0, 3] = IMAGE  # as sampled
        *with_images, inputs, want = batch_with_images(family, twin)
        wants = [want if rank == step else one_at_a_time(twin, *text)[0] for rank in range(2)]
        if dist.get_rank() == step:
            got = scores(actor, *(t.to(device) for t in with_images), **{k: v.to(device) for k, v in inputs.items()})[0]
        else:
            got = scores(actor, *(t.to(device) for t in text))[0]
        torch.testing.assert_close(got.cpu().double(), wants[dist.get_rank()], atol=1e-4, rtol=0)
        if step < 2:  # engines differ in what momentum does to weights without a gradient
            take_step(weighted_sum(got) / 8)
            steps.zero_grad()
            (sum(map(weighted_sum, wants)) / 16).backward()
            steps.step()
    got = {name: tensor.cpu() for name, tensor in actor.inference_weights(torch.float32)}
    assert update_error(before, got, parameters(twin)) < 1e-4


def check_cross_attention_needs_images_everywhere(folder):
    actor = Actor(tiny_vlm("mllama"))
    sequences, mask, inputs, want = batch_with_images("mllama", tiny_vlm("mllama"))
    wrap(actor, "fsdp2", "cpu")
    with pytest.raises(ValueError, match=r"different kinds of media.*give every rank the same"):
        scores(actor, sequences, mask, **({} if dist.get_rank() else inputs))
    torch.testing.assert_close(scores(actor, sequences, mask, **inputs)[0].double(), want, atol=1e-4, rtol=0)


def check_deepcompile_is_refused(folder):
    base, _ = shared_checkpoint(folder, Recipe())
    actor = Actor(base, bf16=False)
    wrap(actor, "zero1", "cpu")
    actor.model._deepcompile_active = True  # as `engine.compile()` sets it, which needs a CUDA compiler
    with pytest.raises(ValueError, match='"deepcompile": false'):
        scores(actor, *ragged_batch())
    actor.model._deepcompile_active = False
    got = scores(actor, *ragged_batch())
    torch.testing.assert_close(got.double(), one_at_a_time(stock(base), *ragged_batch()), atol=1e-4, rtol=0)


ON_ANY_DEVICE = {
    **{f"{e}, bad input on one rank": partial(check_bad_input_on_one_rank, e) for e in ("zero3", "fsdp2")},
    "zero3, an image on one rank": partial(check_an_image_on_one_rank, "tight zero3", "qwen2_vl"),
    "fsdp2, an image on one rank": partial(check_an_image_on_one_rank, "fsdp2", "gemma3"),
}
ON_THE_CPU_ONLY = {
    "zero3, an image without marks on one rank": partial(check_an_image_on_one_rank, "zero3", "llava"),
    "a hook on one rank": check_a_hook_on_one_rank,
    "one rank scores unsharded fsdp": check_one_rank_scores_unsharded_fsdp,
    "cross-attention": check_cross_attention_needs_images_everywhere,
    "deepcompile": check_deepcompile_is_refused,
}
ON_A_GPU_ONLY = {f"{e}, inputs on the CPU": partial(check_inputs_on_the_cpu, e) for e in ("zero3", "fsdp1", "fsdp2")}
