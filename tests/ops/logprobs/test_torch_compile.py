import pytest
import torch

from openrlhf_actor import linear_logprobs, logprobs_from_logits

from .oracle import draw


def fused(hidden, weight, labels):
    got = linear_logprobs(2 * hidden, weight, labels, temperature=0.7, return_entropy=True, max_saved_bytes=100_000)
    return (got.log_probs + 0.1 * got.entropy).sum()


def unfused(hidden, weight, labels):
    got = logprobs_from_logits(hidden @ weight.T, labels, temperature=0.7, return_entropy=True)
    return (got.log_probs + 0.1 * got.entropy).sum()


@pytest.mark.parametrize(("loss", "trained"), [(fused, True), (fused, False), (unfused, True)])
def test_one_full_graph_serves_every_token_count(loss, trained, device):
    torch.compiler.reset()
    backend = "inductor" if trained and loss is fused else "aot_eager"
    compiled = torch.compile(loss, backend=backend, fullgraph=True, dynamic=True)
    for rows in 20, 33, 90, 150:  # from everything saved to nothing
        hidden, weight, labels = draw(rows, 40, 600, torch.float32, device)
        labels[3] = -100
        leaves = [hidden.requires_grad_()] + ([weight.requires_grad_()] if trained else [])
        with torch.compiler.set_stance("default" if rows == 20 else "fail_on_recompile"):
            got = compiled(hidden, weight, labels)
        want = loss(hidden, weight, labels)
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(*(torch.autograd.grad(value, leaves) for value in (got, want)), atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="labels holds 600"):
        compiled(hidden, weight, labels.fill_(600))


def test_a_graph_for_one_shape(device):
    torch.compiler.reset()
    hidden, weight, labels = draw(20, 40, 600, torch.float32, device)
    leaves = hidden.requires_grad_(), weight.requires_grad_()
    runs = torch.compile(fused, backend="aot_eager", fullgraph=True, dynamic=False), fused
    torch.testing.assert_close(*(torch.autograd.grad(run(*leaves, labels), leaves) for run in runs))
