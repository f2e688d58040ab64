"""DeepSpeed, FSDP and DDP on two CPU ranks."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from transformers import modeling_utils
from transformers.integrations import deepspeed as integration
from transformers.integrations import is_deepspeed_zero3_enabled

from openrlhf_actor import Actor
from openrlhf_actor.weights import merge

from ..hybrids import hybrid_twins
from ..loading.helpers import assert_same_scores, stir_adapter, stock, with_same_adapter
from ..oracle import counting_fused_calls, one_at_a_time, ragged_batch, scores, weighted_sum
from ..ranks import ON_THE_CPU, run_in_folders, selected
from ..slow import slow_for
from . import disagreements
from .distillation import check_distillation
from .engines import ds_config, optimizer, wrap
from .training import Recipe, check_training, parameters, shared_checkpoint
from .zero3_steps import check_gradients

pytest.importorskip("deepspeed")

PACKED = {"packing_samples": True}
RECIPES = {
    "tied": Recipe(tied=True, idle=True),
    "untied": Recipe(idle=True, checkpointing={}, options=PACKED),
    "lora": Recipe(tied=True, lora=["q_proj", "down_proj"], checkpointing={"use_reentrant": True}, options=PACKED),
    "lora on the head": Recipe(lora=["v_proj", "lm_head"], idle=True),
    "experts": Recipe("qwen3_moe", checkpointing={}, options=PACKED),
    "lora on experts": Recipe("qwen3_moe", lora=["q_proj", "gate_proj", "up_proj", "down_proj"]),
    "experts and buffers": Recipe("deepseek_v3"),
    "ring": Recipe(tied=True, ring=True, checkpointing={}, options={**PACKED, "share_prefixes": True}),
}
COMMON = ["tied", "untied", "lora", "lora on the head", "experts"]
TRAINING = {
    "zero1": ["tied"],
    "zero2": COMMON,
    "zero3": RECIPES,
    "fsdp2": [*COMMON, "lora on experts", "ring"],
    "fsdp1": ["tied", "untied", "lora"],
    "fsdp1 flat": ["tied", "untied", "lora"],
    "ddp": ["untied", "lora"],
}


def check_auto_values_and_later_loads(folder):
    from deepspeed.utils import z3_leaf_module

    base, _ = shared_checkpoint(folder, Recipe("gpt_oss"))
    config = {
        "train_batch_size": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": "auto"},
        "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": "auto"},
    }
    text = repr(config)
    actor = Actor(base, ds_config=config)
    assert repr(config) == text
    assert {(p.numel(), p.dtype) for p in actor.parameters()} == {(0, torch.bfloat16)}
    leaves = [name for name, module in actor.model.named_modules() if z3_leaf_module(module)]
    assert leaves == ["model.layers.0.mlp", "model.layers.1.mlp"]
    assert not is_deepspeed_zero3_enabled()
    later = parameters(Actor(base).model)
    torch.testing.assert_close(dict(actor.inference_weights()), later, atol=0, rtol=0)


def check_a_missing_weight_raises(folder):
    base, _ = shared_checkpoint(folder, Recipe())
    if dist.get_rank() == 0:
        weights = load_file(base / "model.safetensors")
        del weights["model.layers.1.mlp.up_proj.weight"]
        save_file(weights, base / "model.safetensors")
    dist.barrier()
    # transformers refers to the config weakly. The spy keeps it alive, so that only the loader can switch ZeRO-3 off.
    spy = mock.patch.object(integration, "set_hf_deepspeed_config", wraps=integration.set_hf_deepspeed_config)
    with spy as register, pytest.raises(ValueError, match=r"lacks 1 .*up_proj"):
        Actor(base, ds_config=ds_config("zero3"))
    assert register.call_args.args[0].is_zero3()
    assert not is_deepspeed_zero3_enabled()


def check_bf16(engine, folder, device="cpu", **options):
    """A new adapter over 16-bit compute: the head stays fused and in fp32, and a step is saved."""
    base, _ = shared_checkpoint(folder, Recipe(tied=True))
    sections = {"bf16": {"enabled": True}} if engine == "zero3" else {}
    actor = Actor(base, bf16=bool(sections), lora_rank=4, ds_config=ds_config(engine, **sections), **options).train()
    take_step, batch = wrap(actor, engine, device, **sections), ragged_batch(device)

    def assert_close(got, adapter):
        models = (stock(base, adapter, dtype).to(device) for dtype in (torch.float32, torch.bfloat16))
        want, usual = (one_at_a_time(model, *batch) for model in models)
        assert got.dtype == torch.float32
        assert (got - want).norm() < 2 * (usual - want).norm()

    with counting_fused_calls() as operator:
        first = scores(actor, *batch)
    assert operator.call_args.args[1].dtype == torch.bfloat16
    assert_close(first, None)
    take_step(weighted_sum(first))
    with torch.no_grad():
        second = scores(actor, *batch)
    assert weighted_sum(second) < weighted_sum(first) - 1
    actor.save_pretrained(folder / "out")
    assert_close(second, folder / "out")


def check_output_dtype_does_not_round_log_probs(folder):
    base, _ = shared_checkpoint(folder, Recipe(tied=True))
    actor = Actor(base)
    wrap(actor, "fsdp2 bf16 outputs", "cpu")
    got = scores(actor, *ragged_batch())
    assert not torch.equal(got, got.bfloat16().float())
    want, usual = (
        one_at_a_time(stock(base, dtype=dtype), *ragged_batch()) for dtype in (torch.float32, torch.bfloat16)
    )
    assert (got - want).norm() < 2 * (usual - want).norm()


def check_failed_saves_raise_on_every_rank(folder):
    base, adapter = shared_checkpoint(folder, Recipe(lora=["q_proj"]))
    actor = Actor(adapter, bf16=False, ds_config=ds_config("zero3"))
    wrap(actor, "zero3", "cpu")
    actor.save_pretrained(folder / "out", merge=True)
    for owner, name in (merge, "_merge_layer"), (modeling_utils, "safe_save_file"):  # while gathering, and after
        with mock.patch.object(owner, name, side_effect=OSError("no room")), pytest.raises(Exception, match="no room"):
            actor.save_pretrained(folder / "out", merge=True)
    with pytest.raises(Exception, match="holds a whole model"):
        actor.save_pretrained(base)
    with pytest.raises(ValueError, match="different values of merge"):
        actor.save_pretrained(folder / "other", merge=dist.get_rank() == 0)
    assert_same_scores(actor, stock(folder / "out"))


def check_tensor_parallelism_is_right_or_refused(tied, folder):
    import deepspeed

    base, _ = shared_checkpoint(folder, Recipe(tied=tied), vocab_size=132)
    actor, config = Actor(base, bf16=False), ds_config("zero1", tensor_parallel={"autotp_size": 2})
    model = deepspeed.tp_model_init(model=actor.model, tp_size=2, dtype=torch.float32)
    actor.model, *_ = deepspeed.initialize(model=model, optimizer=optimizer(model), config=config)
    if len(model.lm_head.weight) < 132 and tied:
        with pytest.raises(ValueError, match="66 of"):
            scores(actor, *ragged_batch())
        return
    assert_same_scores(actor, stock(base))
    generate = partial(actor.generate, torch.tensor([[5]]), max_new_tokens=1)
    for call in actor.inference_weights, partial(actor.save_pretrained, folder / "out"), generate:
        with pytest.raises(ValueError, match=r"[Tt]ensor.parallel"):
            call()


def check_a_hybrid_under_zero3(family, folder, **options):
    ours, alone = hybrid_twins(family)
    actor = Actor(ours, packing_samples=True, share_prefixes=True, **options).train()
    if options:
        alone = with_same_adapter(alone, stir_adapter(actor, 0.03))
        actor.gradient_checkpointing_enable()
    check_gradients(actor, alone)


CASES = {
    **{
        f"{engine}, {name}": partial(check_training, engine, RECIPES[name])
        for engine, names in TRAINING.items()
        for name in names
    },
    "zero3, delta rule": partial(check_a_hybrid_under_zero3, "qwen3_5_text"),
    "zero3, delta rule, lora": partial(
        check_a_hybrid_under_zero3, "qwen3_next", lora_rank=4, target_modules="all-linear"
    ),
    "tight zero3, distillation": partial(check_distillation, "tight zero3"),
    "fsdp2, distillation": partial(check_distillation, "fsdp2"),
    "zero3, bf16": partial(check_bf16, "zero3"),
    "fsdp2, bf16": partial(check_bf16, "fsdp2 bf16"),
    "fsdp2, output_dtype": check_output_dtype_does_not_round_log_probs,
    **disagreements.ON_ANY_DEVICE,
    **disagreements.ON_THE_CPU_ONLY,
    "auto values": check_auto_values_and_later_loads,
    "missing weight": check_a_missing_weight_raises,
    "failed saves": check_failed_saves_raise_on_every_rank,
    # Last: DeepSpeed keeps its tensor-parallel groups for the rest of the process.
    "tensor parallel": partial(check_tensor_parallelism_is_right_or_refused, False),
    "tensor parallel, tied": partial(check_tensor_parallelism_is_right_or_refused, True),
}
SLOW = [
    "zero2, lora on the head",
    "fsdp2, lora on the head",
    "zero3, lora on experts",
    "fsdp2, lora on experts",
    "fsdp1, untied",
    "fsdp1 flat, untied",
    "fsdp1 flat, lora",
    "ddp, lora",
    "zero3, delta rule, lora",
    "fsdp2, distillation",
    "fsdp2, an image on one rank",
]


@pytest.fixture(scope="module")
def reports(request, tmp_path_factory):
    return run_in_folders(selected(CASES, request), 2, tmp_path_factory, **ON_THE_CPU)


@pytest.mark.xdist_group("sharded")
@pytest.mark.parametrize("case", slow_for(CASES, *SLOW))
def test_on_two_ranks(case, reports):
    assert reports[case] is None, reports[case]
