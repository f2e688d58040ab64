"""OpenRLHF's strategy and workers on one GPU, over NCCL: with one rank, and with two that share it.

`-s` shows both loss curves.
"""

from functools import partial

import pytest

from ..ranks import selected
from ..value_models.two_ranks import IN_BF16
from .harness import run_offline
from .test_openrlhf import SYNCS, TRAINERS
from .value_models import check_offloaded_rewards

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("openrlhf on a gpu")]

TWO_RANKS = {name: partial(case, device="cuda") for name, case in (IN_BF16 | SYNCS).items()}
TWO_RANKS["reward model, offloaded"] = check_offloaded_rewards


@pytest.fixture(scope="module")
def one_rank(request, tmp_path_factory):
    return run_offline(selected(TRAINERS, request), 1, tmp_path_factory, backend="nccl")


@pytest.fixture(scope="module")
def two_ranks(request, tmp_path_factory):
    return run_offline(selected(TWO_RANKS, request), 2, tmp_path_factory, backend="nccl")


@pytest.mark.parametrize("case", TRAINERS)
def test_on_one_gpu(case, one_rank):
    assert one_rank[case] is None, one_rank[case]


@pytest.mark.parametrize("case", TWO_RANKS)
def test_on_two_ranks(case, two_ranks):
    assert two_ranks[case] is None, two_ranks[case]
