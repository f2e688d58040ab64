import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from openrlhf_actor import linear_logprobs
from openrlhf_actor.ops.logprobs import backward

from .oracle import RELATIVE, check, draw, linear, relative_error

DTYPES = pytest.mark.parametrize("dtype", list(RELATIVE), ids=str)
PLAN_OPTIONS = {
    "saved": {},
    "part-saved": {"budget": 300 * 512 * 2},
    "recomputed": {"budget": 0},
    "frozen": {"trained": False},
    "frozen-recomputed": {"trained": False, "budget": 0},
}
PLANS = pytest.mark.parametrize("plan", PLAN_OPTIONS.values(), ids=PLAN_OPTIONS)
ENTROPY_IN_LOSS = pytest.mark.parametrize("entropy_in_loss", [False, True], ids=["logged-entropy", "entropy-loss"])


def dtypes_and_plans(interpreted_dtype, interpreted_plans):
    """Parametrizes over every dtype and plan. The interpreter is slow, so only the given ones are marked for it."""
    cases = []
    for dtype, (name, plan) in itertools.product(RELATIVE, PLAN_OPTIONS.items()):
        marks = [pytest.mark.interpreter] if dtype == interpreted_dtype and name in interpreted_plans else []
        cases.append(pytest.param(dtype, plan, id=f"{name}-{dtype}", marks=marks))
    return pytest.mark.parametrize(("dtype", "plan"), cases)


@dtypes_and_plans(torch.bfloat16, interpreted_plans=PLAN_OPTIONS)
@ENTROPY_IN_LOSS
@pytest.mark.parametrize("capped", [False, True], ids=["plain", "bias-scale-cap"])
def test_every_plan_matches_float64(dtype, plan, entropy_in_loss, capped, device, small_chunks):
    hidden, weight, labels = draw(300, 40, 601, dtype, device)
    options = {"bias": torch.randn(601, device=device).to(dtype), "logit_scale": 1.5, "softcap": 9.0} if capped else {}
    check(hidden, weight, labels, temperature=0.7, entropy_in_loss=entropy_in_loss, **plan, **options)


@dtypes_and_plans(torch.float32, interpreted_plans=["part-saved"])
@ENTROPY_IN_LOSS
@pytest.mark.parametrize("capped", [False, True], ids=["plain", "bias-cap"])
def test_rows_outside_the_loss_are_skipped_exactly(
    dtype, plan, entropy_in_loss, capped, device, small_chunks, monkeypatch
):
    hidden, weight, labels = draw(300, 40, 601, dtype, device)
    options = {"bias": torch.randn(601, device=device).to(dtype), "softcap": 9.0} if capped else {}
    # 100 rows have a log-prob gradient and 100 an entropy gradient; 40 of them have both.
    grad_outputs, order = torch.randn(2, 300, device=device), torch.randperm(300, device=device)
    grad_outputs[0, order[100:]] = grad_outputs[1, order[:60]] = grad_outputs[1, order[160:]] = 0
    active = 160 if entropy_in_loss else 100
    shapes, matmul_into = [], backward.matmul_into

    def record(out, grad_logits, right, **kwargs):
        shapes.append(grad_logits.shape)
        matmul_into(out, grad_logits, right, **kwargs)

    monkeypatch.setattr(backward, "matmul_into", record)
    check(hidden, weight, labels, entropy_in_loss=entropy_in_loss, grad_outputs=grad_outputs, **plan, **options)
    if plan == PLAN_OPTIONS["frozen"] and not entropy_in_loss and dtype != torch.float16:
        assert not shapes  # forward saved exp_times_weight, so backward has no product in which to skip rows
    else:
        products = 2 if plan.get("trained", True) else 1
        assert all(active in shape for shape in shapes)
        assert sum(shape.numel() for shape in shapes) == products * active * 601


@pytest.mark.interpreter
@PLANS
def test_a_loss_of_zero_weight_gives_zero_gradients(plan, device):
    check(*draw(70, 40, 300, torch.bfloat16, device), grad_outputs=torch.zeros(2, 70, device=device), **plan)


@pytest.mark.interpreter
@settings(max_examples=12)
@given(st.integers(1, 140), st.sampled_from([1, 13, 72]), st.integers(2, 530), st.booleans(), st.booleans())
def test_any_size(device, rows, width, vocabulary, trained, entropy_in_loss):
    torch.manual_seed(rows)
    check(
        *draw(rows, width, vocabulary, torch.float32, device, spread=2),
        trained=trained,
        entropy_in_loss=entropy_in_loss,
    )


@pytest.mark.interpreter
@DTYPES
@pytest.mark.parametrize("view", ["transposed", "offset", "odd-width", "repeated"])
def test_any_strides(dtype, view, device):
    hidden, weight, labels = draw(70, 13 if view == "odd-width" else 40, 300, dtype, device)
    if view == "transposed":
        hidden, weight = hidden.T.contiguous().T, weight.T.contiguous().T
    elif view == "offset":
        hidden, weight = (torch.nn.functional.pad(t, (1, 2))[:, 1:-2] for t in (hidden, weight))
    elif view == "repeated":
        hidden = hidden[:1].expand(70, -1)
    check(hidden, weight, labels.repeat_interleave(2)[::2], torch.randn(600, device=device)[::2].to(dtype))


@dtypes_and_plans(torch.float32, interpreted_plans=["part-saved"])
@ENTROPY_IN_LOSS
def test_labels_200_nats_under_the_maximum(dtype, plan, entropy_in_loss, device, small_chunks):
    hidden, weight, labels = draw(300, 40, 601, dtype, device)
    hidden[:, 0], weight[:, 0] = 1, 0
    weight[[5, 590, 300], 0] = torch.tensor([-200.0, -70.0, -40.0], device=device, dtype=dtype)
    labels[::3], labels[1::7], labels[2::11] = 5, 590, 300
    assert check(hidden, weight, labels, entropy_in_loss=entropy_in_loss, **plan).log_probs.min() < -200


@pytest.mark.interpreter
@ENTROPY_IN_LOSS
@pytest.mark.parametrize("trained", [False, True])
def test_all_logits_very_negative(entropy_in_loss, trained, device):
    hidden, weight, labels = draw(70, 40, 300, torch.float32, device)
    check(
        hidden,
        weight,
        labels,
        torch.full((300,), -150.0, device=device),
        entropy_in_loss=entropy_in_loss,
        trained=trained,
    )


@pytest.mark.interpreter
@DTYPES
@pytest.mark.parametrize("trained", [False, True])
def test_temperature_of_one_twentieth(dtype, trained, device):
    check(*draw(70, 40, 300, dtype, device, spread=2), temperature=0.05, entropy_in_loss=True, trained=trained)


@pytest.mark.interpreter
@PLANS
@ENTROPY_IN_LOSS
def test_near_certainty_keeps_its_digits(plan, entropy_in_loss, device):
    hidden, weight, labels = draw(70, 40, 300, torch.float32, device, spread=1)
    bias = torch.zeros(300, device=device)
    bias[7], labels[:] = 32, 7
    hidden.requires_grad_()
    weight.requires_grad_(plan.get("trained", True))
    budget = plan.get("budget", 1 << 30)
    got = linear_logprobs(hidden, weight, labels, bias=bias, return_entropy=True, max_saved_bytes=budget)
    exact = hidden.detach().double().requires_grad_()
    # Beside the label's 1, even float64 would keep only three digits of the others' sum.
    logits = exact @ weight.detach().double().T + bias
    others = (logits - logits[:, 7:8])[:, bias == 0]
    rest = others.exp().sum(1)
    want = -rest.log1p(), rest.log1p() - (others.exp() * others).sum(1) / (1 + rest)
    assert want[0].min() > -1e-8
    for ours, reference in zip(got, want, strict=True):
        torch.testing.assert_close(ours.double(), reference, rtol=1e-3, atol=0)
    got[entropy_in_loss].sum().backward()
    want[entropy_in_loss].sum().backward()
    assert relative_error(hidden.grad, exact.grad) < 1e-3


@pytest.mark.interpreter
@ENTROPY_IN_LOSS
def test_bias_of_minus_infinity_bans_a_token(entropy_in_loss, device):
    hidden, weight, labels = draw(70, 40, 300, torch.float32, device)
    bias = torch.zeros(300, device=device)
    bias[200:] = -torch.inf
    check(hidden, weight, labels % 200, bias, entropy_in_loss=entropy_in_loss)
    assert linear_logprobs(hidden, weight, labels, bias=bias).log_probs[labels >= 200].isneginf().all()


@pytest.mark.interpreter
def test_a_wide_softcap_is_as_exact_as_none(device):
    check(*draw(70, 40, 300, torch.float32, device), softcap=1e4, entropy_in_loss=True)


@pytest.mark.interpreter
@pytest.mark.parametrize("size", [1e-3, 2.0**10])
def test_fp16_gradients_survive_any_loss_scale(size, device):
    hidden, weight, labels = draw(70, 40, 3000, torch.float16, device, spread=1)
    exact = hidden.double().requires_grad_()
    (size * linear_logprobs(hidden.requires_grad_(), weight, labels).log_probs).sum().backward()
    (size * linear(exact, weight.double(), labels)[0]).sum().backward()
    assert relative_error(hidden.grad, exact.grad) < RELATIVE[torch.float16]


@pytest.mark.interpreter
def test_skipped_rows_give_zero_even_if_they_hold_nan(device):
    hidden, weight, labels = draw(24, 40, 300, torch.float32, device)
    labels[::3] = -100
    check(hidden.view(2, 12, 40), weight, labels.view(2, 12), entropy_in_loss=True)
    hidden[::3] = torch.nan
    got = linear_logprobs(hidden.requires_grad_(), weight.requires_grad_(), labels, return_entropy=True)
    sum(got).sum().backward()
    assert not torch.stack(got)[:, ::3].any()
    assert not hidden.grad[::3].any()
    assert weight.grad.isfinite().all()


@pytest.mark.interpreter
@pytest.mark.parametrize("rows", [0, 5])
def test_no_scored_row_gives_zero_gradients(rows, device):
    hidden, weight, labels = draw(rows, 40, 300, torch.float32, device)
    got = linear_logprobs(hidden.requires_grad_(), weight.requires_grad_(), labels.fill_(-100))
    got.log_probs.sum().backward()
    assert got.entropy is None
    assert got.log_probs.tolist() == [0] * rows
    assert torch.equal(weight.grad, torch.zeros_like(weight))


@pytest.mark.interpreter
def test_nan_in_a_scored_row_shows_in_that_row(device):
    hidden, weight, labels = draw(5, 40, 300, torch.float32, device)
    hidden[2, 3] = torch.nan
    for value in linear_logprobs(hidden, weight, labels, return_entropy=True):
        assert value.isnan().tolist() == [False, False, True, False, False]


@pytest.mark.interpreter
def test_a_vocabulary_of_one(device):
    got = linear_logprobs(*draw(3, 40, 1, torch.float32, device), return_entropy=True)
    assert not torch.stack(got).any()


@PLANS
@ENTROPY_IN_LOSS
def test_backward_twice_gives_the_same_bits_and_edits_nothing(plan, entropy_in_loss, device, small_chunks):
    hidden, weight, labels = draw(300, 40, 601, torch.bfloat16, device)
    before = hidden.clone(), weight.clone(), labels.clone()
    leaves = [hidden.requires_grad_()] + ([weight.requires_grad_()] if plan.get("trained", True) else [])
    options = {"temperature": 0.7, "return_entropy": True, "max_saved_bytes": plan.get("budget", 1 << 30)}
    loss = linear_logprobs(hidden, weight, labels, **options)[entropy_in_loss].sum()
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    assert all(map(torch.equal, first, torch.autograd.grad(loss, leaves)))
    assert all(map(torch.equal, before, (hidden, weight, labels)))


@pytest.mark.interpreter
@pytest.mark.parametrize("only", ["weight", "bias"])
def test_one_trained_parameter_alone(only, device):
    hidden, weight, labels = draw(70, 40, 300, torch.float32, device)
    ours = {"weight": weight, "bias": torch.randn(300, device=device)}
    exact = {name: tensor.double().requires_grad_() for name, tensor in ours.items()}
    ours[only].requires_grad_()
    linear_logprobs(hidden, labels=labels, **ours).log_probs.sum().backward()
    linear(hidden.double(), labels=labels, **exact)[0].sum().backward()
    assert relative_error(ours[only].grad, exact[only].grad) < RELATIVE[torch.float32]


@pytest.mark.interpreter
def test_autocast_rounds_the_operands_and_nothing_else(device):
    hidden, weight, labels = draw(70, 40, 300, torch.float32, device)
    exact = weight.bfloat16().double().requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        got = linear_logprobs(hidden, weight.requires_grad_(), labels).log_probs
        got.sum().backward()
    want = linear(hidden.bfloat16().double(), exact, labels)[0]
    want.sum().backward()
    torch.testing.assert_close(got.double(), want, atol=2e-4, rtol=0)
    assert relative_error(weight.grad, exact.grad) < RELATIVE[torch.bfloat16]


def saved_storages(rows, device, trained=True, budget=1 << 30):
    """The bytes behind each tensor that forward saves, its inputs apart."""
    hidden, weight, labels = draw(rows, 40, 900, torch.float32, device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        linear_logprobs(hidden.requires_grad_(), weight.requires_grad_(trained), labels, max_saved_bytes=budget)
    inputs = {t.data_ptr() for t in (hidden, weight, labels)}
    return [t.untyped_storage().nbytes() for t in saved if t.data_ptr() not in inputs]


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("budget", [0, 5000, 200_000, 410_000, 1 << 30])
def test_saved_tensors_stay_within_the_budget(trained, budget, device):
    assert sum(saved_storages(100, device, trained, budget)) <= budget + 16 * 101


@pytest.mark.interpreter
def test_batches_of_similar_size_can_reuse_one_block_of_memory(device):
    assert {max(saved_storages(rows, device)) for rows in (96, 100, 111)} == {112 * 1024 * 4}


@pytest.mark.interpreter
@PLANS
def test_the_entropy_alone_has_a_gradient(plan, device):
    hidden, weight, labels = draw(70, 40, 600, torch.float32, device)
    exact = hidden.double().requires_grad_()
    linear(exact, weight.double(), labels)[1].sum().backward()
    leaves = hidden.requires_grad_(), weight.requires_grad_(plan.get("trained", True))
    got = linear_logprobs(*leaves, labels, return_entropy=True, max_saved_bytes=plan.get("budget", 1 << 30))
    got.entropy.sum().backward()
    assert relative_error(hidden.grad, exact.grad) < RELATIVE[torch.float32]


@pytest.mark.interpreter
@pytest.mark.parametrize(("trained", "products"), [(False, 0), (True, 2)])
def test_logged_entropy_costs_nothing_in_backward(trained, products, device, monkeypatch):
    hidden, weight, labels = draw(70, 40, 300, torch.float32, device)
    got = linear_logprobs(hidden.requires_grad_(), weight.requires_grad_(trained), labels, return_entropy=True)
    calls = []
    monkeypatch.setattr(backward, "matmul_into", lambda *args, **kwargs: calls.append(args))
    monkeypatch.setattr(backward, "_backward_by_chunk", None)
    torch.stack(got)[0].sum().backward()
    assert len(calls) == products


@pytest.mark.interpreter
def test_second_derivatives_raise(device):
    hidden, weight, labels = draw(5, 40, 300, torch.float32, device)
    loss = linear_logprobs(hidden.requires_grad_(), weight, labels).log_probs.sum()
    with pytest.raises(RuntimeError, match="autograd formula"):
        torch.autograd.grad(loss, hidden, create_graph=True)[0].sum().backward()
