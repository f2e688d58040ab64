"""Against the published OpenRLHF 0.11.2, on two CPU ranks. Other trainers' cases share the processes."""

from functools import partial

import pytest

from ..ranks import ON_THE_CPU, selected
from ..slow import slow_for
from .calls import check_calls, check_patch
from .harness import run_offline
from .hf_trainers import check_under_ddp, check_with_the_deepspeed_plugin
from .launched_ppo import check_launched_ppo
from .ring import check_ppo_on_a_ring, check_script_on_a_ring, check_their_value_models
from .sync import check_sharded_export, check_sync, check_tensor_parallel_sync
from .trainers import check_ppo, check_script
from .value_models import check_offloaded_rewards, check_option, check_resuming, check_train_rm, check_workers

pytest.importorskip("deepspeed")  # OpenRLHF itself is required: see requirements-no-deps.txt

TRAINERS = {
    "sft": partial(check_script, "sft", ""),
    "sft, lora, tied": partial(check_script, "sft", "--ds.lora.rank 4", tie_word_embeddings=True),
    "dpo": partial(check_script, "dpo", ""),
    "ppo": partial(check_ppo, ""),
    "ppo, ema": partial(check_ppo, "--train.enable_ema --train.ema_beta 0.5"),
}
SYNCS = {
    "sync, lora, zero3": partial(check_sync, "mixtral", "--ds.zero_stage 3 --ds.lora.rank 4"),
    "sync, qlora": partial(check_sync, "llama", "--ds.zero_stage 2 --ds.lora.rank 4 --ds.load_in_4bit"),
}
CASES = {
    "calls, dense": partial(check_calls, "llama", {}),
    "calls, lora": partial(check_calls, "qwen3", {"lora_rank": 4, "target_modules": "all-linear"}),
    "calls, experts": partial(check_calls, "qwen3_moe", {"experts_implementation": "eager"}),
    "patch": check_patch,
    **TRAINERS,
    "ring, sft": partial(check_script_on_a_ring, "sft", "--ds.zero_stage 3"),
    "ring, dpo": partial(check_script_on_a_ring, "dpo", "--ds.zero_stage 2"),
    "ring, ppo": check_ppo_on_a_ring,
    "ring, ppo launched with value models": check_launched_ppo,
    "ring, their value models": check_their_value_models,
    "value models, the option": check_option,
    "value models, ppo workers": check_workers,
    "value models, resuming with lora": check_resuming,
    "value models, train_rm": check_train_rm,
    **SYNCS,
    "sync, tensor parallel": check_tensor_parallel_sync,
    "export, fsdp2": check_sharded_export,
    "Trainer and accelerate, ddp": check_under_ddp,
    "Trainer, zero3": check_with_the_deepspeed_plugin,
}
SLOW = {"value models, offloaded rewards": check_offloaded_rewards}


@pytest.fixture(scope="module")
def reports(request, tmp_path_factory):
    return run_offline(selected(CASES | SLOW, request), 2, tmp_path_factory, **ON_THE_CPU)


@pytest.mark.xdist_group("openrlhf")
@pytest.mark.parametrize("case", slow_for(CASES | SLOW, *SLOW, "sft, lora, tied", "ppo, ema"))
def test_on_two_ranks(case, reports):
    assert reports[case] is None, reports[case]
