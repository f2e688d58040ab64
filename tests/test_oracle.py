"""The comparison of gradients tells a missing one from a small one."""

import pytest
import torch

from .oracle import gradient_error, gradients

LARGE, TINY, ZERO = torch.ones(3), torch.tensor([0, 1e-12, 0]), torch.zeros(3)


def test_an_unused_parameter_has_no_gradient():
    layer = torch.nn.Linear(2, 2)
    got = gradients(layer, layer.weight * 0)
    assert got["bias"] is None
    assert torch.equal(got["weight"], torch.zeros(2, 2))


@pytest.mark.parametrize(("got", "want"), [(None, TINY), (TINY, None), (ZERO * torch.nan, None)])
def test_a_gradient_on_one_side_only_fails(got, want):
    with pytest.raises(AssertionError, match="bias has"):
        gradient_error({"weight": LARGE, "bias": got}, {"weight": LARGE, "bias": want})


@pytest.mark.parametrize(("got", "want"), [(None, ZERO), (ZERO, None), (None, None)])
def test_a_missing_gradient_equals_an_exact_zero(got, want):
    assert gradient_error({"weight": 1.5 * LARGE, "bias": got}, {"weight": LARGE, "bias": want}) == pytest.approx(0.5)


def test_no_gradient_at_all_fails():
    with pytest.raises(AssertionError, match="no parameter"):
        gradient_error({"weight": None}, {"weight": None})
