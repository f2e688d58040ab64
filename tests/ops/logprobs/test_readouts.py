"""Top-k, scored ids and supports, against float64."""

import pytest
import torch

from openrlhf_actor import linear_logprobs
from openrlhf_actor.ops.logprobs import Head, LogitTransform, read_head
from openrlhf_actor.ops.logprobs.backend import backend_for
from openrlhf_actor.ops.logprobs.softmax import GROUP_SIZE

from .oracle import RELATIVE, draw, relative_error
from .readouts_oracle import at, check_readout, draw_ids, log_softmax, within

CAPPED = LogitTransform(scale=1.5, softcap=9.0, temperature=0.7)
PLANS = {
    "saved": {},
    "part-saved": {"budget": 300 * 512 * 2},
    "recomputed": {"budget": 0},
    "frozen": {"trained": False},
}


@pytest.mark.parametrize("dtype", list(RELATIVE), ids=str)
@pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)
@pytest.mark.parametrize("extras", [False, True], ids=["plain", "bias-scale-cap-entropy"])
def test_scored_ids_under_every_plan(dtype, plan, extras, device, small_chunks):
    hidden, weight, labels = draw(300, 40, 601, dtype, device)
    options = (
        {"bias": torch.randn(601, device=device).to(dtype), "transform": CAPPED, "entropy": True} if extras else {}
    )
    check_readout(hidden, weight, labels, score_ids=draw_ids(labels, 601, 5), **plan, **options)


@pytest.mark.parametrize("dtype", list(RELATIVE), ids=str)
@pytest.mark.parametrize("entropy", [False, True])
@pytest.mark.parametrize("capped", [False, True])
def test_supports(dtype, entropy, capped, device):
    hidden, weight, labels = draw(40, 40, 101, dtype, device)
    options = {"bias": torch.randn(101, device=device).to(dtype), "transform": CAPPED} if capped else {}
    check_readout(hidden, weight, labels, support_ids=draw_ids(labels, 101, 70), entropy=entropy, **options)


@pytest.mark.parametrize(("vocabulary", "k"), [(1, 1), (20, 20), (64, 3), (601, 7), (601, 601)])
@pytest.mark.parametrize("grad", [False, True])
def test_top_k(vocabulary, k, grad, device, small_chunks):
    hidden, weight, labels = draw(300, 24, vocabulary, torch.float32, device)
    with torch.set_grad_enabled(grad and vocabulary > 1):
        check_readout(hidden, weight, labels, top_k=k, entropy=True, budget=0)


def test_top_k_with_ties_neighbours_and_banned_tokens(device):
    hidden, weight, labels = draw(6, 8, 601, torch.float32, device)
    bias = torch.zeros(601, device=device)
    hidden[0], bias[64:70], bias[598:], bias[100:400] = 0, 30, 30, -torch.inf
    with torch.no_grad():
        check_readout(hidden, weight, labels % 50, bias, top_k=20)


@pytest.mark.interpreter
@pytest.mark.parametrize(("dtype", "vocabulary"), [(torch.bfloat16, 601), (torch.float32, 8 * GROUP_SIZE)], ids=str)
def test_top_k_searches_only_the_best_groups(dtype, vocabulary, device):
    hidden, weight, labels = draw(6, 40, vocabulary, dtype, device)
    bias = torch.full((vocabulary,), -20.0, device=device)  # so that a tile's padding would win
    bias[100:200], bias[-2:], bias[300:302], hidden[0], labels = -torch.inf, -12, -12, 0, labels % 100
    labels[1], bias[7] = 7, -90  # this row overflows
    with torch.no_grad():
        check_readout(hidden, weight, labels, bias, top_k=5, entropy=True)


@pytest.mark.interpreter
def test_the_largest_values_are_found_among_ties_and_non_finite_ones(device):
    values = torch.randn(6, 150, device=device)
    values[1], values[2], values[3, 3:], values[4] = values[1].round(), -1, -torch.inf, -values[4].abs()
    values[5, :3] = torch.tensor([-torch.nan, torch.inf, torch.nan])
    for k in 1, 9, 150:
        columns = backend_for(values).largest(values, k)
        assert (columns.sort().values.diff() > 0).all()
        found = values.gather(1, columns).sort(descending=True).values
        torch.testing.assert_close(found, values.topk(k).values, atol=0, rtol=0, equal_nan=True)


@pytest.mark.interpreter
@pytest.mark.parametrize("width", [140, 5000])
def test_only_the_first_copy_of_an_id_is_kept(width, device):
    ids = torch.randint(-1, 100, (2, width), device=device)
    want = [[-1 if token in row[:at] else token for at, token in enumerate(row)] for row in ids.tolist()]
    assert backend_for(ids).without_repeats(ids).tolist() == want


def test_top_k_leaves_the_labels_bits_alone(device):
    hidden, weight, _ = draw(50, 40, 601, torch.bfloat16, device, spread=30.0)
    labels = log_softmax(hidden, weight).argmax(1)
    got = read_head(Head(hidden, weight, None, LogitTransform()), labels, top_k=2)
    assert torch.equal(got["log_probs"], linear_logprobs(hidden, weight, labels).log_probs)
    assert torch.equal(got["top_log_probs"][:, 0], got["log_probs"])


def test_top_k_with_groups_that_straddle_the_references_chunks(device):
    with torch.no_grad():
        check_readout(*draw(700, 8, 7001, torch.float32, device), top_k=3)


@pytest.mark.interpreter
@pytest.mark.parametrize("grad", [False, True])
def test_everything_at_once(grad, device):
    hidden, weight, labels = draw(5, 24, 37, torch.bfloat16, device)
    ids = {name: draw_ids(labels, 37, 4) for name in ("score_ids", "support_ids")} if grad else {}
    with torch.set_grad_enabled(grad):
        bias = torch.randn(37, device=device).bfloat16()
        check_readout(hidden, weight, labels, bias, transform=CAPPED, top_k=3, entropy=True, **ids)


def test_everything_from_logits(device):
    logits, labels = 4 * torch.randn(30, 101, device=device), torch.randint(101, (30,), device=device)
    ids = {name: draw_ids(labels, 101, 6) for name in ("score_ids", "support_ids")}
    check_readout(logits, None, labels, transform=LogitTransform(temperature=0.7), top_k=5, entropy=True, **ids)
    with torch.no_grad():
        check_readout(logits.bfloat16(), None, labels, top_k=5)


def test_scored_ids_leave_the_labels_bits_alone(device):
    hidden, weight, labels = draw(50, 40, 601, torch.bfloat16, device)
    got = read_head(Head(hidden, weight, None, CAPPED), labels, score_ids=labels[:, None])
    want = linear_logprobs(hidden, weight, labels, temperature=0.7, logit_scale=1.5, softcap=9.0).log_probs
    assert torch.equal(got["log_probs"], want)
    assert torch.equal(got["score_log_probs"][:, 0], want)


def test_scored_ids_beside_a_label_that_is_all_but_banned(device):
    hidden, weight, labels = draw(20, 16, 101, torch.float32, device)
    bias, ids = torch.zeros(101, device=device).index_fill(0, labels[:5], -1e9), draw_ids(labels, 101, 4)
    ids[bias[ids] < 0] = -1
    got = read_head(Head(hidden, weight, bias, LogitTransform()), labels, score_ids=ids)["score_log_probs"]
    torch.testing.assert_close(got.double(), at(log_softmax(hidden, weight, bias), ids), atol=2e-5, rtol=0)


@pytest.mark.parametrize("plan", [{}, {"budget": 0}, {"trained": False}], ids=str)
def test_the_gradient_survives_a_student_that_is_close_to_its_teacher(plan, device):
    hidden, weight, labels = draw(100, 32, 601, torch.bfloat16, device, spread=8.0)
    top = log_softmax(hidden.double() + 0.01 * torch.randn_like(hidden), weight).topk(32)
    exact = hidden.double().requires_grad_()
    (at(log_softmax(exact, weight), top.indices) * top.values.exp()).sum().backward()
    head = Head(hidden.requires_grad_(), weight.requires_grad_(plan.get("trained", True)), None, LogitTransform())
    got = read_head(head, labels, score_ids=top.indices, budget=plan.get("budget", 1 << 30))
    (got["score_log_probs"] * top.values.exp()).sum().backward()
    assert relative_error(hidden.grad, exact.grad) < RELATIVE[torch.bfloat16]


def test_a_near_certain_token_keeps_its_digits_in_a_support(device):
    hidden, weight = torch.ones(1, 1, device=device, requires_grad=True), torch.tensor([[40.0], [1]], device=device)
    ids = torch.tensor([[0, 1]], device=device)
    got = read_head(Head(hidden, weight, None, LogitTransform()), ids[:, 0], support_ids=ids)["log_probs"]
    got.backward()
    rest = torch.tensor(-39.0).exp().item()
    assert (got.item() / -rest, hidden.grad.item() / (39 * rest)) == pytest.approx((1, 1), rel=1e-4)


@pytest.mark.parametrize("entropy", [False, True])
def test_a_banned_label_without_a_support_leaves_the_gradients_finite(entropy, device):
    (hidden, weight, _), labels = draw(3, 8, 101, torch.float32, device), torch.arange(3, device=device)
    bias, ids = torch.zeros(101, device=device), torch.tensor([[-1, -1], [5, 6], [-1, -1]], device=device)
    bias[0], leaves = -torch.inf, [hidden.requires_grad_(), weight.requires_grad_()]
    got = read_head(Head(*leaves, bias, LogitTransform()), labels, support_ids=ids, entropy=entropy)["log_probs"]
    want = within(log_softmax(*leaves, bias), labels, ids)
    assert got[0] == -torch.inf
    torch.testing.assert_close(*(torch.autograd.grad(values[1:].sum(), leaves) for values in (got, want)))


@pytest.mark.interpreter
def test_strided_labels_beside_other_ids(device):
    hidden, weight, labels = draw(3, 8, 37, torch.float32, device)
    with torch.no_grad():
        check_readout(hidden, weight, torch.stack([labels, 36 - labels], 1)[:, 0], score_ids=draw_ids(labels, 37, 2))


def test_a_support_reads_no_other_token(device, monkeypatch):
    hidden, weight, labels = draw(20, 16, 101, torch.float32, device)
    monkeypatch.delattr(backend_for(hidden), "exp_sums")
    check_readout(hidden, weight, labels, support_ids=torch.randint(101, (20, 3), device=device))
