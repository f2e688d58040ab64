"""The PPO example's advantages. Its runs are in `tests/rollout/test_two_ranks.py`."""

import runpy
from pathlib import Path

import pytest
import torch


def test_gae_is_the_discounted_sum_of_temporal_differences():
    pytest.importorskip("deepspeed")
    gae = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "ppo.py"))["gae"]
    lengths, gamma, lam = [5, 1, 3], 0.9, 0.8
    mask = torch.arange(5) < torch.tensor(lengths)[:, None]
    values, rewards, want = torch.randn(3, 5) * mask, torch.randn(3, 1), torch.zeros(3, 5)
    for row, length in enumerate(lengths):
        targets = [*(gamma * values[row, 1:length]), rewards[row, 0]]
        for start in range(length):
            steps = range(start, length)
            want[row, start] = sum((gamma * lam) ** (t - start) * (targets[t] - values[row, t]) for t in steps)
    torch.testing.assert_close(gae(values, rewards, mask, gamma, lam), want)
