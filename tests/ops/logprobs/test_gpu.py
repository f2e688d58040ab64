"""The head at real sizes."""

from functools import partial

import pytest
import torch

from openrlhf_actor import linear_logprobs, logprobs_from_logits

from .oracle import NATS, RELATIVE, check, draw, from_logits, linear, relative_error

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("large")]  # one at a time: each takes tens of GiB


@pytest.fixture(autouse=True)
def release_memory():
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize("shape", [(1536, 151_936), (4096, 128_256), (768, 50_257)], ids=str)
@pytest.mark.parametrize("plan", [{}, {"budget": 0}, {"trained": False}], ids=str)
@pytest.mark.parametrize("entropy_in_loss", [False, True])
def test_real_shapes_in_bf16(shape, plan, entropy_in_loss):
    hidden, weight, labels = draw(1000, *shape, torch.bfloat16, "cuda")
    labels[::2] = torch.multinomial((hidden[::2] @ weight.T).float().softmax(-1), 1)[:, 0]  # half are likely
    check(hidden, weight, labels, entropy_in_loss=entropy_in_loss, **plan)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_a_real_shape_in_other_dtypes(dtype):
    check(*draw(500, 1536, 151_936, dtype, "cuda"), entropy_in_loss=True)


@pytest.mark.parametrize(("capability", "shared"), [(80, 163 << 10), (89, 99 << 10)])
def test_the_tiles_of_gpus_without_tma(capability, shared, monkeypatch):
    from openrlhf_actor.ops.logprobs.kernels import tiling

    monkeypatch.setattr(tiling, "gpu_info", lambda device: tiling.Gpu(capability, 108, shared))
    check(*draw(1000, 768, 50_257, torch.bfloat16, "cuda"), entropy_in_loss=True, budget=50 << 20)


@pytest.mark.parametrize(
    ("width", "trained", "entropy_in_loss", "budget"),
    [(64, True, False, 8 << 30), (64, True, True, 8 << 30), (64, True, True, 0), (64, False, False, 1 << 30),
     (60, True, True, 8 << 30)],  # rows of 60 are not aligned for TMA
)  # fmt: skip
def test_more_than_two_to_the_31_logits(width, trained, entropy_in_loss, budget):
    hidden, weight, labels = draw(16_500 if width == 64 else 16_000, width, 151_937, torch.bfloat16, "cuda")
    grad_outputs = torch.randn(2, len(labels), device="cuda") * torch.tensor([[1], [entropy_in_loss]], device="cuda")
    exact = hidden.double().requires_grad_(), weight.double().requires_grad_()
    leaves = hidden.requires_grad_(), weight.requires_grad_(trained)
    got = torch.stack(linear_logprobs(*leaves, labels, return_entropy=True, max_saved_bytes=budget))
    got.backward(grad_outputs)
    for rows in torch.arange(len(labels), device="cuda").split(1000):
        want = torch.stack(linear(exact[0][rows], exact[1], labels[rows]))
        want.backward(grad_outputs[:, rows].double())
        torch.testing.assert_close(got[:, rows].double(), want, atol=NATS, rtol=0)
    assert relative_error(hidden.grad[-500:], exact[0].grad[-500:]) < RELATIVE[torch.bfloat16]
    assert not trained or relative_error(weight.grad, exact[1].grad) < RELATIVE[torch.bfloat16]


def test_more_than_two_to_the_31_existing_logits():
    logits = torch.randn(15_000, 151_937, device="cuda", dtype=torch.bfloat16).requires_grad_()
    labels = torch.randint(151_937, (15_000,), device="cuda")
    got = torch.stack(logprobs_from_logits(logits, labels, return_entropy=True))
    got.sum().backward()
    exact = logits[-200:].detach().double().requires_grad_()
    want = torch.stack(from_logits(exact, labels[-200:]))
    want.sum().backward()
    torch.testing.assert_close(got[:, -200:].double(), want, atol=NATS, rtol=0)
    assert relative_error(logits.grad[-200:], exact.grad) < RELATIVE[torch.bfloat16]


@pytest.mark.parametrize("fused", [False, True])
def test_labels_may_stay_on_the_cpu(fused):
    hidden, weight, labels = draw(100, 64, 1000, torch.bfloat16, "cuda")
    labels[::7] = -100
    operator = partial(linear_logprobs, hidden, weight) if fused else partial(logprobs_from_logits, hidden @ weight.T)
    assert torch.equal(operator(labels.cpu()).log_probs, operator(labels).log_probs)
    with pytest.raises(ValueError, match="labels holds 1000"):
        operator(torch.full((100,), 1000))


@pytest.mark.parametrize("trained", [False, True])
def test_every_run_gives_the_same_bits(trained):
    hidden, weight, labels = draw(5000, 1536, 151_936, torch.bfloat16, "cuda")
    leaves = [hidden.requires_grad_()] + ([weight.requires_grad_()] if trained else [])

    def run():
        got = linear_logprobs(hidden, weight, labels % 50, return_entropy=True, max_saved_bytes=1 << 30)
        return *got, *torch.autograd.grad(got.log_probs.sum(), leaves)

    first = run()
    for _ in range(5):
        assert all(map(torch.equal, first, run()))
