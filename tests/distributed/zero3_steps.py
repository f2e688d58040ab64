"""Steps under ZeRO-3, with every parameter's gradient compared with the stock model's."""

import torch
import torch.distributed as dist

from ..oracle import gradient_error, one_at_a_time, ragged_batch, scores, weighted_sum
from .engines import ds_config

STEPS = 3  # ZeRO-3 records the first, and prefetches from the second on


def small_thresholds(model):
    """ZeRO-3's section of the config, for a model that is far larger than what may stay gathered."""
    size = sum(getattr(p, "ds_numel", p.numel()) for p in model.parameters()) // 8
    names = ["stage3_max_live_parameters", "stage3_max_reuse_distance", "stage3_prefetch_bucket_size"]
    return ds_config("zero3")["zero_optimization"] | dict.fromkeys(names, size)


def batch(step, rank):
    sequences, mask = ragged_batch()
    rows = [[0, 2], [1, 5]][rank]
    return sequences[rows].roll(step, 1), mask[rows]


def check_gradients(actor, stock, tolerance=1e-4):
    """`stock` has the Actor's weights under the same names. The learning rate is 0, so it keeps them."""
    config = ds_config("zero3", zero_optimization=small_thresholds(actor.model))
    import deepspeed
    from deepspeed.utils import safe_get_full_grad

    trained = {name: p for name, p in actor.model.named_parameters() if p.requires_grad}
    optimizer = torch.optim.SGD(trained.values(), lr=0.0)
    actor.model, *_ = deepspeed.initialize(model=actor.model, optimizer=optimizer, config=config)
    failures = []
    for step in range(STEPS):
        values = scores(actor, *batch(step, dist.get_rank()))
        actor.model.backward(weighted_sum(values))
        got = {name: safe_get_full_grad(p).clone() for name, p in trained.items()}
        actor.model.step()

        stock.zero_grad()
        expected = [one_at_a_time(stock, *batch(step, rank), actor.temperature) for rank in range(2)]
        (sum(map(weighted_sum, expected)) / 2).backward()
        want = {name: p.grad for name, p in stock.named_parameters() if p.requires_grad}
        errors = float((values.detach() - expected[dist.get_rank()].detach()).abs().max()), gradient_error(got, want)
        failures += [] if all(error < tolerance for error in errors) else [(step, errors)]
    actor.model.destroy()
    assert not failures, failures
