"""OpenRLHF's strategy and trainers under ZeRO-3 on one GPU, over NCCL. `-s` shows both loss curves."""

import pytest

from ..ranks import selected
from .harness import run_offline
from .test_openrlhf import TRAINERS


@pytest.fixture(scope="module")
def reports(request, tmp_path_factory):
    return run_offline(selected(TRAINERS, request), 1, tmp_path_factory, backend="nccl")


@pytest.mark.gpu
@pytest.mark.xdist_group("openrlhf on a gpu")
@pytest.mark.parametrize("case", TRAINERS)
def test_on_one_gpu(case, reports):
    assert reports[case] is None, reports[case]
