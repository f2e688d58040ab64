"""Top-k, scored ids, supports and divergences at real sizes."""

import pytest
import torch

from openrlhf_actor import linear_divergence
from openrlhf_actor.ops.logprobs import Head, LogitTransform, read_head

from .oracle import draw
from .readouts_oracle import check_divergence, check_readout, draw_ids

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("large")]
V = 151_936
PLANS = pytest.mark.parametrize("plan", [{}, {"budget": 200 << 20}, {"trained": False}], ids=str)
# A teacher of width 4,096 has logits that tensor cores truncate by up to 2e-4, and no label's error cancels that.
NATS = 5e-4


@pytest.fixture(autouse=True)
def release_memory():
    yield
    torch.cuda.empty_cache()


@PLANS
def test_scored_ids_and_top_k(plan):
    hidden, weight, labels = draw(1000, 1536, V, torch.bfloat16, "cuda")
    check_readout(hidden, weight, labels, score_ids=draw_ids(labels, V, 70), top_k=8, **plan)


@pytest.mark.parametrize("k", [64, 300])
def test_top_k_over_several_blocks(k):
    with torch.no_grad():
        check_readout(*draw(3500, 1536, V, torch.bfloat16, "cuda"), top_k=k, entropy=True, budget=0)


def test_top_k_at_a_low_temperature_repeats_the_sweeps_scores():
    hidden, weight, labels = draw(500, 1536, V, torch.bfloat16, "cuda")
    got = read_head(Head(hidden, weight, None, LogitTransform(temperature=1e-6)), labels, top_k=4)
    assert (got["top_log_probs"].logsumexp(1).abs() < 1e-3).all()


def test_a_support_with_a_token_in_every_row():
    hidden, weight, labels = draw(1000, 1536, V, torch.bfloat16, "cuda")
    support_ids = (hidden @ weight.T).topk(64).indices
    labels, support_ids[:, -1] = support_ids[:, 3].clone(), 11
    check_readout(hidden, weight, labels, support_ids=support_ids)


@PLANS
@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_divergences(beta, plan):
    student, teacher = ((*draw(1200, width, V, torch.bfloat16, "cuda")[:2], None) for width in (1536, 4096))
    check_divergence(student, teacher, beta, nats=NATS, **plan)


def test_an_odd_vocabulary_with_a_bias_and_a_softcap():
    hidden, weight, labels = draw(300, 768, 50_257, torch.bfloat16, "cuda")
    bias, options = torch.randn(50_257, device="cuda").bfloat16(), {"temperature": 0.7, "softcap": 30.0}
    with torch.no_grad():
        check_readout(hidden, weight, labels, bias, top_k=64, transform=LogitTransform(**options))
    teacher = *draw(300, 1024, 50_257, torch.float16, "cuda")[:2], bias
    check_divergence((hidden, weight, bias), teacher, 1, budget=10 << 20, own=options, teachers={"logit_scale": 0.5})


def test_a_divergence_of_more_than_two_to_the_31_logits():
    (hidden, weight, _), teacher = (draw(16_500, 64, V, torch.bfloat16, "cuda") for _ in range(2))
    results = []
    for rows, budget in (slice(None), 8 << 30), (slice(None), 0), (slice(-500, None), 0):
        leaves = hidden[rows].requires_grad_(), weight.requires_grad_()
        got = linear_divergence(*leaves, teacher[0][rows], teacher[1], max_saved_bytes=budget)
        results.append([got[-500:], torch.autograd.grad(got.sum(), leaves)[0][-500:]])
    for values, grad in results[:2]:
        torch.testing.assert_close(values, results[2][0])
        assert (grad - results[2][1]).norm() < 4e-3 * grad.norm()


def test_every_run_gives_the_same_bits():
    hidden, weight, labels = draw(3000, 1536, V, torch.bfloat16, "cuda")
    head, ids = Head(hidden.requires_grad_(), weight.requires_grad_(), None, LogitTransform()), draw_ids(labels, 99, 64)

    def run():
        got = read_head(head, labels, score_ids=ids, support_ids=ids)
        return *got.values(), *torch.autograd.grad(sum(values.sum() for values in got.values()), head[:2])

    assert all(map(torch.equal, run(), run()))
