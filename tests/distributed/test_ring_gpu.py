"""The ring in bf16 on the real kernels. The ranks share one card, over NCCL."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

from openrlhf_actor import Actor
from openrlhf_actor.distributed.group import Ring
from openrlhf_actor.layers.metadata import AttentionMetadata
from openrlhf_actor.layout import pack, read_batch
from openrlhf_actor.ops.attention import Options, backends

from ..ops.attention.oracle import dense, draw
from ..ops.logprobs.oracle import relative_error
from ..oracle import gradient_error, gradients, one_at_a_time, scores
from ..ranks import run_cases
from ..tiny import VOCABULARY, twin_models
from .test_ring import averaged

pytestmark = pytest.mark.gpu
KERNELS = [
    "sdpa",
    *(
        ["flash_attention_4"]
        if torch.cuda.is_available() and not isinstance(backends._load("flash_attention_4"), Exception)
        else []
    ),
]


def grouped_batch():
    sequences = torch.randint(VOCABULARY, (4, 1500), generator=torch.Generator().manual_seed(0))
    sequences[1:3, :400] = sequences[0, :400]
    return sequences, (torch.arange(1500) < torch.tensor([[1500], [900], [555], [70]])).long()


def whole_model(kernel, share):
    """No further from the fp32 stock model than twice one process is."""
    ours, stock = twin_models("qwen2", "cuda", head_dim=64, max_position_embeddings=2048)
    stock.load_state_dict(ours.bfloat16().state_dict())
    actor = Actor(ours, packing_samples=True, share_prefixes=share, attn_implementation=kernel).train()
    actor.gradient_checkpointing_enable()
    batch = [t.cuda() for t in grouped_batch()]
    want, alone = one_at_a_time(stock, *batch), scores(actor, *batch)
    split = scores(actor, *batch, ring_attn_group=dist.group.WORLD)
    exact = gradients(stock, want)
    errors = [
        (relative_error(alone, want), gradient_error(gradients(ours, alone), exact)),
        (relative_error(split, want), gradient_error(averaged(gradients(ours, split)), exact)),
    ]
    if dist.get_rank() == 0:
        print(f"{kernel}, shared {share}: value and gradient errors alone {errors[0]}, split {errors[1]}")
    assert errors[0][0] < 0.01
    assert all(b <= 2 * a for a, b in zip(*errors, strict=True)), errors


def attention_alone(kernel, share, window=None):
    batch, ring = read_batch(*grouped_batch()), Ring.of(dist.group.WORLD)
    whole = pack(batch, share=share)
    inputs = draw(whole.input_ids.size, "cuda", torch.bfloat16)
    exact = [t.detach().double().requires_grad_() for t in inputs]
    upstream, options = torch.randn(inputs[0].shape).to(inputs[0]), Options(0.125, window)
    first = torch.from_numpy(whole.packed_index).argsort(stable=True)[
        whole.multiplicity[0].cumsum() - 1
    ]  # one token of each slot
    want = dense(*(t[whole.packed_index] for t in exact), batch, options)[first]
    want = [want, *torch.autograd.grad(want, exact, upstream)]
    alone = AttentionMetadata(whole.segments, upstream.device, kernel).attend(*inputs, options)
    alone = [alone, *torch.autograd.grad(alone, inputs, upstream)]

    shard = pack(batch, share=share, rank=ring.rank, ranks=ring.size)
    slots = torch.from_numpy(shard.packed_index)[first].cuda()

    def mine(t):
        spread = t.new_zeros(ring.size * shard.input_ids.size, *t.shape[1:]).index_copy(0, slots, t.detach())
        return spread.chunk(ring.size)[ring.rank]

    local = [mine(t).requires_grad_() for t in inputs]
    split = AttentionMetadata(shard.segments, upstream.device, kernel, ring).attend(*local, options)
    split = [ring.gather(t.detach())[slots] for t in (split, *torch.autograd.grad(split, local, mine(upstream)))]
    errors = [(relative_error(a, w), relative_error(s, w)) for a, s, w in zip(alone, split, want, strict=True)]
    if ring.rank == 0:
        print(f"{kernel}, shared {share}, window {window}: errors of out, dq, dk, dv (alone, split) {errors}")
    assert all(alone < 1e-2 and split <= 2 * alone for alone, split in errors), errors


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_model_on_two_ranks(kernel):
    report = run_cases({share: partial(whole_model, kernel, share) for share in (False, True)}, 2, "nccl")
    assert not any(report.values()), "\n".join(filter(None, report.values()))


def test_eight_shards_are_as_exact_as_the_unsharded_kernel():
    settings = [(kernel, share) for kernel in KERNELS for share in (False, True)] + [("sdpa", True, 200)]
    report = run_cases({setting: partial(attention_alone, *setting) for setting in settings}, 8, "nccl")
    assert not any(report.values()), "\n".join(filter(None, report.values()))
