"""The head inside models whose output layer is not a plain one."""

import copy
import gc
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode

from openrlhf_actor import Actor

from ..oracle import (
    assert_matches,
    counting_fused_calls,
    gradient_error,
    gradients,
    one_at_a_time,
    ragged_batch,
    scores,
)
from ..tiny import tiny_model, twin_models

PACKING = pytest.mark.parametrize("packing", [False, True])


class Largest(TorchDispatchMode):
    """The largest tensor that any operator returns."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        self.elements = max(
            [self.elements, *(t.numel() for t in torch.utils._pytree.tree_leaves(out) if torch.is_tensor(t))]
        )
        return out


@PACKING
def test_only_action_rows_reach_the_head_and_no_logits_leave_it(packing):
    actor = Actor(tiny_model(vocab_size=5000), packing_samples=packing, share_prefixes=False, max_saved_bytes=0)
    sequences, actions = torch.randint(5000, (4, 100)), torch.ones(4, 60)
    actor(sequences, actions)
    with counting_fused_calls() as operator, Largest() as largest:
        actor(sequences, actions).sum().backward()
    assert [call.args[0].shape for call in operator.call_args_list] == [(240, 32)]
    assert largest.elements < 240 * 5000 / 4


@PACKING
@pytest.mark.parametrize(
    "adapter",
    [{"target_modules": ["q_proj", "lm_head"]}, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}],
    ids=["lora", "modules_to_save"],
)
def test_an_adapter_on_the_head_counts(packing, adapter, device):
    models = []
    for model in twin_models("granite", device, logits_scaling=3.0):
        torch.manual_seed(0)
        models.append(get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **adapter)))
        for parameter in models[-1].parameters():
            if parameter.requires_grad:
                torch.nn.init.normal_(parameter, std=0.3)
    assert_matches(Actor(models[0], packing_samples=packing), models[1])


@PACKING
def test_a_quantized_head(packing):
    layers = pytest.importorskip("bitsandbytes.nn")
    ours, stock = twin_models()
    for model in ours, stock:
        quantized = layers.Linear4bit(32, model.lm_head.out_features, bias=False, compute_dtype=torch.float32)
        quantized.load_state_dict(model.lm_head.state_dict())
        quantized.support_avx512bf16_for_cpu = False
        model.lm_head = quantized.to("cpu")
    assert ours.lm_head.weight.dtype == torch.uint8
    assert_matches(Actor(ours, packing_samples=packing), stock)


@PACKING
def test_an_offloaded_head(packing):
    from accelerate import cpu_offload

    ours, stock = twin_models()
    cpu_offload(ours.lm_head, torch.device("cpu"))
    assert ours.lm_head.weight.is_meta
    with torch.no_grad():
        got = scores(Actor(ours, packing_samples=packing), *ragged_batch())
    torch.testing.assert_close(got.double(), one_at_a_time(stock, *ragged_batch()), atol=1e-4, rtol=0)


@PACKING
@pytest.mark.parametrize(
    "change",
    [
        lambda z: z + torch.linspace(-2, 2, z.shape[-1]),
        lambda z: z.clamp(max=0.5),
        lambda z: z * (torch.arange(z.shape[-1]) != 100),
        lambda z: torch.cat([z, z[..., :3]], -1),
        lambda z: z.bfloat16().float() * 0 + z * z.abs(),
    ],
    ids=["offsets", "clamp", "one-token", "wider", "square"],
)
@pytest.mark.parametrize("where", ["after the head", "in a hook on it"])
def test_unknown_code_gets_real_logits(packing, change, where):
    ours, stock = twin_models()
    for model in ours, stock:
        if where == "after the head":
            model.register_forward_hook(lambda module, args, out: type(out)(logits=change(out.logits)))
        else:
            model.lm_head.register_forward_hook(lambda module, args, out: change(out))
    assert_matches(Actor(ours, packing_samples=packing), stock)


def test_a_replaced_model_is_probed_again():
    actor = Actor(tiny_model())
    scores(actor, *ragged_batch())
    actor.model, stock = twin_models("cohere", logit_scale=0.3)
    got, want = scores(actor, *ragged_batch()), one_at_a_time(stock, *ragged_batch())
    assert gradient_error(gradients(actor.model, got), gradients(stock, want)) < 1e-4


class Banning(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, **inputs):
        output = self.inner(**inputs)
        output.logits[..., 125:] -= 9
        output["logits"] = output.logits / 2
        return output


@PACKING
def test_a_users_wrapper_that_edits_logits_counts(packing):
    ours, stock = twin_models()
    actor = Actor(ours, packing_samples=packing)
    scores(actor, *ragged_batch())
    actor.model = Banning(ours)
    assert_matches(actor, Banning(stock))


def test_a_resized_vocabulary_is_noticed():
    ours, stock = twin_models()
    actor = Actor(ours, packing_samples=True)
    scores(actor, *ragged_batch())
    for model in ours, stock:
        model.resize_token_embeddings(200, mean_resizing=False)
    stock.load_state_dict(ours.state_dict())
    assert_matches(actor, stock, ragged_batch(vocabulary=200))


def test_a_forward_changes_no_module():
    actor = Actor(tiny_model(), packing_samples=True)

    def state():
        return [(vars(m).get("forward"), [*m._forward_hooks], [*m._forward_pre_hooks]) for m in actor.modules()]

    during = []
    actor.model.model.norm.register_forward_hook(lambda *_: during.append(state()))
    loaded = state()
    scores(actor, *ragged_batch())
    before = state()
    scores(actor, *ragged_batch())
    assert loaded == before == during[-1] == state()


def test_without_a_request_the_head_is_the_plain_layer():
    ours, stock = twin_models("phi", attention="eager")
    sequences, mask = ragged_batch()
    scores(Actor(ours), sequences, mask)
    hidden = torch.randn(3, 32)
    assert torch.equal(ours.lm_head(hidden), stock.lm_head(hidden))
    torch.testing.assert_close(ours(sequences).logits, stock(sequences).logits)
    twin = copy.deepcopy(ours.lm_head)
    torch.nn.init.zeros_(ours.lm_head.weight)
    assert torch.equal(twin(hidden), stock.lm_head(hidden))


def test_a_forward_that_fails_leaves_no_request_behind():
    ours, stock = twin_models()
    actor, (sequences, mask) = Actor(ours, packing_samples=True), ragged_batch()
    scores(actor, sequences, mask)
    with ours.model.norm.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        scores(actor, sequences, mask)
    torch.testing.assert_close(ours(sequences).logits, stock(sequences).logits)
    assert_matches(actor, stock)


def test_the_head_s_weight_is_freed_with_the_model():
    actor = Actor(tiny_model())
    weight = weakref.ref(actor.model.lm_head.weight)
    gc.collect()
    gc.disable()
    try:
        del actor
        assert weight() is None
    finally:
        gc.enable()


def test_an_output_layer_that_is_replaced_later_gets_a_head():
    ours, stock = twin_models()
    actor = Actor(ours)
    scores(actor, *ragged_batch())
    stock.lm_head = torch.nn.Linear(32, 131)
    ours.lm_head = copy.deepcopy(stock.lm_head)
    with counting_fused_calls() as operator:
        assert_matches(actor, stock)
    assert (operator.call_count, len(ours._forward_hooks)) == (1, 1)
