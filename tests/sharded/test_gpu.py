"""ZeRO-3 and FSDP 1 on two ranks that share one GPU."""

from functools import partial

import pytest

from ..ranks import run_cases
from .test_two_ranks import PACKED, RECIPES, check_bf16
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


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    return run_cases({name: partial(case, tmp_path_factory.mktemp("gpu"), "cuda") for name, case in CASES.items()}, 2)


@pytest.mark.gpu
@pytest.mark.xdist_group("sharded on a gpu")
@pytest.mark.parametrize("case", CASES)
def test_on_one_gpu(case, reports):
    assert reports[case] is None, reports[case]
