"""OpenRLHF's strategy and trainers under ZeRO-3 on one GPU. `-s` shows both loss curves."""

import pytest

from .harness import run_offline
from .test_openrlhf import TRAINERS


@pytest.fixture(scope="module")
def reports(request, tmp_path_factory):
    names = [item.callspec.params["case"] for item in request.session.items if item.path == request.path]
    return run_offline({name: TRAINERS[name] for name in names}, 1, tmp_path_factory)


@pytest.mark.gpu
@pytest.mark.xdist_group("openrlhf on a gpu")
@pytest.mark.parametrize("case", TRAINERS)
def test_on_one_gpu(case, reports):
    assert reports[case] is None, reports[case]
