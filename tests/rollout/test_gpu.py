"""CUDA graphs, compiled layers and memory. The other tests of this folder move to a GPU too."""

import copy
import gc
import warnings
from unittest import mock

import pytest
import torch

from openrlhf_actor import Actor
from openrlhf_actor.rollout import engine

from ..loading.helpers import stir_adapter
from ..tiny import tiny_model, twin_models
from .oracle import assert_log_probs, on_path, ragged_prompts, served_by
from .test_engine import compiling, seeded, spy

pytestmark = pytest.mark.gpu
GRAPHS = "Decoding: one CUDA graph a step."
MIXED = {"max_new_tokens": 90, "n": 16, "eos_token_id": range(5)}


def assert_near_forward(actor, rollout):
    with torch.no_grad():
        gaps = (actor(**rollout._asdict()) - rollout.log_probs)[rollout.action_mask]
    assert gaps.abs().median() < 0.03 and gaps.mean().abs() < 0.02  # bf16; a wrong key gives about 0.5


@pytest.mark.parametrize(
    "options",
    [{}, {"top_p": 0.9}, {"top_k": 20, "min_p": 0.1, "suppress_tokens": [9], "return_support": True}],
    ids=str,
)
def test_graphs_of_several_sizes_sample_what_transformers_loop_does(options, monkeypatch):
    monkeypatch.setattr(engine, "_LEAST_SPARED", 300)
    model, _ = twin_models("gemma2", "cuda", vocab_size=1200)
    options, prompts = {**MIXED, "eos_token_id": range(60), **options}, ragged_prompts("cuda")
    want = seeded(on_path(Actor(copy.deepcopy(model)), "loop"), prompts, pad_to_max=True, **options)
    with served_by("engine") as log, spy(engine.Graphs, "capture") as capture:
        got = seeded(Actor(model), prompts, pad_to_max=True, **options)
    same = (got.sequences == want.sequences).all(1)  # rounding may tip a draw
    assert GRAPHS in log and capture.call_count > 1 and same.float().mean() > 0.9
    assert (got.log_probs - want.log_probs)[same].abs().flatten().quantile(0.995) < 1e-3


@pytest.mark.parametrize(("family", "compiles"), [("qwen2", True), ("qwen3_moe", True), ("gpt_oss", False)])
def test_in_bf16_with_an_adapter(family, compiles):
    model = tiny_model(family).to("cuda", torch.bfloat16)
    actor = Actor(model, lora_rank=4, target_modules=["q_proj", "v_proj"], packing_samples=True)
    with served_by("engine") as log:
        rollout = compiling(stir_adapter(actor), compiles).generate(*ragged_prompts("cuda"), **MIXED)
    assert GRAPHS in log and ("Decoding: compiled layers." in log) == compiles
    assert_near_forward(compiling(actor, False), rollout)


def test_a_model_that_waits_for_the_gpu_runs_without_graphs():
    model, stock = twin_models("mixtral", "cuda")
    actor = Actor(model, experts_implementation="eager")
    for _ in range(2):
        with mock.patch.object(actor._preparation, "_said", set()), served_by("engine") as log:
            assert_log_probs(actor.generate(*ragged_prompts("cuda"), max_new_tokens=12), stock)
        assert GRAPHS not in log
    with served_by("engine") as log:  # the failed capture has spoilt nothing
        Actor(tiny_model().cuda()).generate(*ragged_prompts("cuda"), max_new_tokens=12, eos_token_id=[])
    assert GRAPHS in log


def test_an_allocator_without_pools_runs_without_graphs(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "cudaMallocAsync")
    monkeypatch.setattr(torch.cuda, "MemPool", None)
    model, stock = twin_models(device="cuda")
    with served_by("engine") as log:
        assert_log_probs(Actor(model).generate(*ragged_prompts("cuda"), max_new_tokens=12, eos_token_id=[]), stock)
    assert any("cudaMallocAsync allocator" in line for line in log)


def test_the_host_waits_no_more_often_for_more_tokens():
    actor, prompts, waits = Actor(tiny_model().cuda().bfloat16()), ragged_prompts("cuda"), []
    for new in 16, 16, 200:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")  # it does not count waits for an earlier look's event
            try:
                actor.generate(*prompts, max_new_tokens=new, eos_token_id=[])
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits.append(sum("synchronizing CUDA operation" in str(warning.message) for warning in caught))
    assert 0 < waits[1] == waits[2]


def test_memory_comes_back_and_a_limit_makes_waves():
    model = tiny_model(head_dim=128, num_key_value_heads=4, layers=8).cuda().bfloat16()
    actor, prompts, held = Actor(model), ragged_prompts("cuda"), []
    options = {"max_new_tokens": 256, "n": 50, "eos_token_id": []}  # a cache of 1 GiB
    gc.collect()  # of earlier tests
    for _ in range(4):
        actor.generate(*prompts, **options)
        held.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert held[1] == held[2] == held[3] and held[0][0] == held[3][0]
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < held[3][1] - (900 << 20)

    torch.cuda.set_per_process_memory_fraction(
        (torch.cuda.memory_reserved() + (600 << 20)) / torch.cuda.mem_get_info()[1]
    )
    try:
        with spy(engine.Engine, "run") as run:
            assert actor.generate(*prompts, **options).action_mask.all()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert run.call_count > 1


def test_a_capture_finds_memory_that_training_has_left_in_the_allocators_cache():
    actor, prompts = Actor(tiny_model(vocab_size=50_000).cuda().bfloat16()), ragged_prompts("cuda")
    actor.generate(*prompts, max_new_tokens=1)
    torch.cuda.empty_cache()
    blocks = [torch.empty(256 << 20, dtype=torch.uint8, device="cuda") for _ in range(8)]
    del blocks
    limit = torch.cuda.memory_reserved() + (90 << 20)
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        with mock.patch.object(actor._preparation, "_said", set()), served_by("engine") as log:
            rollout = actor.generate(*prompts, max_new_tokens=12, n=80, eos_token_id=[])  # logits of 80 MB
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert GRAPHS in log
    assert_near_forward(actor, rollout)


def test_graphs_with_expandable_segments():
    model, stock = twin_models(device="cuda")
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    try:
        with served_by("engine") as log:
            rollout = Actor(model).generate(*ragged_prompts("cuda"), max_new_tokens=12, eos_token_id=[])
    finally:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
        torch.cuda.empty_cache()
    assert GRAPHS in log
    assert_log_probs(rollout, stock)
