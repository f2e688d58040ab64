"""The folders that release 0.1.0 wrote, and the scores that the stock model gave for them."""

import json
from pathlib import Path

import torch

FIXTURES = Path(__file__).with_name("fixtures")
_RECORD = json.loads((FIXTURES / "scores.json").read_text())


def batch():
    """`sequences` and `attention_mask`, both (3, 8). The rows have no, left and right padding: 19 real tokens."""
    return torch.tensor(_RECORD["sequences"]), torch.tensor(_RECORD["attention_mask"])


def recorded(folder, entry="log_probs"):
    """The batch's fp32 (3, 7) "log_probs" or "entropy"."""
    return torch.tensor(_RECORD[folder][entry])


def assert_close(got, want):
    """Also in shape and dtype."""
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)
