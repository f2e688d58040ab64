"""Ranks whose heads do different work: all get the right result, or all raise and stay in step."""

from functools import partial

import pytest
import torch.distributed as dist

from openrlhf_actor import Actor

from ..oracle import gradient_error, one_at_a_time, ragged_batch, scores, weighted_sum
from ..ranks import ON_THE_CPU, run_cases, selected
from ..tiny import tiny_model, twin_models
from .engines import wrap

pytest.importorskip("deepspeed")


def check_a_biased_head_fused_on_one_rank(engine):
    from deepspeed.utils import safe_get_full_grad

    (model, oracle), batch = twin_models("phi"), ragged_batch()
    actor = Actor(model).train()
    wrap(actor, engine, "cpu")
    weighted_sum(one_at_a_time(oracle, *batch)).backward()
    actor.model.backward(weighted_sum(scores(actor, *batch, return_logits=dist.get_rank() == 0)))
    got = {name: safe_get_full_grad(p) for name, p in model.named_parameters()}
    assert gradient_error(got, {name: p.grad for name, p in oracle.named_parameters()}) < 1e-4


def check_a_teacher_on_one_rank():
    actor, teacher = Actor(tiny_model()), Actor(tiny_model())
    wrap(actor, "fsdp2", "cpu")
    with pytest.raises(ValueError, match="pass one on every rank"):
        scores(actor, *ragged_batch(), teacher=teacher if dist.get_rank() else None)
    assert scores(actor, *ragged_batch(), teacher=teacher).allclose(scores(teacher, *ragged_batch()), atol=1e-5)


def check_a_rings_teacher_hooked_on_one_rank():
    actor, teacher = (Actor(tiny_model(), packing_samples=True) for _ in range(2))
    score = partial(scores, actor, *ragged_batch(), teacher=teacher, ring_attn_group=dist.group.WORLD)
    for rank in range(2):
        if rank == dist.get_rank():
            teacher.model.lm_head.register_forward_hook(lambda *_: None)
        if rank == 0:
            with pytest.raises(ValueError, match="the same hooks on every rank"):
                score()
    assert score().allclose(scores(teacher, *ragged_batch()), atol=1e-5)


CASES = {
    "a ring's teacher, hooked on one rank": check_a_rings_teacher_hooked_on_one_rank,
    "a teacher on one rank": check_a_teacher_on_one_rank,
    **{f"{e}, a biased head": partial(check_a_biased_head_fused_on_one_rank, e) for e in ("zero2", "zero3")},
}


@pytest.fixture(scope="module")
def reports(request):
    return run_cases(selected(CASES, request), 2, **ON_THE_CPU)


@pytest.mark.slow
@pytest.mark.xdist_group("head paths")
@pytest.mark.parametrize("case", CASES)
def test_on_two_ranks(case, reports):
    assert reports[case] is None, reports[case]
