"""Every result of the head, and replayed routes, while both the student and the teacher are sharded."""

import torch
import torch.distributed as dist

from openrlhf_actor import Actor

from ..loading.helpers import stock
from ..oracle import scores, weighted_sum
from ..rollout.oracle import ragged_prompts
from ..rollout.test_routes import OPTIONS, wrong_share
from ..scoring.test_head_results import TEMPERATURES, batch_with_actions, both, joined
from ..scoring.test_routes import random_routes, stock_with_routes
from .engines import ds_config, optimizer, wrap
from .training import Recipe, parameters, shared_checkpoint, update_error


def check_distillation(engine, folder):
    base, _ = shared_checkpoint(folder / "student", Recipe("qwen3_moe"), num_experts=4)
    other, _ = shared_checkpoint(folder / "teacher", Recipe("phi"), hidden_size=64)
    # With nothing saved, backward reads both heads' weights again.
    options = {"bf16": False, "ds_config": ds_config(engine), "max_saved_bytes": 0}
    actor = Actor(base, temperature=TEMPERATURES[0], packing_samples=True, share_prefixes=True, **options).train()
    teacher = Actor(other, temperature=TEMPERATURES[1], **options)
    actor.gradient_checkpointing_enable()
    take_step, _ = wrap(actor, engine, "cpu"), wrap(teacher, engine, "cpu")
    oracle, oracle_teacher = (stock(path, dtype=torch.float64) for path in (base, other))
    before, steps = parameters(oracle), optimizer(oracle)

    for step, in_loss in enumerate([None, ["divergence"], ["last_hidden_state"], "routes"]):
        sequences, actions, mask = (t[:4] if dist.get_rank() else t[1:] for t in batch_with_actions())
        sequences = (sequences + step) % 131
        if in_loss == "routes":
            got = scores(actor, sequences, mask, routed_experts=random_routes(mask))
            want = stock_with_routes(oracle, sequences, mask, random_routes(mask), TEMPERATURES[0])[0]
        else:
            results = both(actor, teacher, oracle, oracle_teacher, (sequences, actions, mask))
            got, want = (joined({name: found[name] for name in in_loss or found}) for found in results)
        take_step(weighted_sum(got) / 50)
        (weighted_sum(want) / 50).backward()
        for parameter in oracle.parameters():
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            dist.all_reduce(parameter.grad.div_(2))
        steps.step()
        steps.zero_grad()
    assert update_error(before, dict(actor.inference_weights(torch.float32)), parameters(oracle)) < 1e-4
    assert wrong_share(actor.generate(*ragged_prompts(), **OPTIONS), oracle) == 0
