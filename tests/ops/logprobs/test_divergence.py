"""`linear_divergence`, against float64."""

import pytest
import torch

from openrlhf_actor import linear_divergence
from openrlhf_actor.ops.logprobs import Head, LogitTransform
from openrlhf_actor.ops.logprobs.divergence import divergence

from . import readouts_oracle as oracle
from .oracle import RELATIVE, draw, relative_error
from .readouts_oracle import check_divergence, log_softmax

BETAS = pytest.mark.parametrize("beta", [0, 0.3, 1])
PLANS = {
    "saved": {},
    "part-saved": {"budget": 300 * 512 * 2},
    "recomputed": {"budget": 0},
    "frozen": {"trained": False},
}
OPTIONS = {
    "own": {"temperature": 0.7, "logit_scale": 1.5, "softcap": 9.0},
    "teachers": {"temperature": 1.3, "logit_scale": 0.8, "softcap": 12.0},
}


def model(rows, width, vocabulary, dtype, device, biased=False):
    bias = torch.randn(vocabulary, device=device).to(dtype) if biased else None
    return *draw(rows, width, vocabulary, dtype, device)[:2], bias


@BETAS
@pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)
@pytest.mark.parametrize(
    ("dtype", "extras"), [(torch.bfloat16, False), (torch.float16, True), (torch.float32, True)], ids=str
)
def test_every_plan_matches_float64(beta, plan, dtype, extras, device, small_chunks):
    student, teacher = model(300, 24, 601, dtype, device, extras), model(300, 40, 601, torch.bfloat16, device, extras)
    check_divergence(student, teacher, beta, **plan, **(OPTIONS if extras else {"own": {"temperature": 0.7}}))


@pytest.mark.interpreter
@pytest.mark.parametrize(("beta", "budget"), [(0, 1 << 30), (0.3, 0), (1, 1 << 30)])
def test_rows_of_several_blocks_that_start_with_banned_tokens(beta, budget, device):
    student, teacher = (model(3, width, 6200, torch.float32, device, biased=True) for width in (8, 12))
    student[2][:2100] = teacher[2][:2100] = -torch.inf
    (student if beta else teacher)[2][2100:2200] = -torch.inf
    teacher[2][-50:] += 10  # the running maximum moves late
    check_divergence(student, teacher, beta, budget=budget, own={"temperature": 0.7}, teachers={"temperature": 1.2})


@pytest.mark.interpreter
def test_a_softcap_in_bf16(device):
    check_divergence(*(model(40, width, 37, torch.bfloat16, device, biased=True) for width in (8, 12)), 1, **OPTIONS)


def test_mass_on_a_token_that_the_other_bans(device):
    hidden, weight, _ = model(4, 8, 50, torch.float32, device)
    bias = torch.zeros(50, device=device).index_fill(0, torch.tensor([7], device=device), -torch.inf)
    assert linear_divergence(hidden, weight, hidden, weight, teacher_bias=bias).isposinf().all()
    check_divergence((hidden, weight, None), (hidden.flip(0), weight, bias), 0.5)


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_equal_models_give_exactly_zero(beta, device):
    hidden, weight, _ = model(20, 16, 5001, torch.bfloat16, device)
    got = linear_divergence(hidden.requires_grad_(), weight.requires_grad_(), hidden, weight, beta=beta)
    got.sum().backward()
    assert not (got.any() or hidden.grad.any() or weight.grad.any())


@BETAS
def test_a_close_teacher_gives_an_unbiased_gradient(beta, device, small_chunks):
    hidden, weight, _ = model(300, 32, 1200, torch.bfloat16, device)
    teacher = hidden.float() + 0.02 * torch.randn_like(hidden), weight.float()
    exact = hidden.double().requires_grad_()
    oracle.divergence(log_softmax(exact, weight), log_softmax(*teacher), beta).sum().backward()
    linear_divergence(hidden.requires_grad_(), weight, *teacher, beta=beta, max_saved_bytes=0).sum().backward()
    assert relative_error(hidden.grad, exact.grad) < RELATIVE[torch.bfloat16]
    assert float((hidden.grad * exact.grad).sum() / exact.grad.square().sum()) == pytest.approx(1, abs=4e-4)


@pytest.mark.parametrize("as_logits", [(True, False), (False, True), (True, True)], ids=str)
def test_either_model_may_be_logits(as_logits, device, small_chunks):
    models = [model(300, width, 601, torch.float32, device) for width in (8, 12)]
    hidden, exact = models[0][0].requires_grad_(), models[0][0].detach().double().requires_grad_()
    heads = [
        Head.of_logits(tensors[0] @ tensors[1].T, 0.7) if logits else Head(*tensors, LogitTransform(temperature=0.7))
        for tensors, logits in zip(models, as_logits, strict=True)
    ]
    got = divergence(*heads, 0.3, 1 << 30)
    want = oracle.divergence(log_softmax(exact, models[0][1], None, 0.7), log_softmax(*models[1], 0.7), 0.3)
    (got.square().sum() + want.square().sum()).backward()
    torch.testing.assert_close(got.double(), want, atol=1e-5, rtol=0)
    assert relative_error(hidden.grad, exact.grad) < RELATIVE[torch.float32]


@pytest.mark.parametrize("shape", [(), (0,), (2, 3)], ids=str)
def test_leading_axes_autocast_and_a_teacher_without_gradient(shape, device):
    tensors = [torch.randn(size, device=device, requires_grad=True) for size in [(*shape, 8), (9, 8)] * 2]
    with torch.autocast(device, torch.bfloat16):
        got = linear_divergence(*tensors)
    got.sum().backward()
    want = oracle.divergence(*(log_softmax(h.bfloat16(), w.bfloat16()) for h, w in (tensors[:2], tensors[2:])), 1)
    torch.testing.assert_close(got.double(), want, atol=1e-4, rtol=0)
    assert [t.grad is not None for t in tensors] == [True, True, False, False]


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("budget", [0, 5000, 250_000])
def test_what_is_saved_fits_the_budget(trained, budget, device):
    (hidden, weight, _), teacher = (model(100, 8, 2000, torch.float32, device) for _ in range(2))
    inputs = [hidden.requires_grad_(), weight.requires_grad_(trained), *teacher[:2]]
    known, saved = {t.data_ptr() for t in inputs}, []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        linear_divergence(*inputs, max_saved_bytes=budget)
    extra = sum(t.untyped_storage().nbytes() for t in saved if t.data_ptr() not in known) - 5 * 100 * 4
    assert (3000 if budget > (100_000 if trained else 0) else 0) < extra <= budget + 16


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"teacher_weight": torch.zeros(11, 6)}, ValueError, "teacher_weight has a vocabulary of 11 but weight has 10"),
        ({"teacher_weight": torch.zeros(10, 5)}, ValueError, r"teacher_weight has shape \(10, 5\)"),
        ({"teacher_hidden": torch.zeros(4, 6)}, ValueError, r"teacher_hidden has shape \(4, 6\)"),
        ({"teacher_hidden": torch.zeros(3, 6).half()}, TypeError, "teacher_hidden is torch.float16"),
        ({"teacher_bias": torch.zeros(3)}, ValueError, r"teacher_bias has shape \(3,\)"),
        ({"teacher_temperature": 0}, ValueError, "teacher_temperature=0"),
        ({"beta": 1.5}, ValueError, "beta=1.5 is out of range"),
        ({"beta": float("nan")}, ValueError, "beta=nan is out of range"),
        ({"beta": "jsd"}, TypeError, "beta='jsd' has type str"),
        ({"max_saved_bytes": -1}, ValueError, "max_saved_bytes=-1"),
    ],
)
def test_bad_arguments(changes, error, message):
    shapes = {"hidden": (3, 4), "weight": (10, 4), "teacher_hidden": (3, 6), "teacher_weight": (10, 6)}
    with pytest.raises(error, match=message):
        linear_divergence(**{name: torch.zeros(shape) for name, shape in shapes.items()} | changes)
