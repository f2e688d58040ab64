"""ZeRO-3 and FSDP 1 on one GPU: with one rank, and with two that share it."""

from functools import partial

import pytest

from ..ranks import run_in_folders, selected
from .test_sharding import PACKED, RECIPES, check_bf16
from .training import Recipe, check_training

LIGER = {**PACKED, "use_liger_kernel": True}
EVERYTHING = Recipe("qwen3", tied=True, lora=["q_proj", "v_proj", "up_proj"], checkpointing={}, options=LIGER)
CASES = {
    "zero3": partial(check_training, "zero3", RECIPES["untied"]),
    "zero3, lora, liger, packing": partial(check_training, "zero3", EVERYTHING),
    "zero3, lora, liger, packing, bf16": partial(check_bf16, "zero3", **LIGER),
    "fsdp1": partial(check_training, "fsdp1", RECIPES["untied"]),
    "fsdp1 flat, lora": partial(check_training, "fsdp1 flat", RECIPES["lora"]),
}


@pytest.fixture(scope="module", params=[1, 2], ids=["alone", "shared"])
def reports(request, tmp_path_factory):
    cases = {name: partial(case, device="cuda") for name, case in selected(CASES, request).items()}
    return run_in_folders(cases, request.param, tmp_path_factory)


@pytest.mark.gpu
@pytest.mark.xdist_group("sharded on a gpu")
@pytest.mark.parametrize("case", CASES)
def test_on_one_gpu(case, reports):
    assert reports[case] is None, reports[case]
