"""What the probe refuses, and that it changes nothing."""

from contextlib import nullcontext

import pytest
import torch

from openrlhf_actor import Actor
from openrlhf_actor.layers.metadata import CannotPack
from openrlhf_actor.probe import probe

from ..oracle import ragged_batch, scores
from ..tiny import tiny_model


def mix_in_the_mlp(model):
    model.model.layers[1].mlp.register_forward_hook(
        lambda module, args, out: out + 0.1 * out.roll(1, 1) * (torch.arange(out.shape[1]) > 0)[:, None]
    )


def ignore_position_ids(model):
    def count(module, args, kwargs):
        return args[:1], {"position_ids": torch.arange(args[0].shape[1])[None]}

    model.model.rotary_emb.register_forward_pre_hook(count, with_kwargs=True)


def drop_the_mask(model):
    hook = lambda module, args, kwargs: (args, {**kwargs, "attention_mask": None})  # noqa: E731
    model.model.layers[1].self_attn.register_forward_pre_hook(hook, with_kwargs=True)


def pass_an_unknown_argument(model):
    hook = lambda module, args, kwargs: (args, {**kwargs, "block_indices": 1})  # noqa: E731
    model.model.layers[1].self_attn.register_forward_pre_hook(hook, with_kwargs=True)


@pytest.mark.parametrize("fault", [mix_in_the_mlp, ignore_position_ids, drop_the_mask, pass_an_unknown_argument])
def test_faults_that_no_config_shows_are_refused(fault):
    model = tiny_model()
    fault(model)
    with pytest.raises(ValueError, match=r"LlamaForCausalLM.*packing_samples=False"):
        scores(Actor(model, packing_samples=True), *ragged_batch())


def test_a_model_that_sees_the_future_is_refused():
    with pytest.raises(ValueError, match=r"BertLMHeadModel.*later"):
        scores(Actor(tiny_model("bert", is_decoder=False)), *ragged_batch())


def test_a_float64_model_is_named():
    with pytest.raises(TypeError, match=r"LlamaForCausalLM.*float64"):
        scores(Actor(tiny_model().double()), *ragged_batch())


@pytest.mark.parametrize("case", ["stock", "packed", "refused"])
def test_the_probe_leaves_the_model_as_it_was(case):
    model = tiny_model(attention_dropout=0.5).train()
    if case != "stock":
        Actor(model, packing_samples=True)
    if case == "refused":
        mix_in_the_mlp(model)

    def state():
        modules = [
            (m.training, vars(m).get("forward"), [*m._forward_hooks, *m._forward_pre_hooks]) for m in model.modules()
        ]
        return modules, dict(vars(model.config)), torch.get_rng_state().tolist()

    before = state()
    with pytest.raises(CannotPack) if case == "refused" else nullcontext():
        probe(model, torch.device("cpu"), packing=case != "stock")
    assert state() == before
