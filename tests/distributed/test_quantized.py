"""QLoRA on two ranks, against the same weights dequantized. FSDP gathers a 4-bit weight as plain codes."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounter
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from openrlhf_actor import Actor
from openrlhf_actor.rollout import merged

from ..compiling import counting_graphs, tiles_of, without_code_generation
from ..loading.helpers import stir_adapter, stock, with_same_adapter
from ..loading.test_quantized import SIZES, dequantized
from ..oracle import gradient_error, logged, one_at_a_time, ragged_batch, scores, weighted_sum
from ..ranks import ON_THE_CPU, run_in_folders, selected
from ..slow import slow_for
from .engines import wrap
from .training import Recipe, shared_checkpoint


def qlora(folder, engine, **options):
    """Returns a wrapped Actor, in which some 4-bit layers have no adapter, and its fp32 oracle."""
    base, _ = shared_checkpoint(folder, Recipe(), **SIZES)
    storage = torch.bfloat16 if "fsdp1" in engine else torch.uint8  # FSDP 1 holds only floats
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
        bnb_4bit_quant_storage=storage,
    )
    model = AutoModelForCausalLM.from_pretrained(
        base, quantization_config=config, dtype=torch.bfloat16, device_map="cpu"
    )
    actor = Actor(model, lora_rank=4, target_modules=["q_proj", "up_proj"], packing_samples=True, **options)
    stir_adapter(actor.model, 0.03)
    oracle = with_same_adapter(dequantized(base, actor, "cpu"), actor)
    wrap(actor, engine, "cpu")
    return actor, oracle


def in_bf16(model):
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    return model


def trained_gradients(model, values):
    model.zero_grad()
    weighted_sum(values).backward()
    found = {name.removeprefix("module."): p.grad for name, p in model.named_parameters() if p.requires_grad}
    return {name: grad.full_tensor() if hasattr(grad, "full_tensor") else grad for name, grad in found.items()}


def check_gradients(engine, folder, ring=False, offload=False):
    """No further from the oracle than twice the oracle itself is in bf16. The second step gathers the weights anew."""
    actor, oracle = qlora(folder, engine, share_prefixes=True, compile_layers=not offload)
    actor.train().gradient_checkpointing_enable(offload=offload)
    batch, group = ragged_batch(), dist.group.WORLD if ring else None
    exact, usual = (trained_gradients(model, one_at_a_time(model, *batch)) for model in (oracle, in_bf16(oracle)))
    tiles = tiles_of(8 if offload else 1 << 20, SIZES["hidden_size"], torch.bfloat16)
    with without_code_generation("cpu"), tiles, logged() as log, counting_graphs() as graphs:
        for _ in range(2):
            got = trained_gradients(actor.model, scores(actor, *batch, ring_attn_group=group))
            assert gradient_error(got, exact) < 2 * gradient_error(usual, exact)
    assert graphs() <= 1
    assert (
        "Layers: MLPs run in tiles." if offload else "Layers: compiled, with one graph for each kind of layer."
    ) in log


def check_weights(engine, folder):
    actor, oracle = qlora(folder, engine)
    want = oracle.merge_and_unload().state_dict()
    for _ in range(2):  # before any forward, and after a step
        got = {name: tensor.float() for name, tensor in actor.inference_weights()}
        torch.testing.assert_close(got, want, rtol=2**-8, atol=1e-6)
        weighted_sum(scores(actor, *ragged_batch())).backward()
    actor.save_pretrained(folder / "merged", merge=True)
    actor.save_pretrained(folder / "adapter")
    torch.testing.assert_close(stock(folder / "merged").state_dict(), got, rtol=0, atol=0)
    reloaded = Actor(folder / "adapter", load_in_4bit=True, device_map="cpu")
    torch.testing.assert_close(dict(reloaded.inference_weights(dtype=torch.float32)), want, rtol=2**-8, atol=1e-6)


def check_sampling(engine, folder):
    actor, oracle = qlora(folder, engine, compile_layers=True)
    counter, prompts = CompileCounter(), torch.randint(3, 99, (4, 7))
    with (
        mock.patch("torch._TorchCompileInductorWrapper.__call__", lambda _, *args, **__: counter(*args)),
        mock.patch.object(merged, "_plain", wraps=merged._plain) as copied,
    ):
        for _ in range(2):  # only the first checks the model's cache, in a plain forward that would mend the weights
            rollout = actor.generate(prompts, max_new_tokens=12, eos_token_id=[])
    assert copied.call_count == 2 * 14  # every linear layer, in both calls
    batch = rollout.sequences, rollout.attention_mask
    exact, usual = (one_at_a_time(model, *batch)[0, :, -12:] for model in (oracle, in_bf16(oracle)))
    assert (rollout.log_probs - exact).norm() < 2 * (usual - exact).norm()


CASES = {
    "fsdp2, offload": partial(check_gradients, "fsdp2", offload=True),
    "fsdp2, weights": partial(check_weights, "fsdp2"),
}
MORE = {
    "fsdp2, compiled": partial(check_gradients, "fsdp2"),
    "ring, compiled": partial(check_gradients, "ddp", ring=True),
    "ring, offload": partial(check_gradients, "ddp", ring=True, offload=True),
    "fsdp1, weights": partial(check_weights, "fsdp1 flat"),
    "fsdp2, sampling": partial(check_sampling, "fsdp2"),
    "fsdp1, sampling": partial(check_sampling, "fsdp1 flat"),
}


@pytest.fixture(scope="module")
def reports(request, tmp_path_factory):
    return run_in_folders(selected(CASES | MORE, request), 2, tmp_path_factory, **ON_THE_CPU)


@pytest.mark.xdist_group("4 bits on two ranks")
@pytest.mark.parametrize("case", slow_for(CASES | MORE, *MORE))
def test_on_two_ranks(case, reports):
    assert reports[case] is None, reports[case]
