import pytest
import torch

from openrlhf_actor import logprobs_from_logits

from .oracle import NATS, RELATIVE, from_logits, relative_error

pytestmark = pytest.mark.interpreter


def check(logits, labels, temperature=1.0, entropy_in_loss=True):
    before = logits.clone()
    ours, exact = logits.detach().requires_grad_(), logits.double().requires_grad_()
    got = logprobs_from_logits(ours, labels, temperature=temperature, return_entropy=True)
    want = from_logits(exact, labels, temperature)
    grad_outputs = torch.randn(2, *labels.shape, device=labels.device)
    for pair in got, want:
        (pair[0] * grad_outputs[0] + (pair[1] * grad_outputs[1] if entropy_in_loss else 0)).sum().backward()
    torch.testing.assert_close(torch.stack(got).double(), torch.stack(want), atol=NATS, rtol=0)
    assert relative_error(ours.grad, exact.grad) < RELATIVE[logits.dtype]
    torch.testing.assert_close(logits, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", list(RELATIVE), ids=str)
@pytest.mark.parametrize("vocabulary", [37, 8200])
@pytest.mark.parametrize(("temperature", "entropy_in_loss"), [(1.0, False), (0.7, True), (0.05, True)])
def test_matches_float64(dtype, vocabulary, temperature, entropy_in_loss, device):
    logits = (2 * torch.randn(2, 7, vocabulary, device=device) - 100).to(dtype)[:, :-1]
    check(logits, torch.randint(vocabulary, (2, 6), device=device), temperature, entropy_in_loss)


@pytest.mark.parametrize("shape", [(), (3,), (2, 1, 3)])
def test_any_leading_shape_and_stride(shape, device):
    check(torch.randn(*shape, 74, device=device)[..., ::2], torch.randint(37, shape, device=device))


@pytest.mark.parametrize("banned", [-torch.inf, torch.finfo(torch.float32).min])
def test_banned_tokens_and_skipped_rows(banned, device):
    logits = torch.randn(6, 8200, device=device)
    logits[:, :5000], logits[3] = banned, torch.nan
    check(logits, torch.tensor([5000, 8199, 6000, -100, 7000, -100], device=device))


def test_a_banned_label_is_impossible(device):
    logits = torch.tensor([[0.0, -torch.inf, 0.0]], device=device)
    got = logprobs_from_logits(logits, torch.tensor([1], device=device), return_entropy=True)
    assert got.log_probs.item() == -torch.inf
    assert got.entropy.item() == pytest.approx(0.693147)


def test_near_certainty_keeps_its_digits(device):
    logits = torch.tensor([[0.0, 40.0, 0.0]], device=device, requires_grad=True)
    got = logprobs_from_logits(logits, torch.tensor([1], device=device)).log_probs
    got.backward()
    assert got.item() == pytest.approx(-8.496708e-18, rel=1e-4, abs=0)
    assert logits.grad[0, 1].item() == pytest.approx(8.496708e-18, rel=1e-4, abs=0)


def test_no_rows(device):
    logits = torch.zeros(0, 5, device=device, requires_grad=True)
    logprobs_from_logits(logits, torch.zeros(0, dtype=torch.long, device=device)).log_probs.sum().backward()
    assert logits.grad.shape == (0, 5)
