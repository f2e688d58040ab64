"""Users' hooks on the model and on its head, whenever they are added."""

from contextlib import nullcontext

import pytest
import torch
from peft import LoraConfig, get_peft_model

from openrlhf_actor import Actor

from ..oracle import assert_matches, counting_fused_calls, one_at_a_time, ragged_batch, scores
from ..tiny import VOCABULARY, twin_models

LATE = pytest.mark.parametrize("late", [False, True], ids=["before the first forward", "after it"])
EDITS = {
    "new tensor": lambda logits: logits * 2,
    "in place": lambda logits: logits.mul_(2),
    "a slice": lambda logits: logits[..., 100:].fill_(-9.0)._base,
    "by shape": lambda logits: logits + torch.linspace(0, 1, VOCABULARY).to(logits) * (logits.shape[-1] > 130),
    "through data": lambda logits: (logits.data[..., 130:].sub_(3), logits)[1],
}


def hook_onto(model, where, edit):
    if where == "head":
        return model.lm_head.register_forward_hook(lambda module, args, out: edit(out.clone()))

    def hook(module, args, out):
        out["logits"] = edit(out["logits"])

    return model.register_forward_hook(hook, prepend=where == "model, prepended")


@LATE
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("where", ["head", "model", "model, prepended"])
def test_a_hook_that_edits_logits_counts_until_it_is_removed(where, edit, late, device):
    ours, stock = twin_models("llama", device)
    actor = Actor(ours, packing_samples=True)
    if late:
        scores(actor, *ragged_batch(device))
    with hook_onto(ours, where, EDITS[edit]), hook_onto(stock, where, EDITS[edit]):
        assert_matches(actor, stock)
        assert_matches(actor, stock)
    with counting_fused_calls() as operator:
        assert_matches(actor, stock)
    assert operator.call_count == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("compiled", [False, True], ids=["on the model", "on its wrapper"])
def test_a_hook_that_starts_editing_later_is_noticed(mode, compiled):
    ours, stock = twin_models()
    actor, factor = Actor(ours), []
    actor.model = torch.compile(ours, backend="eager") if compiled else ours
    for model in actor.model, stock:
        hook_onto(model, "model", lambda logits: logits.mul_(factor[0]) if factor else logits)
    with mode(), torch.compiler.set_stance("force_eager"):
        scores(actor, *ragged_batch())
        factor.append(3)
        got, want = scores(actor, *ragged_batch()), one_at_a_time(stock, *ragged_batch())
    torch.testing.assert_close(got.double(), want, atol=1e-4, rtol=0)


@LATE
@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_a_hook_on_the_model_that_only_watches_keeps_the_head_fused(mode, late):
    ours, stock = twin_models()
    actor, calls = Actor(ours), []
    if late:
        scores(actor, *ragged_batch())
    ours.register_forward_hook(lambda *_: calls.append(1))
    scores(actor, *ragged_batch())
    calls.clear()
    with mode(), counting_fused_calls() as operator:
        got = scores(actor, *ragged_batch())
    assert (operator.call_count, len(calls)) == (1, 1)
    torch.testing.assert_close(got.double(), one_at_a_time(stock, *ragged_batch()), atol=1e-4, rtol=0)


@LATE
@pytest.mark.parametrize(
    "use", [lambda logits: logits, lambda logits: logits[:, :, -200:].detach()], ids=["keep", "read"]
)
def test_a_hook_on_the_model_that_reads_logits_gets_real_ones(use, late):
    ours, stock = twin_models()
    actor, seen, ids = Actor(ours), [], ragged_batch()[0][3:4]
    if late:
        scores(actor, ids, None)
    ours.register_forward_hook(lambda module, args, kwargs, out: seen.append(use(out.logits)), with_kwargs=True)
    assert_matches(actor, stock, (ids, torch.ones_like(ids)))
    torch.testing.assert_close(seen[-1], stock(ids).logits)


@pytest.mark.parametrize("change", ["forward", "softcap", "scale"])
def test_other_late_changes_to_the_logits_count(change):
    ours, stock = twin_models("cohere" if change == "scale" else "gemma2")
    actor = Actor(ours)
    scores(actor, *ragged_batch())
    for model in ours, stock:
        if change == "forward":
            model.forward = lambda plain=model.forward, **inputs: type(out := plain(**inputs))(logits=out.logits.sin())
        elif change == "softcap":
            model.config.final_logit_softcapping = 0.5
        else:
            model.logit_scale = 0.7
    assert_matches(actor, stock)


@LATE
def test_hooks_on_the_head_see_real_logits_and_their_gradient(late):
    actor, widths = Actor(twin_models()[0]), []
    if late:
        scores(actor, *ragged_batch())
    for register in actor.model.lm_head.register_forward_hook, actor.model.lm_head.register_full_backward_hook:
        with register(lambda module, given, out: widths.append(out[0].shape[-1])):
            scores(actor, *ragged_batch()).sum().backward()
        assert widths.pop() == VOCABULARY


@LATE
def test_a_hook_between_the_head_and_the_model_counts(late):
    models = [get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")).eval() for model in twin_models()]
    models[1].load_state_dict(models[0].state_dict())
    actor = Actor(models[0])
    if late:
        scores(actor, *ragged_batch())
    double = EDITS["new tensor"]
    with hook_onto(models[0].base_model, "model", double), hook_onto(models[1].base_model, "model", double):
        assert_matches(actor, models[1])
    assert_matches(actor, models[1])


def test_a_global_hook_counts():
    ours, stock = twin_models()
    actor = Actor(ours)
    scores(actor, *ragged_batch())

    def double(module, args, out):
        return out * 2 if module in (ours.lm_head, stock.lm_head) else None

    with torch.nn.modules.module.register_module_forward_hook(double):
        assert_matches(actor, stock)


def test_a_hook_that_removes_itself_counts_once():
    ours, stock = twin_models()
    actor, ids = Actor(ours), ragged_batch()[0][3:4]
    scores(actor, ids, None)

    def double_once(model):
        handle = hook_onto(model, "model", lambda logits: (handle.remove(), logits * 2)[1])

    double_once(ours), double_once(stock)
    for _ in range(2):
        assert_matches(actor, stock, (ids, torch.ones_like(ids)))
    assert len(ours._forward_hooks) == 1


@LATE
def test_a_hook_that_calls_the_head_counts_or_raises(late):
    ours, stock = twin_models()
    actor = Actor(ours)
    if late:
        scores(actor, *ragged_batch())
    for model in ours, stock:
        model.model.layers[0].register_forward_hook(
            lambda module, args, out, head=model.lm_head: out + head(out).tanh().sum(-1, keepdim=True) / 99
        )
    if late:
        with pytest.raises(RuntimeError, match=r"called twice.*return_logits=True"):
            scores(actor, *ragged_batch())
    assert_matches(actor, stock, return_logits=late)
