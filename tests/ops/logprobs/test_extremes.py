"""Extreme temperatures, scales and softcaps: right up to the limits, and refused past them."""

import re

import pytest
import torch

from openrlhf_actor import linear_logprobs, logprobs_from_logits
from openrlhf_actor.checks import check_temperature

from .oracle import NATS, RELATIVE, check, draw, from_logits, linear, relative_error

DTYPES = pytest.mark.parametrize(
    "dtype", [pytest.param(torch.float32, marks=pytest.mark.interpreter), torch.bfloat16], ids=str
)
TEMPERATURES = [1e-12, 1e-6, 1e12]
LIMITS = [
    *({"temperature": temperature} for temperature in TEMPERATURES),
    {"logit_scale": 1e15},
    {"logit_scale": 1e-15},
    {"softcap": 1e15},
    {"softcap": 30.0, "temperature": 1e-12},
    {"softcap": 1e15, "logit_scale": 1e15},
    {"softcap": 1e-15, "logit_scale": 1e-15},
    {"softcap": 1.0, "logit_scale": 1e-15},
]


def best_and_worst(logits):
    """Labels that alternate between the likeliest and the least likely token."""
    labels = logits.argmin(1)
    labels[::2] = logits.argmax(1)[::2]
    return labels


def assert_matches(got, want, ours, exact, grad_outputs):
    """Log-probs reach -1e16 here, so their tolerance is relative."""
    got, want = torch.stack(got), torch.stack(want)
    torch.testing.assert_close(got.double(), want, atol=NATS, rtol=RELATIVE[torch.float32])
    got.backward(grad_outputs)
    want.backward(grad_outputs.double())
    for leaf, reference in zip(ours, exact, strict=True):
        assert relative_error(leaf.grad, reference.grad) < RELATIVE[leaf.dtype]


def check_head(hidden, weight, grad_outputs, budget, **options):
    labels = best_and_worst(hidden.double() @ weight.double().T)
    exact = hidden.double().requires_grad_(), weight.double().requires_grad_()
    ours = hidden.requires_grad_(), weight.requires_grad_()
    got = linear_logprobs(*ours, labels, return_entropy=True, max_saved_bytes=budget, **options)
    assert_matches(got, linear(*exact, labels, **options), ours, exact, grad_outputs)


@DTYPES
@pytest.mark.parametrize("options", LIMITS, ids=str)
@pytest.mark.parametrize("budget", [pytest.param(1 << 30, id="saved"), pytest.param(0, id="recomputed")])
def test_the_head_is_right_at_the_limits(dtype, options, budget, device):
    hidden, weight, _ = draw(24, 40, 250, dtype, device, spread=1)
    check_head(hidden, weight, torch.randn(2, 24, device=device), budget, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("scale", [1e-15, 1e15])
@pytest.mark.parametrize("plan", [{}, {"budget": 0}, {"trained": False}], ids=str)
@pytest.mark.parametrize("entropy_in_loss", [False, True])
def test_an_extreme_scale_that_the_weight_undoes(dtype, scale, plan, entropy_in_loss, device):
    inputs = draw(24, 40, 250, dtype, device, spread=4 / scale)
    check(*inputs, logit_scale=scale, entropy_in_loss=entropy_in_loss, **plan)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("temperature", [1e-6, 1e-12])
@pytest.mark.parametrize("softcap", [None, 30.0])
def test_backward_recomputes_the_logits_of_forward_at_a_low_temperature(dtype, temperature, softcap, device):
    # Backward multiplies 2 rows where forward multiplied 35, so a BLAS may sum in another order.
    hidden, weight, _ = draw(70, 1000, 4200, dtype, device)
    grad_outputs = torch.randn(2, 70, device=device)
    grad_outputs[:, 2:] = 0
    check_head(hidden, weight, grad_outputs, budget=0, temperature=temperature, softcap=softcap)


@DTYPES
@pytest.mark.parametrize("temperature", TEMPERATURES)
def test_existing_logits_are_right_at_the_limits(dtype, temperature, device):
    logits = (4 * torch.randn(6, 37, device=device)).to(dtype)
    labels, exact = best_and_worst(logits), logits.double().requires_grad_()
    got = logprobs_from_logits(logits.requires_grad_(), labels, temperature=temperature, return_entropy=True)
    assert_matches(got, from_logits(exact, labels, temperature), [logits], [exact], torch.randn(2, 6, device=device))


@pytest.mark.parametrize("temperature", [5e-324, 1e-38, 9e-13, 1.1e12, 1e300])
def test_a_temperature_past_the_limits_is_refused(temperature):
    hidden, weight, labels = draw(5, 40, 300, torch.float32, "cpu")
    message = re.escape(f"temperature={temperature!r}") + r".*from 1e-12 to 1e\+12"
    with pytest.raises(ValueError, match=message):
        linear_logprobs(hidden, weight, labels, temperature=temperature)
    with pytest.raises(ValueError, match=message):
        logprobs_from_logits(hidden @ weight.T, labels, temperature=temperature)
    with pytest.raises(ValueError, match=f"^my_{message}"):
        check_temperature("my_temperature", temperature)


@pytest.mark.parametrize(
    ("options", "first", "second"),
    [
        ({"logit_scale": 1.1e15}, "logit_scale", "temperature"),
        ({"logit_scale": 1e-46}, "logit_scale", "temperature"),
        ({"logit_scale": 1e10, "temperature": 1e-10}, "logit_scale", "temperature"),
        ({"logit_scale": 1e300, "temperature": 1e-12}, "logit_scale", "temperature"),
        ({"softcap": 1e40}, "softcap", "temperature"),
        ({"softcap": 9e-16}, "softcap", "temperature"),
        ({"softcap": 1e-10, "logit_scale": 1e10}, "logit_scale", "softcap"),
        ({"softcap": 1e10, "logit_scale": 1e-10}, "logit_scale", "softcap"),
    ],
    ids=str,
)
def test_a_ratio_past_the_limits_is_refused(options, first, second):
    values = {"temperature": 1.0} | options
    named = re.escape(f"{first}={values[first]!r} and {second}={values[second]!r}")
    with pytest.raises(ValueError, match=named + r".*from 1e-15 to 1e\+15"):
        linear_logprobs(*draw(5, 40, 300, torch.float32, "cpu"), **options)
