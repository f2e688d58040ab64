"""Checkpointing applies whenever gradients are recorded, and recomputes what the forward computed."""

import copy
import gc
import pickle
import weakref
from contextlib import nullcontext

import pytest
import torch
from peft import LoraConfig, get_peft_model
from peft.helpers import rescale_adapter_scale
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper

from openrlhf_actor import Actor
from openrlhf_actor.hf.structure import decoder_layers
from openrlhf_actor.layers import checkpointing

from ..loading.helpers import saved, stir_adapter, with_same_adapter
from ..oracle import assert_matches, gradient_error, gradients, one_at_a_time, ragged_batch, scores
from ..tiny import tiny_model

BOTH_KINDS = pytest.mark.parametrize("reentrant", [False, True])


def recomputed(actor):
    """The number of layers that run again in one backward."""
    values, calls = scores(actor, *ragged_batch()), []
    hooks = [
        layer.self_attn.register_forward_pre_hook(lambda *_: calls.append(1)) for layer in decoder_layers(actor.model)
    ]
    values.sum().backward()
    for hook in hooks:
        hook.remove()
    return len(calls)


@BOTH_KINDS
@pytest.mark.parametrize(("family", "dropout"), [("llama", "attention_dropout"), ("opt", "dropout")])
def test_a_loaded_actor_recomputes_without_dropout(family, dropout, reentrant, tmp_path):
    """OPT's layers apply dropout themselves."""
    actor = Actor(saved(tmp_path, family, **{dropout: 0.5}), bf16=False, packing_samples=True)
    actor.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert not any(module.training for module in actor.modules())
    assert recomputed(actor) == 2
    assert_matches(actor, tiny_model(family))
    assert recomputed(actor.train()) == 2
    assert not torch.equal(scores(actor, *ragged_batch()), scores(actor, *ragged_batch()))


@pytest.mark.parametrize("training", [False, True])
def test_is_active_says_what_happens(training):
    actor = Actor(tiny_model().train(training))
    assert actor.training == training
    for keep_layers in 0, 1, 2:
        actor.gradient_checkpointing_enable(keep_layers=keep_layers)
        assert recomputed(actor) == recomputed(copy.deepcopy(actor)) == 2 - keep_layers
        assert checkpointing.is_active(actor.model) == (keep_layers < 2)
    actor.gradient_checkpointing_enable()
    with torch.no_grad():
        assert not checkpointing.is_active(actor.model)
    actor.gradient_checkpointing_disable()
    assert not recomputed(actor)
    assert not checkpointing.is_active(actor.model)


def test_a_built_model_brings_its_checkpointing():
    model = tiny_model()
    model._set_gradient_checkpointing(True, lambda *a: torch.utils.checkpoint.checkpoint(*a, use_reentrant=False))
    assert recomputed(Actor(model)) == 2


@BOTH_KINDS
def test_a_model_that_writes_to_its_frozen_embeddings(reentrant):
    actor = Actor(tiny_model("git"), lora_rank=4, target_modules="all-linear")
    stir_adapter(actor.model)
    actor.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_matches(pickle.loads(pickle.dumps(actor)), with_same_adapter(tiny_model("git"), actor))


def test_calls_with_a_cache_are_left_alone():
    actor, stock, ids = Actor(tiny_model()), tiny_model(), ragged_batch()[0][3:4]
    actor.gradient_checkpointing_enable()
    got = actor.generate(ids, max_new_tokens=4, do_sample=False, eos_token_id=[]).sequences
    assert torch.equal(got, Actor(stock).generate(ids, max_new_tokens=4, do_sample=False, eos_token_id=[]).sequences)
    got, want = (gradients(model, model(ids, use_cache=True).logits) for model in (actor.model, stock))
    assert gradient_error(got, want) < 1e-4


def test_the_layers_are_freed_with_the_model():
    actor = Actor(tiny_model())
    actor.gradient_checkpointing_enable()
    layer = weakref.ref(decoder_layers(actor.model)[0])
    gc.disable()
    try:
        del actor
        assert layer() is None
    finally:
        gc.enable()


def with_adapter(**settings):
    model = get_peft_model(tiny_model(**settings), LoraConfig(target_modules=["q_proj", "down_proj"]))
    actor = Actor(model.eval())
    stir_adapter(actor.model)
    return actor


def assert_backward_matches(actor, context):
    """`context` gives a block, which is entered between the forward and the backward."""
    stock = with_same_adapter(tiny_model(), actor)
    values = scores(actor, *ragged_batch())
    with context(), torch.enable_grad():
        got = gradients(actor.model, values)
    assert gradient_error(got, gradients(stock, one_at_a_time(stock, *ragged_batch()))) < 1e-4


@BOTH_KINDS
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("adapter", ["off", "initial"])
def test_backward_inside_reference(adapter, training, reentrant):
    actor = with_adapter().train(training)
    actor.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_backward_matches(actor, lambda: actor.reference(adapter=adapter))


@BOTH_KINDS
def test_a_change_of_mode_before_backward(reentrant):
    actor = with_adapter(attention_dropout=0.5)
    actor.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_backward_matches(actor, lambda: nullcontext(actor.train()))
    assert all(module.training for module in actor.modules())


def test_a_trainers_own_checkpointing_is_refused_inside_reference():
    actor = with_adapter()
    actor.model.enable_input_require_grads()
    layers = actor.model.get_decoder().layers
    layers[1] = checkpoint_wrapper(layers[1], CheckpointImpl.REENTRANT)
    values = scores(actor, *ragged_batch()).sum()
    with pytest.raises(RuntimeError, match="call it after the block"), actor.reference():
        values.backward()
    actor.zero_grad()
    scores(actor, *ragged_batch()).sum().backward()
    assert all(p.grad.any() for p in actor.parameters() if p.requires_grad)


def test_recomputation_sees_the_adapter_s_scale_of_its_forward():
    results = []
    for checkpointed in False, True:
        torch.manual_seed(0)
        actor = Actor(tiny_model(), lora_rank=2)
        stir_adapter(actor.model)
        if checkpointed:
            actor.gradient_checkpointing_enable()
        with rescale_adapter_scale(actor.model, 3):
            values = scores(actor, *ragged_batch())
        results.append(gradients(actor.model, values))
    assert gradient_error(*results) < 1e-6
