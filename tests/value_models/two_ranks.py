"""Value models on two ranks. `tests/rollout/test_two_ranks.py` runs these cases on its processes."""

from functools import partial

import torch
import torch.distributed as dist

from openrlhf_actor import Critic, RewardModel

from ..distributed.engines import ds_config, optimizer, wrap
from ..distributed.training import parameters, update_error
from ..loading.helpers import saved, stir_adapter
from ..oracle import MODES, gradient_error, weighted_sum
from .oracle import batch, classifier, expected, saved_classifier, values_of


def check_training(kind, engine, folder, ring=False, new_head=False, **options):
    """Two steps, against transformers' classifier in float64 in one process."""
    base, rank, lora = folder / "base", dist.get_rank(), "lora_rank" in options
    if rank == 0:
        (saved if new_head else saved_classifier)(base)
    dist.barrier()
    model = kind(base, bf16=False, init_value_head=new_head, ds_config=ds_config(engine), **options).train()
    if engine == "zero3":
        assert model.model.get_input_embeddings().weight.numel() == 0
    model.gradient_checkpointing_enable()
    take_step = wrap(model, engine, "cpu")

    def as_saved(name):
        model.save_pretrained(folder / name)
        folders = (base, folder / name) if lora else (folder / name,)
        return classifier(*folders, dtype=torch.float64, num_labels=1)

    oracle = as_saved("start") if lora or new_head else classifier(base, dtype=torch.float64)
    if new_head:
        assert 0.5 / 33 < oracle.score.weight.std() < 1.5 / 33
    before, steps = parameters(oracle), optimizer(oracle)
    # The second step leaves rank 1 nothing to read: its rows are padding, or the ring has a single token.
    for rows in ([list(range(8))] * 2, [[4, 5]] * 2) if ring else ([[0, 1, 2, 6], [3, 5, 7]], [[1, 7], [4]]):
        batches = [[tensor[mine] for tensor in batch()] for mine in rows]
        got = values_of(model, *batches[rank], ring_attn_group=dist.group.WORLD if ring else None)
        want = [expected(kind, oracle, *tensors) for tensors in batches]
        torch.testing.assert_close(got.double(), want[rank], atol=1e-4, rtol=0)
        take_step(weighted_sum(got))
        (sum(map(weighted_sum, want)) / 2 + 0 * sum(p.sum() for p in oracle.parameters())).backward()
        steps.step()
        steps.zero_grad()

    trained, want = parameters(as_saved("out")), parameters(oracle)
    names = [name for name, parameter in oracle.named_parameters() if parameter.requires_grad]
    assert update_error(before, trained, {name: want[name] for name in names}) < 1e-4
    if engine != "zero3" or not lora:
        return
    again = kind(folder / "out", bf16=False, ds_config=ds_config(engine))  # a head from an adapter, into partitions
    wrap(again, engine, "cpu")
    with torch.no_grad():
        got, want = values_of(again, *batch()), expected(kind, oracle, *batch())
    torch.testing.assert_close(got.double(), want, atol=1e-4, rtol=0)


def check_bf16(kind, engine, folder, device="cpu", ring=False, **options):
    """Two steps in a bf16 engine. Values and gradients may be twice as far from fp32 as the stock model's in bf16."""
    from deepspeed.utils import safe_get_full_grad

    base, rank, sections = folder / "base", dist.get_rank(), {"bf16": {"enabled": True}}
    if rank == 0:
        saved_classifier(base, hidden_size=64, intermediate_size=128, head_dim=16)  # whole blocks of 4-bit weights
    dist.barrier()
    model = kind(base, ds_config=ds_config(engine, **sections), **options).train()
    stir_adapter(model.model.get_decoder(), 0.03)
    model.gradient_checkpointing_enable()
    wrap(model, engine, device, **sections)
    batches = [batch()] * 2 if ring else [[tensor[rows] for tensor in batch()] for rows in ([0, 1, 2, 6], [3, 5, 7])]
    mine, group = [tensor.to(device) for tensor in batches[rank]], dist.group.WORLD if ring else None

    def as_saved(name, dtype):
        """The stock model's results on this rank, its value at every token, and the gradients of the mean loss."""
        folders = (base, folder / name) if "lora_rank" in options else (folder / name,)
        stock = classifier(*folders, dtype=torch.bfloat16)
        for path, layer in model.model.module.named_modules():
            if state := getattr(layer._parameters.get("weight"), "quant_state", None):
                from bitsandbytes.functional import dequantize_4bit

                stock.get_submodule(path).weight.data = dequantize_4bit(layer.weight.data, state).cpu()
        for parameter in stock.parameters():
            parameter.data = parameter.data.to(dtype)
        values = [expected(kind, stock, *tensors) for tensors in batches]
        (sum(map(weighted_sum, values)) / 2).backward()
        assert torch.equal(stock.score.weight, classifier(base).score.weight.bfloat16().to(dtype)) == (name == "first")
        grads = {name: p.grad for name, p in stock.named_parameters() if p.requires_grad}
        return values[rank], expected(Critic, stock, *batch()), grads

    seen = []
    for step in "first", "second":
        model.save_pretrained(folder / step)
        want, tokens, exact = as_saved(step, torch.float32)
        _, rounded_tokens, rounded = as_saved(step, torch.bfloat16)
        usual = _size(rounded_tokens - tokens)  # a few rewards are too few to tell it
        got = values_of(model, *mine, ring_attn_group=group)
        model.model.backward(weighted_sum(got))
        grads = {n: safe_get_full_grad(p).cpu() for n, p in model.model.module.named_parameters() if p.requires_grad}
        model.model.step()
        assert got.dtype == torch.float32 and not torch.equal(got, got.bfloat16().float())
        assert _size(got.cpu() - want) < 2 * usual
        assert gradient_error(grads, exact) < 2 * gradient_error(rounded, exact)
        seen.append(got)
    assert _size(seen[1] - seen[0]) > 10 * usual


def _size(errors):
    """The root mean square, without the padding."""
    return errors[errors != 0].square().mean().sqrt().item()


SHARED = MODES["shared"]
LORA = {"lora_rank": 4, "target_modules": "all-linear"}
IN_BF16 = {
    "critic, bf16, zero3, ring": partial(check_bf16, Critic, "zero3", ring=True, **SHARED),
    "critic, bf16, zero2, qlora": partial(check_bf16, Critic, "zero2", load_in_4bit=True, **LORA, **SHARED),
    "reward model, bf16, zero3, lora": partial(check_bf16, RewardModel, "zero3", **LORA),
}
CASES = {
    "critic, zero3, new head": partial(check_training, Critic, "zero3", new_head=True),
    "critic, zero3, lora, ring": partial(
        check_training, Critic, "zero3", ring=True, new_head=True, lora_rank=2, **SHARED
    ),
    "critic, fsdp2": partial(check_training, Critic, "fsdp2", **SHARED),
    "reward model, zero3": partial(check_training, RewardModel, "zero3", **SHARED),
    "reward model, fsdp2, lora": partial(check_training, RewardModel, "fsdp2", lora_rank=2),
    "reward model, ddp, ring": partial(check_training, RewardModel, "ddp", ring=True, **SHARED),
}
