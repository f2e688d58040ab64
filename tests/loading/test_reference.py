"""`reference(adapter=...)`, against plain peft with the adapter as it was saved."""

import copy
import pickle
import warnings

import pytest
import torch
from peft import LoraConfig, get_peft_model

from openrlhf_actor import Actor
from openrlhf_actor.layers.lora import adapter_state

from ..oracle import gradient_error, gradients, one_at_a_time, ragged_batch, scores
from ..tiny import tiny_model
from .helpers import assert_same_scores, saved, stir_adapter, stock

KINDS = {
    "modules_to_save": ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "norm"]}),
    "dora": ("llama", {"target_modules": ["v_proj"], "use_dora": True}),
    "embeddings": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "tokens": ("llama", {"target_modules": ["q_proj"], "trainable_token_indices": list(range(3, 60))}),
    "experts": ("qwen3_moe", {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
    "pissa": ("llama", {"target_modules": ["v_proj"], "init_lora_weights": "pissa"}),
}


def finetuned(kind):
    family, settings = KINDS[kind]
    return stir_adapter(get_peft_model(tiny_model(family), LoraConfig(r=4, **settings))).eval()


def move(model):
    """Stands for training."""
    generator = torch.Generator().manual_seed(3)
    with torch.no_grad():
        for parameter in filter(lambda p: p.requires_grad, model.parameters()):
            parameter.add_(torch.randn(parameter.shape, generator=generator), alpha=0.1)
    return model


@pytest.fixture
def folder(tmp_path):
    config = LoraConfig(r=4, lora_dropout=0.5, **KINDS["modules_to_save"][1])
    stir_adapter(get_peft_model(stock(saved(tmp_path / "base")), config)).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.parametrize("kind", KINDS)
def test_initial_is_the_first_adapter_and_disturbs_nothing(kind):
    actor, first, trained = Actor(finetuned(kind), packing_samples=True), finetuned(kind), move(finetuned(kind))
    move(actor.model)
    state, prompt = copy.deepcopy(trained.state_dict()), ragged_batch()[0][3:4]
    pending = scores(actor, *ragged_batch())
    with actor.reference(adapter="initial"):
        assert_same_scores(actor, first)
        got = actor.generate(prompt, max_new_tokens=4, do_sample=False, eos_token_id=[]).sequences
        torch.testing.assert_close(actor.model.state_dict(), state, atol=0, rtol=0)
    assert torch.equal(first(input_ids=got).logits[0, -5:-1].argmax(-1), got[0, -4:])
    want = gradients(trained, one_at_a_time(trained, *ragged_batch()))
    assert gradient_error(gradients(actor.model, pending), want) < 1e-4
    assert_same_scores(actor, trained)


def test_blocks_nest_and_have_states_of_their_own(folder):
    actor, base = Actor(folder, bf16=False).train(), folder.with_name("base")
    move(actor.model)
    states = [adapter_state(actor.model)]
    with actor.reference(adapter="initial"):
        assert not actor.training
        with actor.reference(adapter="off"):
            assert_same_scores(actor, stock(base))
            states.append(adapter_state(actor.model))
            with actor.reference(adapter="initial"):
                assert_same_scores(actor, stock(base, folder))
        assert_same_scores(actor, stock(base, folder))
        states.append(adapter_state(actor.model))
    assert len(set(map(repr, states))) == 3
    assert adapter_state(actor.model) == states[0]
    assert all(module.training for module in actor.modules())


def test_initial_follows_casts_copies_and_compilation(folder):
    actor = Actor(folder, bf16=False).bfloat16()
    want = scores(actor, *ragged_batch())
    move(actor.model)
    compiled = copy.deepcopy(actor)
    compiled.model.get_decoder().layers[0].self_attn.q_proj.compile(backend="eager")
    for other in pickle.loads(pickle.dumps(actor)), compiled:
        with torch.no_grad():
            assert not torch.equal(scores(other.eval(), *ragged_batch()), want)
        with other.reference(adapter="initial"):
            assert torch.equal(scores(other, *ragged_batch()), want)


def test_a_new_adapter_starts_as_the_base_model():
    actor = Actor(tiny_model(), lora_rank=4)
    move(actor.model)
    with actor.reference(adapter="initial"):
        assert_same_scores(actor, tiny_model())


def test_initial_ignores_a_later_adapter():
    actor = Actor(finetuned("dora"))
    actor.model.add_adapter("later", LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False))
    actor.model.set_adapter("later")
    with actor.reference(adapter="initial"):
        assert_same_scores(actor, finetuned("dora"))
    actor.model.delete_adapter("default")
    with pytest.raises(ValueError, match="has been deleted"), actor.reference(adapter="initial"):
        pass


def test_initial_is_refused_for_another_model():
    actor = Actor(finetuned("dora"))
    actor.model = get_peft_model(actor.model.merge_and_unload(), LoraConfig())
    with (
        pytest.raises(ValueError, match=r"did not have this adapter.*second Actor"),
        actor.reference(adapter="initial"),
    ):
        pass


def test_no_weights_leave_inside_initial(folder, tmp_path):
    actor, out = Actor(folder, bf16=False), tmp_path / "out"
    move(actor.model)
    with actor.reference(adapter="initial"):
        for call in (
            actor.inference_weights,
            lambda: actor.save_pretrained(out),
            lambda: actor.save_pretrained(out, True),
        ):
            with pytest.raises(RuntimeError, match="outside reference"):
                call()
    assert not out.exists()
    actor.save_pretrained(out)
    assert_same_scores(actor, stock(folder.with_name("base"), out))


def test_only_a_loaded_adapter_warns_and_only_once(folder):
    def count(actor, **choice):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                with actor.reference(**choice):
                    pass
        assert all('adapter="initial"' in str(one.message) and one.filename == __file__ for one in caught)
        return len(caught)

    actor = Actor(folder)
    assert count(actor, adapter="off") == count(actor, adapter="initial") == count(Actor(actor.model)) == 0
    assert count(actor) == count(Actor(folder, lora_rank=4, lora_alpha=8, lora_dropout=0.5)) == 1
    assert count(Actor(folder.with_name("base"), lora_rank=4)) == 0


@pytest.mark.parametrize(("value", "error"), [("default", ValueError), ("", ValueError), (False, TypeError)])
def test_a_bad_choice(value, error):
    with pytest.raises(error, match=r'pass "off".*or "initial"'):
        Actor(tiny_model(), lora_rank=4).reference(adapter=value)


def built_with_an_adapter():
    return stir_adapter(get_peft_model(tiny_model(), LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))).eval()


def test_hooks_on_the_adapter_apply_to_the_initial_one():
    model = built_with_an_adapter()
    for name, module in model.named_modules():
        if name.endswith("lora_B.default"):
            module.register_forward_hook(lambda module, args, out: out * 5)
    actor = Actor(model)
    with actor.reference(adapter="initial"):
        got = scores(actor, *ragged_batch())
    torch.testing.assert_close(got.double(), one_at_a_time(model, *ragged_batch()), atol=1e-4, rtol=0)


def test_another_adapter_under_the_first_one_s_name_is_noticed():
    actor = Actor(built_with_an_adapter())
    actor.model.delete_adapter("default")
    actor.model.add_adapter("default", LoraConfig(r=4, target_modules=["q_proj", "v_proj"], use_dora=True))
    with pytest.raises(ValueError, match="has been deleted"), actor.reference(adapter="initial"):
        pass
