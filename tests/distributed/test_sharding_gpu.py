"""DeepSpeed and FSDP over NCCL on one GPU: with one rank, and with two that share it."""

from functools import partial

import pytest

from ..ranks import run_in_folders, selected
from ..rollout.test_two_ranks import RECIPES as ROLLOUTS
from ..rollout.test_two_ranks import check_generate
from . import disagreements
from .test_sharding import PACKED, RECIPES, check_bf16
from .training import Recipe, check_training

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("sharded on a gpu")]

LIGER = {**PACKED, "use_liger_kernel": True}
EVERYTHING = Recipe("qwen3", tied=True, lora=["q_proj", "v_proj", "up_proj"], checkpointing={}, options=LIGER)
ONE_RANK = {
    "zero2": partial(check_training, "zero2", RECIPES["untied"]),
    "zero3": partial(check_training, "zero3", RECIPES["untied"]),
    "zero3, lora, liger, packing": partial(check_training, "zero3", EVERYTHING),
    "zero3, lora, liger, packing, bf16": partial(check_bf16, "zero3", **LIGER),
    "fsdp1": partial(check_training, "fsdp1", RECIPES["untied"]),
    "fsdp1 flat, lora": partial(check_training, "fsdp1 flat", RECIPES["lora"]),
    "fsdp2": partial(check_training, "fsdp2", RECIPES["untied"]),
    "fsdp2, lora": partial(check_training, "fsdp2", RECIPES["lora"]),
}
TWO_RANKS = {
    **ONE_RANK,
    "zero3, ring, shared prefixes": partial(check_training, "zero3", RECIPES["ring"]),
    "zero3, generate": partial(check_generate, "zero3", ROLLOUTS["tied"]),
    "fsdp2, generate, lora": partial(check_generate, "fsdp2", ROLLOUTS["lora"]),
    **disagreements.ON_ANY_DEVICE,
    **disagreements.ON_A_GPU_ONLY,
}


def run_on_the_gpu(cases, ranks, tmp_path_factory):
    cases = {name: partial(case, device="cuda") for name, case in cases.items()}
    return run_in_folders(cases, ranks, tmp_path_factory, backend="nccl")


@pytest.fixture(scope="module")
def one_rank(request, tmp_path_factory):
    return run_on_the_gpu(selected(ONE_RANK, request), 1, tmp_path_factory)


@pytest.fixture(scope="module")
def two_ranks(request, tmp_path_factory):
    return run_on_the_gpu(selected(TWO_RANKS, request), 2, tmp_path_factory)


@pytest.mark.parametrize("case", ONE_RANK)
def test_on_one_rank(case, one_rank):
    assert one_rank[case] is None, one_rank[case]


@pytest.mark.parametrize("case", TWO_RANKS)
def test_on_two_ranks(case, two_ranks):
    assert two_ranks[case] is None, two_ranks[case]
