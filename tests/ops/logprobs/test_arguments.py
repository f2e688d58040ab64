import pytest
import torch

from openrlhf_actor import linear_logprobs, logprobs_from_logits

from .oracle import check, draw


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("labels", lambda t: t.fill_(300), ValueError, "labels holds 300.*0 to 299"),
        ("labels", lambda t: t.fill_(-1), ValueError, "labels holds -1.*-100"),
        ("labels", lambda t: t.float(), TypeError, "labels has dtype torch.float32"),
        ("labels", lambda t: t[:4], ValueError, r"labels has shape \(4,\)"),
        ("labels", lambda t: t.tolist(), TypeError, "labels has type list"),
        ("hidden", lambda t: t.double(), TypeError, "hidden has dtype torch.float64"),
        ("hidden", lambda t: t.half(), TypeError, "hidden is torch.float16 but weight is torch.float32"),
        ("hidden", lambda t: t.to("meta"), ValueError, "hidden is on meta"),
        ("weight", lambda t: t.T, ValueError, r"weight has shape \(40, 300\)"),
        ("weight", lambda t: t.flatten()[:0], ValueError, r"weight has shape \(0,\)"),
        ("bias", lambda t: t[:-1], ValueError, r"bias has shape \(299,\)"),
        ("temperature", lambda _: 0, ValueError, "temperature=0"),
        ("temperature", lambda _: float("nan"), ValueError, "temperature=nan"),
        ("temperature", lambda _: "1", TypeError, "temperature='1'"),
        ("logit_scale", lambda _: -1.0, ValueError, "logit_scale=-1.0"),
        ("softcap", lambda _: 0.0, ValueError, "softcap=0.0"),
        ("max_saved_bytes", lambda _: -1, ValueError, "max_saved_bytes=-1"),
        ("reduction", lambda _: "sum", TypeError, "reduction"),
    ],
)
def test_bad_arguments_are_named_and_leave_the_device_usable(name, spoil, error, message, device):
    good = dict(zip(["hidden", "weight", "labels"], draw(5, 40, 300, torch.float32, device), strict=True))
    good["bias"] = torch.zeros(300, device=device)
    with pytest.raises(error, match=message):
        linear_logprobs(**{**good, name: spoil(good[name].clone() if name in good else None)})
    check(**good)


def test_a_weight_whose_storage_was_freed_is_not_launched_on(device):
    hidden, weight, labels = draw(5, 40, 300, torch.float32, device)
    weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="not gathered"):
        linear_logprobs(hidden, weight, labels)


def test_bad_labels_for_logits(device):
    with pytest.raises(ValueError, match="labels holds 5"):
        logprobs_from_logits(torch.zeros(1, 5, device=device), torch.tensor([5], device=device))
