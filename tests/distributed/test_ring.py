"""Rings of real processes against one process."""

import gc
from functools import cache, partial

import pytest
import torch
import torch.distributed as dist
from transformers import CONFIG_MAPPING

from openrlhf_actor import Actor, split_batch
from openrlhf_actor.distributed.errors import RankError, together
from openrlhf_actor.distributed.group import Ring
from openrlhf_actor.ops.attention import context_parallel

from ..hybrids import forked_batch, hybrid_twins, repeating
from ..layers.test_compile import attention_calls, compile_layers, varied_batches
from ..oracle import MODES, assert_matches, gradient_error, gradients, one_at_a_time, ragged_batch, scores
from ..ranks import ON_THE_CPU, run_cases
from ..scoring.test_head_results import check_results, ids_for
from ..scoring.test_readouts import check_values
from ..scoring.test_routes import FAMILIES as ROUTED
from ..scoring.test_routes import check_replay
from ..tiny import VOCABULARY, tiny_model, twin_models


def ring_actor(family="llama", share=False, **overrides):
    ours, stock = twin_models(family, **overrides)
    return Actor(ours, packing_samples=True, share_prefixes=share, temperature=0.7), stock


def averaged(grads):
    for grad in grads.values():
        if grad is not None:
            dist.all_reduce(grad.div_(dist.get_world_size()))
    return grads


def assert_same(actor, stock, got, want):
    torch.testing.assert_close(got.double(), want.double(), atol=1e-4, rtol=0)
    assert gradient_error(averaged(gradients(actor.model, got)), gradients(stock, want)) < 1e-4


def matches(family="llama", share=False, reentrant=None, batch=None, **overrides):
    actor, stock = ring_actor(family, share, **overrides)
    if reentrant is not None:
        actor.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    sequences, mask = batch or ragged_batch()
    got = scores(actor, sequences, mask, ring_attn_group=dist.group.WORLD)
    assert_same(actor, stock, got, one_at_a_time(stock, sequences, mask, 0.7))


def rope_takes_the_global_position(rope):
    sequences = torch.randint(VOCABULARY, (1, 40))
    limits = {"max_position_embeddings": 30 if rope["rope_type"] == "dynamic" else 64}
    matches(batch=(sequences, torch.ones_like(sequences)), rope_parameters={"rope_theta": 100.0, **rope}, **limits)


def lora():
    from peft import LoraConfig, get_peft_model

    models = []
    for model in twin_models():
        torch.manual_seed(0)
        models.append(get_peft_model(model, LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)))
    actor = Actor(models[0], packing_samples=True, share_prefixes=True).train()
    actor.gradient_checkpointing_enable()
    got = scores(actor, *ragged_batch(), ring_attn_group=dist.group.WORLD)
    assert_same(actor, models[1], got, one_at_a_time(models[1], *ragged_batch()))


def ids_a_teacher_and_routes():
    on_a_ring = {"average": averaged, "ring_attn_group": dist.group.WORLD}
    for teacher_mode in "packed", "padded":
        check_results(MODES["shared"], MODES[teacher_mode], **on_a_ring)
    for family in ROUTED if dist.get_world_size() == 2 else ["qwen3_moe"]:
        check_replay(family, MODES["shared"], checkpointing={}, **on_a_ring)
    (actor, _), (sequences, mask) = ring_actor(), ragged_batch()
    support_ids = ids_for(sequences[:, 1:]).clamp(min=dist.get_rank() == 1)
    with pytest.raises(ValueError, match=r"Ranks \[1\].*another batch"):
        scores(actor, sequences, mask, support_ids=support_ids, ring_attn_group=dist.group.WORLD)


def ranks_with_different_adapters_raise():
    actor = Actor(tiny_model(), lora_rank=2, packing_samples=True)
    initial = partial(actor.reference, adapter="initial")
    for contexts in (actor.reference, torch.no_grad), (actor.reference, initial), (torch.no_grad, initial):
        with contexts[dist.get_rank() == 1](), pytest.raises(ValueError, match=r"Ranks \[1\].*adapter"):
            scores(actor, *ragged_batch(), ring_attn_group=dist.group.WORLD)
    with actor.reference():
        got = scores(actor, *ragged_batch(), ring_attn_group=dist.group.WORLD)
    torch.testing.assert_close(got.double(), one_at_a_time(tiny_model(), *ragged_batch()), atol=1e-4, rtol=0)


def hybrid(family, share=True, repeated=0, batch=None, **overrides):
    ours, stock = hybrid_twins(family, **overrides)
    actor = Actor(ours, packing_samples=True, share_prefixes=share).train()
    actor.gradient_checkpointing_enable()
    sequences, mask = batch or forked_batch(scale=1)
    with repeating(repeated):
        got = scores(actor, sequences, mask, ring_attn_group=dist.group.WORLD)
        assert_same(actor, stock, got, one_at_a_time(stock, sequences, mask))


def two_forwards_before_one_backward():
    actor, stock = ring_actor(share=True)
    actor.train().gradient_checkpointing_enable()
    batches = [ragged_batch(), tuple(t[:3].flip(1) for t in ragged_batch())]
    got = torch.cat([scores(actor, *batch, ring_attn_group=dist.group.WORLD) for batch in batches], 1)
    assert_same(actor, stock, got, torch.cat([one_at_a_time(stock, *batch, 0.7) for batch in batches], 1))


def one_action():
    """Every rank but one has nothing to score."""
    actor, stock = ring_actor()
    sequences, mask = ragged_batch()
    actions = torch.zeros(len(mask), 4)
    actions[3, 2] = 1
    got = actor(sequences, actions, mask, ring_attn_group=dist.group.WORLD)
    assert_same(actor, stock, got, one_at_a_time(stock, sequences, mask, 0.7)[0, :, -4:] * actions)


def only_padding():
    actor, _ = ring_actor()
    sequences, mask = ragged_batch()
    got = scores(actor, sequences, mask * 0, ring_attn_group=dist.group.WORLD)
    assert not got.any()
    assert not any(grad.any() for grad in gradients(actor.model, got).values())


def logits(share):
    actor, stock = ring_actor(share=share)
    sequences, mask = ragged_batch()
    call = partial(actor, sequences, attention_mask=mask, return_output=True, ring_attn_group=dist.group.WORLD)
    plain = torch.cat(
        [stock(row[real.bool()][None]).logits[0] for row, real in zip(sequences, mask, strict=True) if real.any()]
    )
    whole = call(allgather_logits=True).logits
    assert not whole[mask == 0].any()
    assert_same(actor, stock, whole[mask == 1], plain)
    size = -(-len(plain) // dist.get_world_size())
    padded = torch.nn.functional.pad(plain, (0, 0, 0, size * dist.get_world_size() - len(plain)))
    torch.testing.assert_close(call().logits[0], padded.split(size)[dist.get_rank()], atol=1e-4, rtol=0)


def aux_loss(share):
    actor, stock = ring_actor("mixtral", share)
    sequences, mask = (t[:4] for t in ragged_batch())
    _, output = actor(sequences, None, mask, True, return_logprobs=True, ring_attn_group=dist.group.WORLD)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    want = stock(sequences, attention_mask=mask, position_ids=positions, output_router_logits=True).aux_loss
    assert_same(actor, stock, output.aux_loss, want)


def a_ring_within_a_larger_world():
    """The last rank is a ring of one, with a batch of its own."""
    last = dist.get_world_size() - 1
    groups = [dist.new_group(list(range(last))), dist.new_group([last])]
    actor, stock = ring_actor()
    if dist.get_rank() == last:
        assert_matches(actor, stock, tuple(t[:2] for t in ragged_batch()), ring_attn_group=groups[1])
    else:
        got = scores(actor, *ragged_batch(), ring_attn_group=groups[0])
        torch.testing.assert_close(got.double(), one_at_a_time(stock, *ragged_batch(), 0.7), atol=1e-4, rtol=0)


def live_bytes():
    gc.collect()
    tensors = [t for t in gc.get_objects() if type(t) in (torch.Tensor, torch.nn.Parameter)]
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


def saved_activations_fall_with_the_ring():
    actor, _ = ring_actor(num_key_value_heads=4, head_dim=62)  # so that kept keys, or their padded copy, dominate
    sequences, held = torch.randint(VOCABULARY, (1, 480)), []
    for group in None, dist.group.WORLD:
        actor(sequences, return_logprobs=True, ring_attn_group=group)
        before = live_bytes()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach(), lambda t: t):  # makes them visible to gc
            result = actor(sequences, return_logprobs=True, ring_attn_group=group)
        held.append(live_bytes() - before)
        del result
    assert held[1] < 1.25 * held[0] / dist.get_world_size(), held


def keys_are_fetched_one_step_ahead():
    events, start_gather = [], Ring.start_gather

    def noted(ring, local):
        pending = start_gather(ring, local)
        if local.ndim != 2:  # the scores
            return pending
        events.append(f"start {local.shape[1]}")
        return lambda: events.append("wait") or pending()

    actor, _ = ring_actor(layers=1, num_key_value_heads=4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Ring, "start_gather", noted)
        patch.setattr(context_parallel, "_CHUNK_BYTES", 1)
        scores(actor, *ragged_batch(), ring_attn_group=dist.group.WORLD).sum().backward()
    # One head's key and value are 16 numbers.
    assert events == 2 * ["start 16", *3 * ["start 16", "wait"], "wait"]


def every_rank_raises(fault, message):
    actor, _ = ring_actor()
    sequences, mask = ragged_batch()
    odd, options = dist.get_rank() == 1, {}
    if fault == "no packing" or (odd and fault == "no packing on one"):
        actor = Actor(tiny_model())
    elif odd and fault == "token":
        sequences[3, 5] = 2
    elif odd and fault == "shape":
        sequences, mask = sequences[:2], mask[:2]
    elif odd and fault == "bad id":
        sequences[3, 5] = VOCABULARY
    elif odd and fault == "flag":
        options["return_logits"] = True
    with pytest.raises(ValueError, match=message):
        scores(actor, sequences, mask, ring_attn_group=dist.group.WORLD, **options)
    matches()  # the group is still in step


def other_results_than_log_probs():
    check_values(MODES["shared"], ring=dist.group.WORLD, average=averaged)


def compiled_layers_serve_every_batch():
    actor, stock = ring_actor(share=True, layers=1)
    counter = compile_layers(actor.model, "aot_eager")
    for number, batch in enumerate(varied_batches()):
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            got = scores(actor, *batch, ring_attn_group=dist.group.WORLD)
        assert_same(actor, stock, got, one_at_a_time(stock, *batch, 0.7))
    assert max(attention_calls(counter)) == 1


def any_exception_reaches_every_rank():
    raises = pytest.raises(KeyError if dist.get_rank() == 1 else RankError, match="lost key")
    with raises as failure, together(dist.group.WORLD, "outer"), together(dist.group.WORLD, "inner"):
        if dist.get_rank() == 1:
            raise KeyError("lost key" + "é" * 5000)
    assert dist.get_rank() == 1 or str(failure.value).startswith("inner failed on another rank. Rank 1")
    with together(dist.group.WORLD, "next") as exchange:  # the group is still in step
        exchange.mine = dist.get_rank(), 1 << 60
    assert exchange.everyone == [[rank, 1 << 60] for rank in range(dist.get_world_size())]


def micro_batch_counts_agree():
    sequences = torch.randint(VOCABULARY, (8, 10))
    mask = (torch.arange(10) < (10 if dist.get_rank() == 0 else 2)).expand(8, 10)
    parts = split_batch(sequences, mask, max_tokens=20, group=dist.group.WORLD)
    assert len(parts) == 4
    assert sorted(row for part in parts for row in part) == list(range(8))
    with pytest.raises(ValueError, match="only 2 rows"):
        rows = 2 if dist.get_rank() else 8
        split_batch(sequences[:rows], mask[:rows], max_tokens=20, group=dist.group.WORLD)
    with pytest.raises(ValueError, match=r"max_tokens=5|Another rank"):
        split_batch(sequences, mask, max_tokens=5, group=dist.group.WORLD)


LONGROPE = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "original_max_position_embeddings": 32, "factor": 2.0}
CASES = {
    **{
        f"{name}{', shared' * share}": partial(case, share=share)
        for share in (False, True)
        for name, case in {
            "mixed batch": matches,
            "one sample": partial(matches, batch=tuple(t[3:4] for t in ragged_batch())),
            "three kv heads": partial(matches, num_attention_heads=6, num_key_value_heads=3, hidden_size=48),
            "window and softcap": partial(matches, "gemma2", attn_logit_softcapping=0.2),
            "sinks": partial(matches, "gpt_oss"),
            "learned positions": partial(matches, "gpt2"),
            "checkpointed": partial(matches, reentrant=False),
            "reentrant": partial(matches, reentrant=True),
            "logits": logits,
            "aux_loss": aux_loss,
        }.items()
    },
    "dynamic rope": partial(rope_takes_the_global_position, {"rope_type": "dynamic", "factor": 4.0}),
    "longrope": partial(rope_takes_the_global_position, {"rope_type": "longrope", **LONGROPE}),
    "fewer tokens than ranks": partial(matches, batch=(torch.tensor([[5, 6, 7]]), torch.tensor([[1, 0, 1]]))),
    **{
        case.__name__: case
        for case in (
            lora,
            ranks_with_different_adapters_raise,
            two_forwards_before_one_backward,
            one_action,
            only_padding,
            a_ring_within_a_larger_world,
            saved_activations_fall_with_the_ring,
            keys_are_fetched_one_step_ahead,
            other_results_than_log_probs,
            ids_a_teacher_and_routes,
            any_exception_reaches_every_rank,
            micro_batch_counts_agree,
        )
    },
    **{
        f"raises on {fault}": partial(every_rank_raises, fault, message)
        for fault, message in {
            "no packing": "packing_samples=True",
            "no packing on one": "packing_samples=True|Rank 1",
            "token": r"Ranks \[1\].*another batch",
            "shape": r"Ranks \[1\].*another batch",
            "flag": r"Ranks \[1\].*other options",
            "bad id": "token id 131|Rank 1",
        }.items()
    },
}
HYBRID_CASES = {  # two ranks divide the heads, and three mostly do not
    "delta rule": partial(hybrid, "qwen3_5_text"),
    "delta rule, unshared, six heads": partial(hybrid, "qwen3_next", False, linear_num_value_heads=6),
    "delta rule, fewer tokens than ranks": partial(
        hybrid, "olmo_hybrid", batch=(torch.tensor([[5, 6, 7]]), torch.tensor([[1, 1, 1]]))
    ),
    "mamba-2": partial(hybrid, "bamba", repeated=8, mamba_n_groups=1),
    **({"indexed attention": partial(hybrid, "qwen4_text")} if "qwen4_text" in CONFIG_MAPPING else {}),
    "chunked attention": partial(hybrid, "llama4_text"),
}
ON_MORE_RANKS_IN_CI = [
    "mixed batch",
    "mixed batch, shared",
    "three kv heads, shared",
    "window and softcap, shared",
    "fewer tokens than ranks",
    "a_ring_within_a_larger_world",
    "delta rule",
    "mamba-2",
]


def on_rings(cases, sizes):
    params = []
    for ranks in sizes:
        for case in cases:
            slow = [pytest.mark.slow] if ranks > 2 and case not in ON_MORE_RANKS_IN_CI else []
            params.append(pytest.param(ranks, case, marks=[pytest.mark.xdist_group(f"ring-{ranks}"), *slow]))
    return params


@pytest.fixture(scope="session")
def reports(request):
    """A function that runs all selected cases of one ring size, once."""
    tests = [item.callspec.params for item in request.session.items if item.function in (test_ring, test_hybrids)]

    @cache
    def run(ranks):
        names = [test["case"] for test in tests if test["ranks"] == ranks]
        return run_cases({name: (CASES | HYBRID_CASES)[name] for name in names}, ranks, **ON_THE_CPU)

    return run


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_compiled_layers(ranks):
    failure = run_cases({"compiled": compiled_layers_serve_every_batch}, ranks, **ON_THE_CPU)["compiled"]
    assert failure is None, failure


@pytest.mark.parametrize(("ranks", "case"), on_rings(CASES, (2, 3, 4)))
def test_ring(ranks, case, reports):
    assert reports(ranks)[case] is None, reports(ranks)[case]


@pytest.mark.parametrize(("ranks", "case"), on_rings(HYBRID_CASES, (2, 3)))
def test_hybrids(ranks, case, reports):
    assert reports(ranks)[case] is None, reports(ranks)[case]
