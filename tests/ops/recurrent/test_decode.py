"""The single-token steps against float64 on whole sequences."""

import pytest
import torch

from openrlhf_actor.ops.recurrent.decode import decode_convolution, decode_recurrence

from .oracle import KINDS, _convolved, _recurred, draw

kernels = pytest.importorskip("openrlhf_actor.ops.recurrent.decode_kernels")
from ..logprobs.ahead_of_time import compiling_for  # noqa: E402

ROWS, STEPS = [3, 0], 6  # of four


def carried_for(given, fill=0.0):
    if "x" in given:
        return given["x"].new_full((4, *given["weight"].shape[::-1]), fill)
    (heads, value_dim), key_dim = given["v"].shape[1:], given["k"].shape[2]
    return given["g"].new_full((4, heads, key_dim, value_dim), fill)


def tokens_of(given, index):
    return {name: t if name in ("weight", "bias") else t[index] for name, t in given.items()}


def step(given, carried, rows, positions, convolve=decode_convolution, recur=decode_recurrence):
    if "x" in given:
        return convolve(given["x"], given["weight"], given.get("bias"), carried, rows, positions, "bias" in given)
    return recur(*(given.get(name) for name in ("q", "k", "v", "g", "beta")), carried, rows)


@pytest.mark.interpreter
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_steps_continue_their_own_rows_and_touch_no_other(kind, dtype, device, monkeypatch):
    """Sizes are no powers of two and take two programs, tokens are views with gaps, and the rows differ in position."""
    monkeypatch.setattr(kernels, "CHANNELS", 64)
    monkeypatch.setattr(kernels, "TILE", 256)
    given = draw(kind, 2 * STEPS, device, dtype, dims=(12, 24))
    carried, rows = carried_for(given, torch.nan), torch.tensor(ROWS, device=device)
    carried[rows] = 0
    first = torch.tensor([0, 5], device=device)
    got = torch.stack(
        [step(tokens_of(given, slice(t, None, STEPS)), carried, rows, first + t) for t in range(STEPS)], 1
    )

    assert got.dtype == dtype and carried[1:3].isnan().all()
    for row, out in enumerate(got):
        own = tokens_of({name: t.double() for name, t in given.items()}, slice(row * STEPS, (row + 1) * STEPS))
        want, tolerance = (_convolved if "x" in own else _recurred)(**own), 1e-5 if dtype == torch.float32 else 4e-3
        torch.testing.assert_close(out.double(), want, atol=1e-5, rtol=tolerance)


@pytest.mark.parametrize(
    ("kind", "dims"),
    [
        ("convolution", (128, 128)),
        ("delta rule", (128, 128)),
        pytest.param("delta rule", (96, 192), marks=pytest.mark.slow),
        pytest.param("mamba-2", (256, 64), marks=pytest.mark.slow),
        pytest.param("plain convolution", (8, 12), marks=pytest.mark.slow),
        pytest.param("delta rule", (8, 12), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_kernels_compile_and_batch_sizes_compile_nothing_new(kind, dims):
    given = draw(kind, 16, dtype=torch.bfloat16, heads=(16, 32), dims=dims)
    with compiling_for(90) as compiled:
        for size in 16, 3, 1:
            rows = torch.arange(size)
            step(tokens_of(given, slice(size)), carried_for(given), rows, rows, kernels.convolve, kernels.recur)
    assert len(compiled) == 3 and len({kernel.hash for kernel in compiled}) == 1 and compiled[0].asm["cubin"]
