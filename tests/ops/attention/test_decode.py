"""`decode_attention` against float64, one row and one head at a time."""

import pytest
import torch

from openrlhf_actor.ops.attention import Options
from openrlhf_actor.ops.attention.decode import decode_attention

kernels = pytest.importorskip("openrlhf_actor.ops.attention.decode_kernels")
from ..logprobs.ahead_of_time import SHARED_BYTES, compiling_for  # noqa: E402

# Prompt start, prompt length, response start, position. Two rows share a prompt, and one has no response yet.
SPANS = [[0, 150, 160, 290], [0, 150, 400, 153], [150, 1, 420, 1]]
CASES = {  # heads, KV heads, D, Dv, options, sinks
    "grouped": (6, 2, 128, 128, Options(0.1), False),
    "window": (2, 2, 8, 8, Options(0.4, window=140), False),
    "softcap, sinks, window of one": (2, 1, 16, 16, Options(1.0, window=1, softcap=2.0), True),
    "softcap, sinks, odd sizes": (18, 1, 24, 10, Options(0.5, softcap=3.0), True),
}


def inputs(heads, kv_heads, head_dim, value_dim, dtype, device):
    """Slots that no row has reached hold NaN, and q, k and v are views with gaps."""
    q, k, v = (
        torch.randn(len(SPANS), count, 2 * width).to(device, dtype)[:, :, :width]
        for count, width in [(heads, head_dim), (kv_heads, head_dim), (kv_heads, value_dim)]
    )
    keys, values = (torch.full((430, kv_heads, width), torch.nan).to(device, dtype) for width in (head_dim, value_dim))
    for span in SPANS:
        for cache in keys, values:
            cache[slots(*span)] = torch.randn_like(cache[slots(*span)])
    return q, k, v, keys, values, torch.tensor(SPANS, device=device)


def slots(prompt_start, prompt_length, response_start, position):
    return [
        *range(prompt_start, prompt_start + prompt_length),
        *range(response_start, response_start + position - prompt_length),
    ]


def exact(q, keys, values, options, sink):
    keys, values = (t[-(options.window or len(t)) :].double() for t in (keys, values))
    scores = keys @ q.double() * options.scale
    if options.softcap:
        scores = options.softcap * (scores / options.softcap).tanh()
    return scores.exp() @ values / (scores.exp().sum() + (0 if sink is None else sink.double().exp()))


@pytest.mark.interpreter
@pytest.mark.parametrize(("dtype", "splits"), [(torch.float32, 1), (torch.bfloat16, 3)], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_a_row_sees_its_prompt_its_response_and_itself(case, dtype, splits, device, monkeypatch):
    monkeypatch.setattr(kernels, "count_splits", lambda *_: splits)
    heads, kv_heads, head_dim, value_dim, options, has_sinks = CASES[case]
    q, k, v, keys, values, spans = inputs(heads, kv_heads, head_dim, value_dim, dtype, device)
    sinks = torch.randn(heads).to(device, dtype) + 3 if has_sinks else None
    want_keys, want_values = keys.clone(), values.clone()
    out = decode_attention(q, k, v, keys, values, spans, options, sinks)

    assert (out.shape, out.dtype) == ((len(SPANS), heads, value_dim), dtype)
    for row, (*starts, position) in enumerate(SPANS):
        seen = slots(*starts, position + 1)
        want_keys[seen[-1]], want_values[seen[-1]] = k[row], v[row]
        for head in range(heads):
            shared, sink = head // (heads // kv_heads), sinks[head] if has_sinks else None
            want = exact(q[row, head], want_keys[seen, shared], want_values[seen, shared], options, sink)
            tolerance = 1e-5 if dtype == torch.float32 else 6e-3
            torch.testing.assert_close(out[row, head].double(), want, atol=tolerance, rtol=tolerance)
    torch.testing.assert_close([keys, values], [want_keys, want_values], atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("capability", "dtype", "sizes", "special"),
    [(90, torch.bfloat16, (12, 2, 128, 128), False), (89, torch.float16, (8, 4, 256, 256), True)],
    ids=str,
)
def test_the_kernels_fit_shared_memory_and_batch_sizes_compile_nothing_new(
    capability, dtype, sizes, special, monkeypatch
):
    monkeypatch.setattr(kernels, "_multiprocessors", lambda device: 64)
    q, k, v, keys, values, spans = inputs(*sizes, dtype, "cpu")
    with compiling_for(capability) as compiled:
        for rows, window in (3, None), (1, 16), (2, 1):
            options, sinks = Options(0.1, window, 30.0 if special else None), q[0, :, 0].clone() if special else None
            kernels.attend(q[:rows], k[:rows], v[:rows], keys, values, spans[:rows], options, sinks)
    assert len(compiled) == 6 and len({kernel.hash for kernel in compiled}) == 2
    assert all(kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_BYTES[capability] for kernel in compiled)
